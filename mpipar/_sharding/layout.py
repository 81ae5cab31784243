"""Which block of a tensor each rank holds."""

import math
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from mpipar._base.digest import text_digest
from mpipar._base.dtypes import short_name
from mpipar._base.interned import Interned
from mpipar._sharding.grid import Grid, matching_axes

Shape = tuple[int, ...]
Axes = tuple[int, ...]
Boxes = tuple[np.ndarray, np.ndarray]
"""[position, dim] starts and stops of a box for every rank of a grid."""


class Layout(metaclass=Interned):
    """A grid, the axes that split each dim (outermost first), and the axes over which `reduction` is pending."""

    def __init__(self, grid: Grid, dims: tuple[Axes, ...], pending: Axes, reduction: str) -> None:
        self.grid, self.dims, self.pending, self.reduction = grid, dims, pending, reduction
        self.cut_axes = frozenset(axis for axes in dims for axis in axes)
        self.is_replicated = not self.cut_axes and not pending
        self.digest = hash((grid.digest, dims, pending, text_digest(reduction)))

    def bounds(self, dim: int, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Where the block of each rank of the grid starts and stops along a dim of this size."""
        axes = self.real_dims[dim]
        return split_range(size, tuple(self.grid.shape[axis] for axis in axes), self.grid.coordinates[list(axes)])

    def boxes(self, shape: Shape) -> Boxes:
        """The blocks of a tensor of this shape."""
        start = np.zeros((self.grid.size, len(shape)), np.int64)
        stop = start + np.array(shape, np.int64)
        for dim, axes in enumerate(self.real_dims):
            if axes:
                start[:, dim], stop[:, dim] = self.bounds(dim, shape[dim])
        return start, stop

    def largest_block(self, shape: Shape) -> Shape:
        """The shape of the first block."""
        return tuple(-(-size // self.grid.count(axes)) for size, axes in zip(shape, self.dims))

    def with_pending(self, pending: Axes) -> "Layout":
        """The same cuts, pending over other axes."""
        return make_layout(self.grid, self.dims, pending, self.reduction)

    @property
    def settled(self) -> "Layout":
        """The same cuts with nothing pending."""
        return self.with_pending(()) if self.pending else self

    @cached_property
    def real_dims(self) -> tuple[Axes, ...]:
        """`dims` without the axes of size 1, which split nothing."""
        return tuple(tuple(axis for axis in axes if self.grid.shape[axis] > 1) for axes in self.dims)

    @cached_property
    def real_pending(self) -> Axes:
        """`pending` without the axes of size 1."""
        return tuple(axis for axis in self.pending if self.grid.shape[axis] > 1)

    @cached_property
    def is_whole(self) -> bool:
        """Whether each rank of the grid holds the complete value."""
        return not any(self.real_dims) and not self.real_pending

    def nested(self, dim: int, axes: Axes) -> "Layout":
        """This layout with `dim` also split by `axes`, innermost; they are no longer pending."""
        dims = (*self.dims[:dim], self.dims[dim] + axes, *self.dims[dim + 1 :])
        return make_layout(self.grid, dims, tuple(a for a in self.pending if a not in axes), self.reduction)


def make_layout(grid: Grid, dims: tuple[Axes, ...], pending: Axes = (), reduction: str = "sum") -> Layout:
    """A Layout in its one canonical spelling."""
    return Layout(grid, dims, tuple(sorted(pending)), reduction if pending else "sum")


def replicated(grid: Grid, ndim: int) -> Layout:
    """The whole tensor on every rank of `grid`."""
    return Layout(grid, ((),) * ndim, (), "sum")


@lru_cache(maxsize=4096)
def translate(layout: Layout, grid: Grid) -> Layout:
    """The closest settled layout on another grid: cuts that it cannot express are dropped."""
    if layout.grid is grid:
        return layout.settled
    dims = []
    for axes in layout.dims:
        found: Axes = ()
        for axis in axes:
            match = matching_axes(layout.grid, axis, grid)
            if match is None:
                break
            found += match
        dims.append(found)
    return make_layout(grid, tuple(dims))


def split_range(size: int, counts: Shape, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Start and stop of the blocks at `indices` [axis, block] of nested splits. Blocks have the ceiling size."""
    start = np.zeros(indices.shape[1], np.int64)
    stop = start + size
    for count, index in zip(counts, indices):
        width = -((start - stop) // count)
        start = np.minimum(start + index * width, stop)
        stop = np.minimum(start + width, stop)
    return start, stop


@lru_cache(maxsize=4096)
def edges(size: int, counts: Shape) -> np.ndarray:
    """The boundaries of all the blocks of a dim under nested splits, from 0 to `size`."""
    start, _ = split_range(size, counts, np.indices(counts).reshape(len(counts), math.prod(counts)))
    return np.append(start, size)


@lru_cache(maxsize=1024)
def all_boxes(shape: Shape, layout: Layout) -> Boxes:
    """The block of every rank of the layout's grid."""
    return layout.boxes(shape)


def largest_block(shape: Shape, layout: Layout) -> Shape:
    """A shape that no block exceeds, and that every rank agrees on."""
    return layout.largest_block(shape)


class Box(NamedTuple):
    """A rectangular part of a tensor."""

    start: Shape
    shape: Shape

    @property
    def slices(self) -> tuple[slice, ...]:
        """The part as an index."""
        return tuple(slice(start, start + size) for start, size in zip(self.start, self.shape))


class TensorType(metaclass=Interned):
    """Everything about a tensor but its values. Prints as `f32[128@dp, 64] partial(tp)`."""

    def __init__(self, shape: Shape, dtype: np.dtype, layout: Layout) -> None:
        self.shape, self.dtype, self.layout = shape, dtype, layout
        self.ndim, self.size = len(shape), math.prod(shape)
        self.digest = hash((shape, dtype.itemsize, ord(dtype.kind), layout.digest))
        self._boxes: dict[int, Box | None] = {}

    def __str__(self) -> str:
        names, layout = self.layout.grid.names, self.layout
        dims = ", ".join(
            "@".join([str(size), *(names[a] for a in axes)]) for size, axes in zip(self.shape, layout.dims)
        )
        kind = "partial" if layout.reduction == "sum" else f"partial-{layout.reduction}"
        pending = f" {kind}({', '.join(names[axis] for axis in layout.pending)})" if layout.pending else ""
        return f"{short_name(self.dtype)}[{dims}]{pending}"

    def laid_out(self, layout: Layout) -> "TensorType":
        """The same shape and dtype under another layout."""
        return TensorType(self.shape, self.dtype, layout)

    @cached_property
    def block_size(self) -> int:
        """Elements of the largest block."""
        return math.prod(largest_block(self.shape, self.layout))

    @property
    def block_bytes(self) -> int:
        """Bytes of the largest block."""
        return self.block_size * self.dtype.itemsize

    def box(self, rank: int) -> Box | None:
        """The block of `rank`, or None if it is outside the grid."""
        if rank not in self._boxes:
            index = self.layout.grid.position.get(rank)
            if index is None:
                self._boxes[rank] = None
            else:
                start, stop = (bounds[index] for bounds in all_boxes(self.shape, self.layout))
                self._boxes[rank] = Box(tuple(start.tolist()), tuple((stop - start).tolist()))
        return self._boxes[rank]

    def local_shape(self, rank: int) -> Shape:
        """The shape of the array that `rank` stores, which is empty outside the grid."""
        box = self.box(rank)
        return (0,) * max(self.ndim, 1) if box is None else box.shape


def row_major(shape: Shape) -> Shape:
    """The strides, in elements, of a contiguous array."""
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
