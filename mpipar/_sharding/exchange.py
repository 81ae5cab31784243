"""What one rank sends, receives and keeps in one round of a collective.

Every kind of collective is the same computation: intersect the blocks that ranks hold with those that they need.
So no rank receives an element that it holds or does not need.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from mpipar._sharding.grid import positions_in
from mpipar._sharding.layout import Box, Shape, TensorType, all_boxes
from mpipar._sharding.leg import Leg, added_pending, resolved_axes


@dataclass(frozen=True, eq=False)
class Pieces:
    """Parts of one local block, one per peer. They are arrays, so that planning for 1,024 ranks stays quick."""

    block: Shape
    peers: np.ndarray
    starts: np.ndarray
    shapes: np.ndarray

    def boxes(self) -> list[tuple[int, Box]]:
        """Each peer with its part."""
        parts = zip(self.peers.tolist(), self.starts.tolist(), self.shapes.tolist())
        return [(peer, Box(tuple(start), tuple(shape))) for peer, start, shape in parts]

    def without(self, rank: int) -> "Pieces":
        """The parts that cross the wire."""
        others = self.peers != rank
        return Pieces(self.block, self.peers[others], self.starts[others], self.shapes[others])

    @cached_property
    def size(self) -> int:
        """Elements in all the parts."""
        return int(self.shapes.prod(1).sum())

    @cached_property
    def are_contiguous(self) -> bool:
        """Whether each part is one run of the row-major block."""
        after_first_long_dim = np.cumsum(self.shapes > 1, 1) - (self.shapes > 1) > 0
        return bool(((self.shapes == np.array(self.block, np.int64)) | ~after_first_long_dim).all())


@dataclass(frozen=True, eq=False)
class Exchange:
    """One rank's part in one round."""

    source: TensorType
    target: TensorType
    sends: Pieces
    receives: Pieces
    addends: Pieces
    """`receives` and this rank's own part, in the order in which every replica sums them."""
    own: tuple[Box, Box] | None
    """The part that stays on this rank: where it is in the source block, and where it goes in the target block."""
    reduces: bool
    is_zero: bool
    """The target is a pending sum to which this rank adds nothing."""


@lru_cache(maxsize=4096)
def exchanges(leg: Leg, rank: int) -> tuple[Exchange, ...]:
    """The rounds of a leg, as `rank` sees them."""
    return tuple(_exchange(source, target, rank) for source, target in zip(leg.types, leg.types[1:]))


def bytes_received(leg: Leg, rank: int) -> int:
    """The payload that `rank` gets from other ranks."""
    return sum(exchange.receives.size for exchange in exchanges(leg, rank)) * leg.source.dtype.itemsize


def takes_part(leg: Leg, rank: int) -> bool:
    """Whether `rank` is on either side of a leg."""
    return rank in leg.source.layout.grid.members or rank in leg.target.layout.grid.members


def _exchange(source: TensorType, target: TensorType, rank: int) -> Exchange:
    old, new = source.layout.grid, target.layout.grid
    resolved = resolved_axes(source.layout, target.layout)
    copies = tuple(a for a in range(len(old.shape)) if a not in source.layout.cut_axes and a not in resolved)
    replica = old.index_along(copies)
    # A rank reads from its own replica of the source. Outsiders spread over the replicas.
    where = positions_in(new, old)
    wanted = replica[np.where(where >= 0, where, np.arange(new.size) % old.size)]
    wanted[new.index_along(added_pending(source.layout, target.layout)) != 0] = -1

    here, there = old.position.get(rank), new.position.get(rank)
    given = _overlaps(source, target, rank, np.flatnonzero(here is not None and wanted == replica[here]))
    taken = _overlaps(target, source, rank, np.flatnonzero(there is not None and replica == wanted[there]))
    mine = [
        Pieces(p.block, *(a[p.peers == rank] for a in (p.peers, p.starts, p.shapes))).boxes() for p in (given, taken)
    ]
    own = (mine[0][0][1], mine[1][0][1]) if mine[0] else None
    is_zero = there is not None and wanted[there] < 0 and math.prod(taken.block) > 0
    return Exchange(source, target, given.without(rank), taken.without(rank), taken, own, bool(resolved), bool(is_zero))


def _overlaps(mine: TensorType, theirs: TensorType, rank: int, positions: np.ndarray) -> Pieces:
    """Where this rank's block of `mine` meets the blocks of `theirs` at `positions` of their grid."""
    box = mine.box(rank) or Box((0,) * mine.ndim, (0,) * mine.ndim)
    origin = np.array(box.start, np.int64)
    starts, stops = (bounds[positions] for bounds in all_boxes(theirs.shape, theirs.layout))
    starts = np.maximum(starts, origin)
    shapes = np.minimum(stops, origin + np.array(box.shape, np.int64)) - starts
    met = (shapes > 0).all(1)
    return Pieces(box.shape, theirs.layout.grid.array[positions][met], starts[met] - origin, shapes[met])
