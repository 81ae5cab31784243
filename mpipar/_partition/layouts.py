"""Requests for layouts that are stated in terms of other layouts, and so follow them when those change."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from mpipar._base import dtypes
from mpipar._ir.context import now, setting
from mpipar._ir.graph import Role, Value, next_serial
from mpipar._partition.calls import move
from mpipar._partition.requests import macro
from mpipar._partition.waste import warn_once, wasted_gather
from mpipar._partition.zero import split_over
from mpipar._primitives.elementwise import add, cast
from mpipar._primitives.movement import broadcast, iota
from mpipar._sharding.grid import Grid, contains
from mpipar._sharding.layout import Layout, Shape, TensorType, make_layout, replicated, translate

LayoutSource = Layout | Value
"""A layout, or a value whose cuts are meant."""
_NEARLY_EVEN = 1.15


@macro
def settled(value: Value, why: str) -> Value:
    """`value` with no pending sum."""
    return move(value, value.type.layout.settled, why)


@macro
def settled_together(values: list[Value], why: str) -> list[Value]:
    """`values`, none of which depends on another, with no pending sums. In a plan they travel in one bucket."""
    with setting(bucket=next_serial()):
        return [settled(value, why) for value in values]


@macro
def laid_out_like(value: Value, model: Value, why: str, keeps_pending: bool = False) -> Value:
    """`value` with the cuts of `model`."""
    return move(value, model.type.layout if keeps_pending else model.type.layout.settled, why)


@macro
def laid_out_as_gradient(value: Value, leaf: Value, axis: str | None, why: str, is_gradient: bool = False) -> Value:
    """`value` with the cuts of `leaf`, and also cut over the mesh `axis` over which its optimizer splits updates."""
    return move(value, split_over(leaf.type, axis), why, is_gradient=is_gradient)


def state_layout(shape: Shape, leaf: TensorType, axis: str | None) -> Layout:
    """Where an optimizer keeps state for `leaf`: cut like its gradient or, for a scalar, whole on its ranks."""
    layout = split_over(leaf, axis)
    return layout if shape else replicated(layout.grid, 0)


@macro
def laid_out_as_state(value: Value, leaf: Value, axis: str | None) -> Value:
    """`value` under its `state_layout`."""
    return move(value, state_layout(value.shape, leaf.type, axis), "a new layout")


@macro
def gathered_along(value: Value, axes: tuple[int, ...]) -> Value:
    """`value` with these dims whole."""
    layout = value.type.layout
    dims = tuple(() if dim in axes else cuts for dim, cuts in enumerate(layout.dims))
    if dims == layout.dims:
        return value
    whole, why = value.type.laid_out(make_layout(layout.grid, dims, layout.pending)), "a dim that must be whole"
    if value.role is not Role.PARAMETER and (warning := wasted_gather(value.type, whole, (), why)):
        warn_once(warning)
    return move(value, whole.layout, why)


@macro
def cut_only_along(value: Value, dim: int, why: str) -> Value:
    """`value` with the cuts of all its dims nested on one of them."""
    layout = value.type.layout
    axes = layout.dims[dim] + tuple(axis for other, cuts in enumerate(layout.dims) if other != dim for axis in cuts)
    dims = tuple(axes if other == dim else () for other in range(value.type.ndim))
    return move(value, make_layout(layout.grid, dims), why)


def with_cut_moved(value: Value, dim: int, takers: Sequence[int], why: str) -> Value:
    """`value` with `dim` whole, and its cut on the one of `takers` that it splits best: an all-to-all.

    Of equally good ones, that is one with no cut yet, and then the nearest. With no use in any, it is gathered.
    """
    layout = value.type.layout

    def moved(taker: int) -> Layout:
        dims = [() if at == dim else axes for at, axes in enumerate(layout.dims)]
        return make_layout(layout.grid, tuple(dims)).nested(taker, layout.dims[dim])

    def badness(taker: int) -> tuple[float, bool, int]:
        even = value.type.size / layout.grid.count(tuple(layout.cut_axes))
        size = value.type.laid_out(moved(taker)).block_size
        return max(size, _NEARLY_EVEN * even), bool(layout.dims[taker]), abs(taker - dim)

    useful = [taker for taker in takers if value.shape[taker] > 1]
    if not (useful and layout.real_dims[dim]):
        return gathered_along(value, (dim,))
    return move(value, moved(min(useful, key=badness)), why)


def gathered_for_batch(weight: Value, batch: Value, dim: int) -> Value:
    """`weight` without its cuts over the axes that cut this dim of `batch`, so that a loop need not gather it."""
    layout = weight.type.layout
    taken = translate(batch.type.layout, layout.grid).dims[dim]
    dims = tuple(tuple(axis for axis in axes if axis not in taken) for axes in layout.dims)
    return move(weight, make_layout(layout.grid, dims, layout.pending), "a weight that every step reads")


@macro
def sent_to_stage(value: Value, stage: Grid) -> Value:
    """`value` on the ranks of a pipeline stage, with the cuts that these can express."""
    if contains(stage, value.type.layout.grid):
        return value
    return move(value, translate(value.type.layout, stage), "input of a pipeline stage")


@macro
def on_all_ranks(scalar: Value, why: str) -> Value:
    """A scalar that every rank of the world holds."""
    grid, world = scalar.type.layout.grid, now.engine.grid
    return move(scalar, replicated(grid if grid.size == world.size else world, 0), why)


@macro
def total_on_all_ranks(scalars: list[Value], why: str) -> Value:
    """The sum of scalars from any ranks. Those that are pending over the same axes are reduced together."""
    groups: dict[Layout, list[Value]] = {}
    for scalar in scalars:
        groups.setdefault(scalar.type.layout, []).append(scalar)
    sums = [reduce(add, members) for members in groups.values()]
    with setting(bucket=next_serial()):
        moved = [move(total, replicated(now.engine.grid, 0), why) for total in sums]
    return reduce(lambda a, b: add(*(as_common_dtype(x, a, b) for x in (a, b))), moved)


def as_common_dtype(value: Value, *others: Value) -> Value:
    """`value` in the dtype to which `others` promote."""
    dtype = dtypes.promote(x.dtype for x in others)
    return value if value.dtype == dtype else cast(value, dtype=dtype)


@macro
def broadcast_as(value: Value, shape: Shape, like: LayoutSource) -> Value:
    """`value`, repeated to fill a new tensor."""
    layout = _layout_of(like)
    with setting(stage=None):
        value = broadcast(value, shape=shape, hint=layout.settled)
    return move(value, layout, "a new tensor")


@macro
def indices(shape: Shape, like: LayoutSource, axis: int, dtype: np.dtype | None = None) -> Value:
    """0, 1, ... along `axis`, shaped and cut to broadcast against a tensor of this shape and these cuts."""
    layout, line = _layout_of(like), tuple(size if dim == axis else 1 for dim, size in enumerate(shape))
    cut = make_layout(layout.grid, tuple(axes if dim == axis else () for dim, axes in enumerate(layout.dims)))
    narrowest = dtypes.int32 if shape[axis] < 2**31 else dtypes.int64
    with setting(stage=None):
        return iota(shape=line, axis=axis, dtype=narrowest if dtype is None else dtype, hint=cut)


def _layout_of(source: LayoutSource) -> Layout:
    return source.type.layout.settled if isinstance(source, Value) else source
