"""Process meshes."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from mpipar._base.errors import ShardingError
from mpipar._base.limits import MAX_MESH_AXES
from mpipar._ir.context import home_grid, now
from mpipar._runtime.session import session
from mpipar._sharding.grid import Grid, grid_of
from mpipar._sharding.layout import Layout, replicated
from mpipar._sharding.placements import Placements, lower


class ProcessMesh:
    """A named grid of ranks.

    Args:
        ranks: Nested lists, or an array, of distinct ranks. They need not be all the ranks of the world.
        dim_names: A name for each axis; by default `d0`, `d1`, ...
    """

    def __init__(self, ranks: Any, dim_names: Sequence[str] | None = None) -> None:
        try:
            array = np.asarray(ranks)
        except ValueError:
            raise ShardingError(f"the rows of a mesh must be equally long, but those of {ranks} are not") from None
        if not array.size or not array.ndim or array.dtype.kind not in "iu":
            raise ShardingError(f"a mesh needs a list of whole-number ranks, such as [[0, 1], [2, 3]], not {ranks!r}")
        if array.ndim > MAX_MESH_AXES:
            raise ShardingError(f"a mesh may have {MAX_MESH_AXES} axes, not {array.ndim}; merge some of them")
        names = tuple(f"d{axis}" for axis in range(array.ndim)) if dim_names is None else dim_names
        names = (names,) if isinstance(names, str) else tuple(names)
        if len(set(names)) != array.ndim or len(names) != array.ndim or not all(isinstance(n, str) for n in names):
            raise ShardingError(f"a mesh of shape {array.shape} needs {array.ndim} distinct names, not {list(names)}")
        self._grid = grid_of(array, names)
        if len(self._grid.members) != array.size:
            raise ShardingError(f"a rank may stand in a mesh only once, but {array.tolist()} repeats one")
        size = now.engine.grid.size
        if array.min() < 0 or array.max() >= size:
            raise ShardingError(
                f"the mesh names rank {array.min() if array.min() < 0 else array.max()}, but the world has ranks 0 to "
                f"{size - 1}; start enough of them with `mpirun -n {max(array.max() + 1, array.size)}`"
            )

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        return self._grid.shape

    @property
    def dim_names(self) -> tuple[str, ...]:
        """The name of each axis."""
        return self._grid.names

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._grid.shape)

    @property
    def ranks(self) -> np.ndarray:
        """The ranks, in the mesh's shape."""
        return self._grid.array.reshape(self.shape).copy()

    @property
    def coordinate(self) -> tuple[int, ...] | None:
        """Where this rank stands, or None if it is not in the mesh."""
        return self._grid.coordinate(now.engine.rank)

    def size(self, axis: str | None = None) -> int:
        """The number of ranks along an axis, or in the whole mesh."""
        return self._grid.size if axis is None else self.shape[self._grid.axis(axis)]

    def select(self, **indices: int) -> "ProcessMesh":
        """The sub-mesh at these indices, such as `select(pp=0)`. The axes go, but one of size 1 stays if all would."""
        index: list[Any] = [slice(None)] * self.ndim
        for name, position in indices.items():
            if not isinstance(position, Integral) or not -self.size(name) <= position < self.size(name):
                raise ShardingError(f"axis {name!r} of {self} has indices 0 to {self.size(name) - 1}, not {position!r}")
            index[self._grid.axis(name)] = position
        names = tuple(name for name in self.dim_names if name not in indices) or self.dim_names[:1]
        return mesh_of(grid_of(np.atleast_1d(self.ranks[tuple(index)]), names))

    def comm(self, axis: str | None = None) -> Any:
        """An mpi4py communicator of the ranks along `axis` through this one, or of the whole mesh; None outside it.

        It belongs to mpipar: do not free it.
        """
        coordinate, along = self.coordinate, None if axis is None else self._grid.axis(axis)
        if coordinate is None:
            return None
        line = self.ranks[tuple(slice(None) if along in (None, a) else i for a, i in enumerate(coordinate))]
        return session().world.groups.communicator(tuple(line.ravel().tolist()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ProcessMesh) and other._grid is self._grid

    def __hash__(self) -> int:
        return hash(self._grid)

    def __repr__(self) -> str:
        return str(self._grid)


def mesh_of(grid: Grid) -> ProcessMesh:
    """The public face of a grid."""
    mesh = object.__new__(ProcessMesh)
    mesh._grid = grid
    return mesh


def make_mesh(**sizes: int) -> ProcessMesh:
    """A mesh over all ranks, such as `make_mesh(dp=-1, tp=2)`. One size may be -1, which takes what is left.

    Neighbouring ranks lie along the last axis, so put the axis that communicates most there.
    """
    ranks, asked = now.engine.grid.size, ", ".join(f"{name}={size!r}" for name, size in sizes.items())
    valid = all(isinstance(size, Integral) and (size > 0 or size == -1) for size in sizes.values())
    if not sizes or not valid or list(sizes.values()).count(-1) > 1:
        raise ShardingError(f"make_mesh({asked}) needs sizes of at least 1, of which one may be -1: dp=-1, tp=2")
    fixed = math.prod(size for size in sizes.values() if size > 0)
    if ranks % fixed or (fixed != ranks and -1 not in sizes.values()):
        wanted = f"a multiple of {fixed}" if -1 in sizes.values() else fixed
        raise ShardingError(
            f"a mesh of {asked} needs {wanted} ranks, but there are {ranks}; change the sizes or `mpirun -n`"
        )
    return ProcessMesh(np.arange(ranks).reshape(tuple(sizes.values())), tuple(sizes))


def layout_from(mesh: ProcessMesh | None, placements: Placements | None, ndim: int) -> Layout:
    """The layout that a pair of `mesh` and `placements` arguments spells."""
    if mesh is None:
        if placements:
            raise ShardingError("placements need a mesh; pass mesh= too")
        return replicated(home_grid(), ndim)
    if not isinstance(mesh, ProcessMesh):
        raise ShardingError(f"expected a mesh from mp.make_mesh or mp.ProcessMesh, not {type(mesh).__name__}")
    return replicated(mesh._grid, ndim) if placements is None else lower(mesh._grid, placements, ndim)
