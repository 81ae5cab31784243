"""Blocks that may overlap or leave gaps: a block with its halo, or only the edges that ranks give or get.

Such a layout exists only between the calls into which the partitioner expands one that reads across a cut.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from mpipar._sharding.grid import Grid
from mpipar._sharding.layout import Axes, Boxes, Layout, Shape


class Spans(Layout):
    """A layout in which each rank of the grid holds a given box. `dims` names the axes along which those differ."""

    def __init__(self, grid: Grid, dims: tuple[Axes, ...], pending: Axes, corners: tuple[int, ...]) -> None:
        super().__init__(grid, dims, pending, "sum")
        self._start, self._stop = np.array(corners, np.int64).reshape(2, grid.size, len(dims))
        self.is_replicated = self.is_whole = False
        self.digest = hash((self.digest, corners))

    def boxes(self, shape: Shape) -> Boxes:
        """Those that were given."""
        return self._start, self._stop

    def largest_block(self, shape: Shape) -> Shape:
        """The longest side of any box along each dim."""
        return tuple((self._stop - self._start).max(0).tolist())


def spans(like: Layout, boxes: Boxes) -> Spans:
    """The layout with these boxes, and the axes and pending sums of `like`."""
    return Spans(like.grid, like.dims, like.pending, tuple(np.ravel(boxes).tolist()))


def entries_within(taken: range, low: Any, high: Any) -> tuple[Any, Any]:
    """The start and stop of the positions in `taken` whose entries are in `range(low, high)`. Also for arrays."""
    step = taken.step if len(taken) > 1 else 1  # equal ranges must give equal answers
    if step > 0:
        first, stop = -((taken.start - low) // step), -((taken.start - high) // step)
    else:
        first, stop = (taken.start - high) // -step + 1, (taken.start - low) // -step + 1
    return np.minimum(np.maximum(first, 0), len(taken)), np.minimum(np.maximum(stop, 0), len(taken))


def boxes_within(ranges: tuple[range, ...], boxes: Boxes) -> Boxes:
    """The boxes of the slice `ranges` of a tensor that lie in these boxes of the tensor."""
    start, stop = zip(*map(entries_within, ranges, boxes[0].T, boxes[1].T))
    return np.stack(start, 1), np.stack(stop, 1)


def missing_boxes(held: Boxes, needed: Boxes) -> Iterator[Boxes]:
    """What ranks need and do not hold: for each side and each corner that any of them lacks, a box for each rank."""
    low, high = (np.clip(bound, *needed) for bound in held)
    starts, stops = np.stack([low, needed[0], high]), np.stack([high, low, needed[1]])  # own, below, above
    dims = np.arange(low.shape[1])
    zones = [np.flatnonzero((stops > starts)[:, :, dim].any(1)) for dim in dims]
    for choice in itertools.product(*zones):
        start, stop = starts[choice, :, dims].T, stops[choice, :, dims].T
        lacks = (stop > start).all(1, keepdims=True)
        if any(choice) and lacks.any():
            yield start * lacks, stop * lacks


def boxes_to_give(layout: Layout, held: Boxes, wanted: Boxes) -> Boxes:
    """For each rank, a box of its block around all that is `wanted` of it. `layout` says which blocks are alike."""
    start, stop = np.empty_like(held[0]), np.empty_like(held[1])
    for dim, axes in enumerate(layout.dims):
        block = layout.grid.index_along(axes)
        holders = np.unique(block, return_index=True)[1]
        low = np.maximum(held[0][holders, dim, None], wanted[0][:, dim])
        high = np.minimum(held[1][holders, dim, None], wanted[1][:, dim])
        last = high.max(1, where=low < high, initial=0)
        first = np.minimum(low.min(1, where=low < high, initial=np.iinfo(np.int64).max), last)
        start[:, dim], stop[:, dim] = first[block], last[block]
    return start, stop
