"""Sums the gradient of a large table over ranks by exchanging the rows that were looked up, and not the table."""

from mpipar._ir.context import now, setting
from mpipar._ir.graph import Value
from mpipar._ir.structural import rename
from mpipar._partition.calls import move
from mpipar._partition.route import cost
from mpipar._primitives.indexing import scatter
from mpipar._primitives.movement import reshape
from mpipar._sharding.layout import Layout, Shape, make_layout

_LEAST_BYTES = 1 << 20
_LEAST_GAIN = 4
"""Every rank then goes over the updates of all, so the bytes must fall by this factor."""


def scattered_after_gathering(g: Value, layout: Layout) -> Value:
    """`g` without its pending sum, if it is a scatter that a plan does better to run on gathered updates."""
    table = g
    while table.op is not None and table.op.primitive in (reshape, rename):
        table = table.inputs[0]
    if now.taping or not now.engine.records or table.op is None or table.op.primitive is not scatter:
        return g
    grid, summed = table.type.layout.grid, set(table.type.layout.pending)
    is_plain = all(x.type.layout.grid is grid and not x.type.layout.pending for x in table.inputs)
    if not is_plain or layout.grid is not grid or _long(table.shape) != _long(g.shape):
        return g
    gathered = [
        make_layout(grid, tuple(tuple(a for a in axes if a not in summed) for axes in x.type.layout.dims))
        for x in table.inputs
    ]
    needed = sum(cost(x.type, whole) for x, whole in zip(table.inputs, gathered))
    if cost(g.type, layout) < max(_LEAST_BYTES, _LEAST_GAIN * needed):
        return g
    cuts = iter(axes for axes, size in zip(layout.dims, g.shape) if size != 1)
    hint = make_layout(grid, tuple(next(cuts) if size != 1 else () for size in table.shape))
    with setting(bucket=None):
        operands = [move(x, whole, "the rows of a table's gradient") for x, whole in zip(table.inputs, gathered)]
        return reshape(scatter(*operands, hint=hint, **table.op.params), shape=g.shape)


def _long(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]
