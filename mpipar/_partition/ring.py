"""Attention and its gradients under a `Spread`. Nothing here is taped."""

from collections.abc import Sequence
from typing import Any

from mpipar._base import dtypes
from mpipar._ir.graph import Value
from mpipar._ir.primitive import Op, Primitive
from mpipar._partition.calls import emit, move
from mpipar._partition.spread import Spread
from mpipar._primitives.attention import attend, attend_gradients
from mpipar._sharding.layout import TensorType, replicated


def spread_attend(spread: Spread, operands: Sequence[Value], **params: Any) -> list[Value]:
    """The result, cut like the queries, and then what `spread_gradients` needs."""
    q, k, v = map(spread.dealt, operands[:3])
    further = [spread.dealt_mask(operands[3], q.shape)] if params["masked"] else []
    further += [move(operands[-1], replicated(spread.grid, 0), "a random key")] if params["dropout"] else []
    types = [spread.type_of((*q.shape[:-1], width), dtypes.computing(q.dtype)) for width in (v.shape[-1], 2)]
    results = _call(attend, [q, k, v, *further], types, **params)
    return [spread.collected(results[0], operands[0].type.layout), q, k, v, *further, *results]


def spread_gradients(
    spread: Spread, operands: Sequence[Value], results: Sequence[Value], seed: Value, **params: Any
) -> list[Value]:
    """The cotangents of queries, keys and values, cut like those."""
    _, q, k, v, *rest = results
    types = [spread.type_of(x.shape, dtypes.computing(x.dtype)) for x in (q, k, v)]
    totals = _call(attend_gradients, [q, k, v, *rest, spread.dealt(seed)], types, **params)
    return [spread.collected(total, x.type.layout) for total, x in zip(totals, operands)]


def _call(primitive: Primitive, operands: list[Value], types: list[TensorType], **params: Any) -> tuple[Value, ...]:
    return emit(Op(primitive, tuple(params.items()), tuple(x.type for x in operands), *types), tuple(operands))
