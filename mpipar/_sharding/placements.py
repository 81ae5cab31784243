"""Placements: the spelling of a layout that has one entry per mesh axis."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral

from mpipar._base.errors import ShardingError
from mpipar._base.location import user_line
from mpipar._sharding.grid import Grid
from mpipar._sharding.layout import Layout, make_layout


class Placement:
    """How a tensor is laid out along one mesh axis: `Shard`, `Replicate` or `Partial`."""


@dataclass(frozen=True, repr=False)
class Shard(Placement):
    """Dim `dim` is split along the axis, in blocks of the ceiling size."""

    dim: int
    optional: bool = False
    """A tensor that lacks the dim is replicated, so that images and their labels can share one list of placements."""

    def __repr__(self) -> str:
        return f"Shard({self.dim}{', optional=True' * self.optional})"


@dataclass(frozen=True)
class Replicate(Placement):
    """Every rank along the axis holds the same values."""


@dataclass(frozen=True)
class Partial(Placement):
    """The tensor is the sum of what the ranks along the axis hold."""


Placements = Sequence[Placement] | Mapping[str, Placement]


def lower(grid: Grid, placements: Placements, ndim: int) -> Layout:
    """The layout that a list of placements, or a dict of them by axis name, spells."""
    try:
        if type(placements) is not list and isinstance(placements, Mapping):
            by_axis = {grid.axis(name): placement for name, placement in placements.items()}
            placements = [by_axis.get(axis, Replicate()) for axis in range(len(grid.shape))]
        return _lower(grid, tuple(placements), ndim)
    except TypeError:
        problem = f"placements must be a list such as [Shard(0)] or a dict by axis name, not {placements!r}"
    except ShardingError as error:
        problem = str(error)
    raise ShardingError(f"{problem} (at {user_line()})")


@lru_cache(maxsize=4096)
def _lower(grid: Grid, placements: tuple[Placement, ...], ndim: int) -> Layout:
    if len(placements) != len(grid.shape):
        raise ShardingError(
            f"{grid} needs one placement for each of its {len(grid.shape)} axes, but got {list(placements)}; "
            "a dict by axis name may leave axes out"
        )
    dims: list[tuple[int, ...]] = [()] * ndim
    for axis, placement in enumerate(placements):
        if not isinstance(placement, Shard | Replicate | Partial):
            raise ShardingError(f"{placement!r} is not a placement; use Shard(dim), Replicate() or Partial()")
        if isinstance(placement, Shard):
            if placement.optional and isinstance(placement.dim, Integral) and not -ndim <= placement.dim < ndim:
                continue
            if not isinstance(placement.dim, Integral) or not -ndim <= placement.dim < ndim:
                cure = f"use a dim from 0 to {ndim - 1}" if ndim else "a scalar can only be Replicate() or Partial()"
                raise ShardingError(f"{placement} does not fit a tensor of {ndim} dims; {cure}")
            dims[placement.dim] += (axis,)
    return make_layout(grid, tuple(dims), tuple(a for a, p in enumerate(placements) if isinstance(p, Partial)))


def spell(layout: Layout) -> tuple[Grid, list[Placement]]:
    """A grid and placements that lower to these blocks.

    Placements nest the first axis outermost, so the grid's axes are reordered if the layout nests otherwise.
    """
    order = list(range(len(layout.grid.shape)))
    for axes in layout.real_dims:
        for place, axis in zip(sorted(axes), axes):
            order[place] = axis
    dim_of = {axis: dim for dim, axes in enumerate(layout.dims) for axis in axes}
    placements: list[Placement] = [
        Shard(dim_of[a]) if a in dim_of else Partial() if a in layout.pending else Replicate() for a in order
    ]
    return layout.grid if order == sorted(order) else layout.grid.transposed(tuple(order)), placements
