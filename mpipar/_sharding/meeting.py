"""Recognises the rounds of a leg in which each rank exchanges pieces with a whole group, and only with that."""

import enum
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mpipar._sharding.grid import Grid
from mpipar._sharding.layout import Axes, TensorType, replicated
from mpipar._sharding.leg import Leg, added_pending, resolved_axes
from mpipar._sharding.network import Network

_REGULAR_KINDS = "all_gather", "reduce_scatter", "all_reduce", "all_to_all"


class Form(enum.Enum):
    """What the members of a group get from each other."""

    GATHER = enum.auto()
    """All get the same piece of each."""
    SHUFFLE = enum.auto()
    """Each gets its own piece of each."""
    SCATTER = enum.auto()
    """Each gets the sum of its own piece of each."""
    SUM = enum.auto()
    """All get the sum of the same piece of each."""


class Meeting(NamedTuple):
    """A round whose groups lie along these axes of a grid."""

    form: Form
    grid: Grid
    axes: Axes
    reduction: str = "sum"
    copies: Axes = ()
    """The axes along which groups sum the same addends."""

    def positions(self, rank: int) -> np.ndarray:
        """In the grid, of the members of a rank's group, in the order in which their pieces are summed."""
        return self._with_copies(rank, ())[0]

    def hosts(self, rank: int, network: Network) -> np.ndarray:
        """A number for the host of each member.

        Replicas must add in one order to keep the same bits, so two members share a host only if all their copies do.
        """
        hosts = network.hosts_of(self.grid.array[self._with_copies(rank, self.copies)])
        return hosts[0] if len(hosts) == 1 else np.unique(hosts, axis=1, return_inverse=True)[1].ravel()

    def _with_copies(self, rank: int, copies: Axes) -> np.ndarray:
        """[copy, member]: positions in the grid."""
        coordinate, spanned = self.grid.coordinate(rank) or (), (*copies, *self.axes)
        others = [axis for axis in range(len(coordinate)) if axis not in spanned]
        positions = np.arange(self.grid.size).reshape(self.grid.shape).transpose(*others, *spanned)
        return positions[tuple(coordinate[axis] for axis in others)].reshape(-1, self.grid.count(self.axes))


@lru_cache(maxsize=4096)
def meetings(leg: Leg) -> tuple[Meeting, ...]:
    """One for each round of a leg, or none if any round is irregular."""
    if leg.kind not in _REGULAR_KINDS:
        return ()
    types = on_one_grid(leg)
    found = tuple(filter(None, map(_meeting, types, types[1:])))
    return found if len(found) == len(leg.types) - 1 else ()


def on_one_grid(leg: Leg) -> tuple[TensorType, ...]:
    """A leg's types. A target that is whole on the source's ranks is put on its grid, which changes no block."""
    old, new = leg.source.layout.grid, leg.target.layout
    if new.grid is old or not new.is_whole or new.grid.members != old.members:
        return leg.types
    return *leg.types[:-1], leg.target.laid_out(replicated(old, leg.target.ndim))


def _meeting(source: TensorType, target: TensorType) -> Meeting | None:
    old, new = source.layout, target.layout
    if old.grid is not new.grid or added_pending(old, new):
        return None
    joined, split = set[int](), set[int]()
    for before, after in zip(old.real_dims, new.real_dims):
        kept = next((at for at, (a, b) in enumerate(zip(before, after)) if a != b), min(len(before), len(after)))
        joined.update(before[kept:])
        split.update(after[kept:])
    summed = resolved_axes(old, new)
    if summed and not joined:
        distinct = old.cut_axes.union(old.pending)
        copies = tuple(axis for axis, size in enumerate(old.grid.shape) if size > 1 and axis not in distinct)
        return Meeting(Form.SUM if split.isdisjoint(summed) else Form.SCATTER, old.grid, summed, old.reduction, copies)
    if joined and not summed:
        return Meeting(Form.GATHER if split.isdisjoint(joined) else Form.SHUFFLE, old.grid, tuple(sorted(joined)))
    return None
