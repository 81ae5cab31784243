"""Attention and its gradients under a `Spread`. Nothing here is taped.

Queries stay, and blocks of keys and values go around the ring: each turn is a reshard to the same layout on a rotated
grid. The next blocks travel while the present ones are used. Gradients of keys and values follow a turn behind.
"""

from collections.abc import Sequence
from typing import Any

from mpipar._base import dtypes
from mpipar._ir.context import setting
from mpipar._ir.graph import Value, next_serial
from mpipar._ir.primitive import Op, Primitive
from mpipar._partition.calls import emit, move
from mpipar._partition.spread import Spread
from mpipar._primitives.attention import attend, attend_gradients
from mpipar._primitives.elementwise import add
from mpipar._primitives.rows import copy_rows
from mpipar._sharding.layout import TensorType, replicated


def spread_attend(spread: Spread, operands: Sequence[Value], **params: Any) -> list[Value]:
    """The result, cut like the queries, and then what `spread_gradients` needs."""
    q, k, v = map(spread.dealt, operands[:3])
    further = [spread.dealt_mask(operands[3], q.shape)] if params["masked"] else []
    further += [move(operands[-1], replicated(spread.grid, 0), "a random key")] if params["dropout"] else []
    types = [spread.type_of((*q.shape[:-1], width), dtypes.computing(q.dtype)) for width in (v.shape[-1], 2)]
    coming, params["striped"] = [k, v], spread.is_striped
    results: list[Value] = []
    for turn in range(spread.turns):
        held, coming = _take_turn(spread, turn, coming, results[:1])
        ends = {"resumes": turn > 0, "suspends": turn < spread.turns - 1}
        results = _call(attend, [q, *held, *further, *results], types, **params, **ends)
    return [spread.collected(results[0], operands[0].type.layout), q, k, v, *further, *results]


def spread_gradients(
    spread: Spread, operands: Sequence[Value], results: Sequence[Value], seed: Value, **params: Any
) -> list[Value]:
    """The cotangents of queries, keys and values, cut like those."""
    (_, q, k, v, *rest), seed = results, spread.dealt(seed)
    coming, params["striped"] = [k, v], spread.is_striped
    totals: list[Value] = []
    for turn in range(spread.turns):
        held, coming = _take_turn(spread, turn, coming, totals[:1] or [seed])
        types = [TensorType(x.shape, dtypes.computing(x.dtype), x.type.layout) for x in (q, *held)]
        parts = _call(attend_gradients, [q, *held, *rest, seed], types, **params)
        totals = [_call(add, [a, b], [b.type])[0] for a, b in zip(totals, parts)] or parts
        if coming:
            totals[1:] = _passed_on(spread, turn, totals[1:])
    return [spread.collected(total, x.type.layout) for total, x in zip(totals, operands)]


def _take_turn(spread: Spread, turn: int, blocks: list[Value], after: list[Value]) -> tuple[list[Value], list[Value]]:
    """The blocks for this turn, and those for the next, if there is one, which set out once `after` exists.

    A plan starts each reshard as early as it can, so without that a rank would receive all blocks before it used any.
    """
    if turn == spread.turns - 1:
        return blocks, []
    if after:
        blocks = [_call(copy_rows, [x, *after], [x.type])[0] for x in blocks]
    return blocks, _passed_on(spread, turn, blocks)


def _passed_on(spread: Spread, turn: int, blocks: list[Value]) -> list[Value]:
    with setting(bucket=next_serial()):
        return [move(x, spread.type_of(x.shape, x.dtype, turn + 1).layout, "attention around a ring") for x in blocks]


def _call(primitive: Primitive, operands: list[Value], types: list[TensorType], **params: Any) -> list[Value]:
    return [*emit(Op(primitive, tuple(params.items()), tuple(x.type for x in operands), *types), tuple(operands))]
