"""The primitives that the partitioner and the compiler put into graphs themselves. They do no arithmetic."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mpipar._base.errors import GradientError
from mpipar._ir.graph import Value
from mpipar._ir.primitive import ZEROS, Block, Kind, Op, Primitive
from mpipar._sharding.layout import Shape
from mpipar._sharding.leg import Leg, added_pending


def unchanged(index: int, g: Value, result: Value, *operands: Value, **params: Any) -> Value:
    """The gradient rule of a primitive whose cotangent passes as it is, with its layout and its pending sums."""
    return g


def if_same_type(op: Op, x: Value) -> Value | None:
    """The `simplify` of a primitive that does nothing when its result has its operand's type."""
    return x if op.operands[0] is op.type else None


def _itself(block: Block, x: np.ndarray) -> np.ndarray:
    return x


# A value with the same blocks, which can have its own role and place on the tape.
alias = Primitive("alias", None, _itself, unchanged, Kind.IDENTITY)

# A second name for the same value, where a call of the one-process graph needed no work under the present layouts.
rename = Primitive("rename", None, _itself, unchanged, Kind.IDENTITY)

# The same blocks in memory of their own.
store = Primitive("store", None, _itself, unchanged, Kind.ELEMENTWISE, expression=lambda op: "{0}")


def _custom_gradient(
    cotangents: dict[int, Value], results: dict[int, Value], operands: Sequence[Value], rule: Any, count: int
) -> list[Value | None]:
    given = [results.get(index, operands[index]) for index in range(count)]
    return [*[None] * count, *rule(cotangents, given, operands[count:])]


# Its first `count` operands, whose gradients for the others are `rule(cotangents, results, others)`.
custom_gradient = Primitive(
    "custom_gradient",
    None,
    lambda block, *arrays, rule, count: arrays[:count],
    _custom_gradient,
    Kind.IDENTITY,
    has_several_results=True,
)


def _refuse_gradient(*_: Any, **__: Any) -> Any:
    raise GradientError("inside vmap, the pullback of a vjp from outside has no gradient; call vjp inside too")


# Stands for the backward pass of a tape from outside, in the example that `vmap` traces. It never runs.
tape_walk = Primitive("tape_walk", None, None, _refuse_gradient, has_several_results=True)


def _gradient_of_call(index: int, g: Value, result: Value, _: Value, *operands: Value, call: Op) -> Value | None:
    assert call.primitive.gradient is not None
    return call.primitive.gradient(index - 1, g, result, *operands, **call.params) if index else None


# Its first operand, which other calls have computed off the tape, with the gradient of `call` on the other operands.
expanded = Primitive("expanded", None, lambda block, x, *operands, call: x, _gradient_of_call, Kind.IDENTITY)


def _local_part(block: Block, array: np.ndarray, leg: Leg) -> np.ndarray:
    if leg.keeps_blocks:
        return array
    if 0 in block.shape or _is_zero_addend(block, leg):
        return np.zeros(block.shape, array.dtype)
    offsets = [new - old for new, old in zip(block.start, block.operand_starts[0])]
    return array[tuple(slice(offset, offset + size) for offset, size in zip(offsets, block.shape))].copy()


def _local_view(block: Block, shape: Shape, strides: Shape, leg: Leg) -> tuple[int, Shape]:
    if _is_zero_addend(block, leg):
        return ZEROS
    return sum((new - old) * step for new, old, step in zip(block.start, block.operand_starts[0], strides)), strides


def _is_zero_addend(block: Block, leg: Leg) -> bool:
    """When a value becomes a pending sum, the first rank along the axis keeps it and the others get zeros."""
    coordinate = leg.target.layout.grid.coordinate(block.rank) or ()
    return any(coordinate[axis] for axis in added_pending(leg.source.layout, leg.target.layout))


# `evaluate` and `view` serve the legs that are local; the runtime hands the others to the transport.
reshard = Primitive(
    "reshard",
    None,
    _local_part,
    unchanged,
    view=_local_view,
    simplify=lambda op, x: x if op.params["leg"].keeps_blocks else None,
)
