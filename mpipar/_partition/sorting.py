"""Sorts along a cut dim, with no rank holding much more than its share."""

import math
from collections.abc import Sequence
from typing import Any

from mpipar._base import dtypes
from mpipar._ir.context import setting
from mpipar._ir.graph import Value, constant
from mpipar._partition.calls import move
from mpipar._partition.layouts import gathered_along, indices, settled, with_cut_moved
from mpipar._partition.requests import macro
from mpipar._primitives.movement import along, broadcast, concatenate, reshape, slice_, transpose
from mpipar._primitives.ordering import sort
from mpipar._sharding.layout import Layout, make_layout

_GATHERED_ELEMENTS = 1 << 12
"""So few are sorted sooner after one all-gather."""
_WHY = "sorting along a cut dim"


def argsort(value: Value, axis: int, descending: bool = False) -> Value:
    """The indices that sort `value`, stably."""
    places = indices(value.shape, value, axis, dtypes.int64)
    return sorted_along(value, places, axis=axis, descending=descending, keys=2)[1]


def sorted_along(*operands: Value, **params: Any) -> list[Value]:
    """The primitive `sort`, whose results have the cuts of its first operand."""
    with setting(taping=False):
        return _sorted([*operands], **params)


@macro
def _sorted(operands: list[Value], axis: int, descending: bool, keys: int) -> list[Value]:
    """If there are lines enough, each rank gets some of them whole. Else each line is sorted by several."""
    first, params = settled(operands[0], _WHY), {"descending": descending, "keys": keys}
    layout, operands = first.type.layout, [first, *operands[1:]]
    ranks = layout.grid.count(layout.dims[axis])
    others = [dim for dim in range(first.type.ndim) if dim != axis]
    if ranks == 1 or first.type.size <= _GATHERED_ELEMENTS:
        results = sort(gathered_along(first, (axis,)), *operands[1:], axis=axis, **params)
    elif any(layout.largest_block(first.shape)[dim] >= ranks for dim in others):
        results = sort(with_cut_moved(first, axis, others, _WHY), *operands[1:], axis=axis, **params)
    else:
        spread = [move(broadcast(x, shape=first.shape, hint=layout), layout, _WHY) for x in operands]
        lines = _column_sort([transpose(x, axes=(axis, *others)) for x in spread], params)
        results = [transpose(x, axes=tuple(map((axis, *others).index, range(x.type.ndim)))) for x in lines]
    return [move(x, layout, _WHY) for x in results]


def _column_sort(lines: Sequence[Value], params: dict[str, Any]) -> list[Value]:
    """Leighton's sort along dim 0, of tensors with one layout: four local sorts, with a fixed exchange after each.

    A line is taken as `count` columns, one on a rank. The method needs a height of at least 2 (count - 1)^2.
    """
    (size, *rest), layout = lines[0].shape, lines[0].type.layout
    count = layout.grid.count(layout.dims[0])
    while count > 2 and 2 * count * (count - 1) ** 2 > size:
        count -= 1
    height = -(-size // (2 * count * count)) * 2 * count
    by_columns = make_layout(layout.grid, (layout.dims[0], (), *layout.dims[1:]))

    def each_sorted(values: Sequence[Value], columns: int = count) -> Sequence[Value]:
        shaped = [move(reshape(x, shape=(columns, height, *rest)), by_columns, _WHY) for x in values]
        return sort(*shaped, axis=1, **params)

    def dealt(x: Value, shape: tuple[int, int], axes: tuple[int, ...]) -> Value:
        """An all-to-all, between two ways of taking a column as a matrix."""
        turned = transpose(reshape(x, shape=(count, *shape, *rest)), axes=(*axes, *range(3, 3 + len(rest))))
        return move(turned, make_layout(layout.grid, (layout.dims[0], (), *by_columns.dims[1:])), _WHY)

    def rows(x: Value, start: int, stop: int) -> Value:
        return slice_(x, ranges=along(x.shape, 0, range(start, stop)))

    def flat(x: Value) -> Value:
        return reshape(x, shape=(x.shape[0] * height, *rest))

    total, half = count * height, height // 2
    last = [_last(x, is_lowest=params["descending"] and not at) for at, x in enumerate(lines)]
    columns = each_sorted([_padded(x, total, filler, layout) for x, filler in zip(lines, last)])
    columns = each_sorted([dealt(x, (height // count, count), (2, 0, 1)) for x in columns])
    columns = each_sorted([dealt(x, (count, height // count), (1, 2, 0)) for x in columns])
    nearly = [*map(flat, columns)]
    middles = map(flat, each_sorted([rows(x, half, total - half) for x in nearly], count - 1))
    joined = [concatenate(rows(x, 0, half), y, rows(x, total - half, total), axis=0) for x, y in zip(nearly, middles)]
    return [rows(x, 0, size) for x in joined]


def _last(x: Value, is_lowest: bool) -> Value:
    """A number that no element of `x` comes after."""
    if x.dtype in dtypes.INEXACT:
        return constant(-math.inf if is_lowest else math.nan, x.dtype)
    return constant(dtypes.extreme(x.dtype, highest=not is_lowest), x.dtype)


def _padded(x: Value, size: int, filler: Value, layout: Layout) -> Value:
    return concatenate(x, broadcast(filler, shape=(size - x.shape[0], *x.shape[1:]), hint=layout), axis=0)
