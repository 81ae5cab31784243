"""A named, n-dimensional arrangement of ranks."""

import math
from functools import cached_property, lru_cache

import numpy as np

from mpipar._base.digest import text_digest
from mpipar._base.errors import ShardingError
from mpipar._base.interned import Interned

WORLD_AXIS = "world"


class Grid(metaclass=Interned):
    """`ranks`, laid out row-major in `shape`, with one name per axis."""

    def __init__(self, ranks: tuple[int, ...], shape: tuple[int, ...], names: tuple[str, ...]) -> None:
        self.ranks, self.shape, self.names = ranks, shape, names
        self.size = len(ranks)
        self.members = frozenset(ranks)
        self.position = {rank: index for index, rank in enumerate(ranks)}
        self.digest = hash((ranks, shape, text_digest(repr(names))))

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Grid, (self.ranks, self.shape, self.names)  # so that a copy is the interned grid again

    def __str__(self) -> str:
        axes = ", ".join(f"{name}={size}" for name, size in zip(self.names, self.shape))
        if self.ranks == tuple(range(self.size)):
            return f"mesh({axes})"
        shown = ", ".join(map(str, self.ranks[:8])) + (", ..." if self.size > 8 else "")
        return f"mesh({axes}) on ranks [{shown}]"

    @cached_property
    def array(self) -> np.ndarray:
        """The ranks as a flat array."""
        return np.array(self.ranks)

    @cached_property
    def coordinates(self) -> np.ndarray:
        """[axis, position]: where each rank stands on each axis."""
        return np.indices(self.shape).reshape(len(self.shape), self.size)

    def coordinate(self, rank: int) -> tuple[int, ...] | None:
        """Where `rank` stands, or None if it is outside the grid."""
        index = self.position.get(rank)
        return None if index is None else tuple(self.coordinates[:, index].tolist())

    def count(self, axes: tuple[int, ...]) -> int:
        """How many blocks these axes make."""
        return math.prod([self.shape[axis] for axis in axes])

    def index_along(self, axes: tuple[int, ...]) -> np.ndarray:
        """For each position, its row-major index over `axes` alone."""
        index = np.zeros(self.size, np.int64)
        for axis in axes:
            index = index * self.shape[axis] + self.coordinates[axis]
        return index

    def axis(self, name: str) -> int:
        """The index of the axis called `name`."""
        if name not in self.names:
            raise ShardingError(f"{self} has no axis {name!r}; its axes are {', '.join(map(repr, self.names))}")
        return self.names.index(name)

    def transposed(self, order: tuple[int, ...]) -> "Grid":
        """The same ranks with the axes in another order."""
        return grid_of(self.array.reshape(self.shape).transpose(order), tuple(self.names[axis] for axis in order))


def grid_of(ranks: np.ndarray, names: tuple[str, ...]) -> Grid:
    """The grid with this array of ranks."""
    return Grid(tuple(ranks.ravel().tolist()), ranks.shape, names)


@lru_cache(maxsize=64)
def world_grid(size: int) -> Grid:
    """All ranks in a line: where a tensor lives that nobody has placed."""
    return Grid(tuple(range(size)), (size,), (WORLD_AXIS,))


@lru_cache(maxsize=1024)
def positions_in(grid: Grid, other: Grid) -> np.ndarray:
    """For each rank of `grid`, its position in `other`, or -1."""
    return np.array([other.position.get(rank, -1) for rank in grid.ranks])


@lru_cache(maxsize=1024)
def contains(grid: Grid, other: Grid) -> bool:
    """Whether every rank of `other` is in `grid`."""
    return other.members <= grid.members


@lru_cache(maxsize=4096)
def matching_axes(source: Grid, axis: int, target: Grid) -> tuple[int, ...] | None:
    """The axes of `target`, outermost first, that split a dim as `axis` of `source` does; None if there are none.

    Grids that share their ranks are compared by where the ranks stand, others by the axes' names.
    """
    name, size = source.names[axis], source.shape[axis]
    named = name in target.names and target.shape[target.axis(name)] == size
    if size == 1 or not contains(source, target):
        return (target.axis(name),) if named else () if size == 1 else None
    along = source.coordinates[axis][positions_in(target, source)]
    steps = {a: along[math.prod(target.shape[a + 1 :])] - along[0] for a, n in enumerate(target.shape) if n > 1}
    axes = tuple(sorted((a for a in steps if steps[a]), key=lambda a: -steps[a]))
    return axes if target.count(axes) == size and np.array_equal(target.index_along(axes), along) else None
