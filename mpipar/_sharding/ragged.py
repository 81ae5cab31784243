"""Blocks of any sizes. Such a layout exists only until its tensor has been moved into the standard split."""

import numpy as np

from mpipar._base.errors import ShapeError
from mpipar._sharding.grid import Grid
from mpipar._sharding.layout import Axes, Layout, TensorType, all_boxes, edges

Edges = tuple[tuple[int, ...], ...]


class Ragged(Layout):
    """A layout whose blocks have given `ends`: for each dim, from 0 to its size."""

    def __init__(self, grid: Grid, dims: tuple[Axes, ...], pending: Axes, ends: Edges) -> None:
        super().__init__(grid, dims, pending, "sum")
        self._ends = ends
        self.digest = hash((self.digest, ends))

    def bounds(self, dim: int, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Where the block of each rank of the grid starts and stops along a dim."""
        ends, index = np.array(self._ends[dim]), self.grid.index_along(self.dims[dim])
        return ends[index], ends[index + 1]


def tiled(shapes: np.ndarray, dtype: np.dtype, layout: Layout) -> TensorType:
    """The type of the tensor whose blocks, placed as `layout` says, have `shapes` [position, dim]."""
    found = []
    for dim, axes in enumerate(layout.dims):
        index, sizes = layout.grid.index_along(axes), np.zeros(layout.grid.count(axes), np.int64)
        sizes[index] = shapes[:, dim]
        if not np.array_equal(sizes[index], shapes[:, dim]):
            raise ShapeError(
                f"the blocks do not tile a tensor: their sizes along dim {dim} are {shapes[:, dim].tolist()}, "
                "and may differ only between ranks that split that dim"
            )
        found.append((0, *np.cumsum(sizes).tolist()))
    shape = tuple(ends[-1] for ends in found)
    start, stop = all_boxes(shape, layout)
    standard = np.array_equal(stop - start, shapes)
    return TensorType(
        shape, dtype, layout if standard else Ragged(layout.grid, layout.dims, layout.pending, tuple(found))
    )


def rows_where_they_lie(whole: TensorType, rows: range) -> TensorType:
    """The type of these ascending rows of a settled tensor, if each rank keeps those that it holds."""
    layout = whole.layout
    ends = [
        edges(size, tuple(layout.grid.shape[axis] for axis in axes)) for size, axes in zip(whole.shape, layout.dims)
    ]
    ends[0] = (-((rows.start - ends[0]) // rows.step)).clip(0, len(rows))
    ragged = Ragged(layout.grid, layout.dims, (), tuple(tuple(dim.tolist()) for dim in ends))
    return TensorType((len(rows), *whole.shape[1:]), whole.dtype, ragged)
