"""Chooses, by the cuts of its operands, between the primitive of attention and its composition."""

from collections.abc import Callable

from mpipar._ir.graph import Value
from mpipar._partition.requests import macro
from mpipar._primitives.attention import groups_stay_together


@macro
def fused_unless_cut(
    operands: list[Value], fused: Callable[[list[Value], bool], Value], composed: Callable[[list[Value]], Value]
) -> Value:
    """Attention on queries, keys, values and further operands.

    `fused(operands, whole_keys)` needs the widths whole, and the sequence of keys too unless the queries cut theirs.
    `composed(operands)` keeps their cuts.
    """
    q, k, v = (x.type.layout for x in operands[:3])
    if q.dims[-1] or k.dims[-1] or v.dims[-1] or ((k.dims[-2] or v.dims[-2]) and not q.dims[-2]):
        return composed(operands)
    heads, key_heads = (x.shape[-3] for x in operands[:2])
    counts = tuple(q.grid.shape[axis] for axis in q.dims[-3])
    is_grouped = key_heads < heads
    return fused(operands, is_grouped and (key_heads == 1 or not groups_stay_together(heads, key_heads, counts)))
