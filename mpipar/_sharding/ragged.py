"""Blocks of any sizes. Such a layout exists only until its tensor has been moved into the standard split."""

import numpy as np

from mpipar._base.errors import ShapeError
from mpipar._sharding.grid import Grid
from mpipar._sharding.layout import Axes, Layout, TensorType, all_boxes

Edges = tuple[tuple[int, ...], ...]


class Ragged(Layout):
    """A layout whose blocks end at given `edges`: for each dim, from 0 to its size."""

    def __init__(self, grid: Grid, dims: tuple[Axes, ...], pending: Axes, edges: Edges) -> None:
        super().__init__(grid, dims, pending, "sum")
        self._edges = edges
        self.digest = hash((self.digest, edges))

    def bounds(self, dim: int, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Where the block of each rank of the grid starts and stops along a dim."""
        edges, index = np.array(self._edges[dim]), self.grid.index_along(self.dims[dim])
        return edges[index], edges[index + 1]


def tiled(shapes: np.ndarray, dtype: np.dtype, layout: Layout) -> TensorType:
    """The type of the tensor whose blocks, placed as `layout` says, have `shapes` [position, dim]."""
    edges = []
    for dim, axes in enumerate(layout.dims):
        index, sizes = layout.grid.index_along(axes), np.zeros(layout.grid.count(axes), np.int64)
        sizes[index] = shapes[:, dim]
        if not np.array_equal(sizes[index], shapes[:, dim]):
            raise ShapeError(
                f"the blocks do not tile a tensor: their sizes along dim {dim} are {shapes[:, dim].tolist()}, "
                "and may differ only between ranks that split that dim"
            )
        edges.append((0, *np.cumsum(sizes).tolist()))
    shape = tuple(ends[-1] for ends in edges)
    start, stop = all_boxes(shape, layout)
    standard = np.array_equal(stop - start, shapes)
    return TensorType(
        shape, dtype, layout if standard else Ragged(layout.grid, layout.dims, layout.pending, tuple(edges))
    )
