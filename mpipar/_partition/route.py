"""The reshard planner: the collectives that take a tensor from one layout to another.

Routes are the same on every rank. `_sharding.exchange` says what one rank does in each.
"""

from functools import lru_cache

import numpy as np

from mpipar._sharding.grid import contains, positions_in
from mpipar._sharding.layout import Axes, Layout, TensorType, largest_block, make_layout, translate
from mpipar._sharding.leg import LOCAL, Leg, added_pending, held_and_needed, resolved_axes

_ONE_ROUND_BYTES = 1 << 14
"""Up to this many bytes received, an all-reduce sends whole blocks: a second round would cost more than it saves."""


@lru_cache(maxsize=4096)
def route(source: TensorType, target: Layout) -> tuple[Leg, ...]:
    """The legs from `source` to the layout `target`; none if it is there already."""
    if source.layout is target:
        return ()
    if not resolved_axes(source.layout, target) or not source.size:
        return (Leg(_kind(source, target), (source, source.laid_out(target))),)
    leg = _reduction(source, target)
    return (leg, *route(leg.target, target))


def _reduction(source: TensorType, target: Layout) -> Leg:
    """The first leg of a route that has a reduction to carry out."""
    layout = source.layout
    axes = resolved_axes(layout, target)
    near = translate(target, layout.grid)
    kept = tuple(axis for axis in layout.pending if axis in target.pending and target.grid is layout.grid)
    refines = all(new[: len(old)] == old for old, new in zip(layout.real_dims, near.real_dims))
    if refines and not near.cut_axes.isdisjoint(axes):
        rest = tuple(axis for axis in axes if axis not in near.cut_axes)
        scattered = make_layout(layout.grid, near.dims, kept + rest, layout.reduction)
        return Leg("reduce_scatter", (source, source.laid_out(scattered)))
    count = layout.grid.count(axes)
    small = (count - 1) * source.block_bytes <= _ONE_ROUND_BYTES or not source.ndim
    if not small and not (refines and contains(layout.grid, target.grid)):
        return Leg("reduce_scatter", (source, _scattered(source, axes)))  # the blocks move on anyway
    end = source.laid_out(near.with_pending(kept) if refines else layout.with_pending(kept))
    if small or count == 2:
        return Leg("all_reduce", (source, end))
    return Leg("all_reduce", (source, _scattered(end, axes), end))


def _scattered(whole: TensorType, axes: Axes) -> TensorType:
    """`whole`, also split by `axes`: on the first dim that they split well, whose pieces are the most contiguous."""
    block, count = largest_block(whole.shape, whole.layout), whole.layout.grid.count(axes)
    good = [dim for dim, size in enumerate(block) if size % count == 0 or size >= 8 * count]
    return whole.laid_out(whole.layout.nested(good[0] if good else int(np.argmax(block)), axes))


def _lacking(source: TensorType, target: Layout) -> np.ndarray:
    """For each rank of the target, how many elements it needs and does not hold."""
    (held_start, held_stop), (start, stop) = held_and_needed(source, target)
    shared = (np.minimum(held_stop, stop) - np.maximum(held_start, start)).clip(0).prod(1)
    lacking = (stop - start).prod(1) - shared * (positions_in(target.grid, source.layout.grid) >= 0)
    return lacking * (target.grid.index_along(added_pending(source.layout, target)) == 0)


def _kind(source: TensorType, target: Layout) -> str:
    """The name of a move that sums nothing."""
    old, new = source.layout.grid, target.grid
    if contains(old, new) and not _lacking(source, target).any():
        return LOCAL
    if old.members != new.members:
        return "broadcast" if contains(new, old) and source.layout.is_whole and target.is_whole else "send_recv"
    (held_start, held_stop), (start, stop) = held_and_needed(source, target)
    if (((start <= held_start) & (held_stop <= stop)).all(1) | (held_start == held_stop).any(1)).all():
        return "all_gather"
    same_axes = translate(target, old).cut_axes == source.layout.cut_axes
    return "all_to_all" if same_axes else "send_recv"


@lru_cache(maxsize=4096)
def cost(source: TensorType, target: Layout) -> int:
    """The most bytes that any rank receives on the route."""
    elements = 0
    for leg in route(source, target):
        for old, new in zip(leg.types, leg.types[1:]) if leg.kind != LOCAL else ():
            addends = old.layout.grid.count(resolved_axes(old.layout, new.layout))
            elements += int(_lacking(old, new.layout).max()) + (addends - 1) * new.block_size
    return elements * source.dtype.itemsize
