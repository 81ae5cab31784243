"""Primitives that carry a gradient rule of their own, or stand for a call with several results."""

from collections.abc import Callable, Sequence

import numpy as np

from mpipar._base.location import user_line
from mpipar._graph.context import now, setting
from mpipar._graph.primitive import Op, Primitive, emit, unpartitioned
from mpipar._graph.value import Value, next_serial
from mpipar._sharding.layout import TensorType, replicated

GradientRule = Callable[..., Sequence[Value | None]]

alias = Primitive("alias", unpartitioned, lambda block, x: x, lambda index, g, out, x: g)

# Its first operand, whose gradient is that which `rule(g, out, *others)` gives for the other operands.
ruled = Primitive(
    "ruled",
    unpartitioned,
    lambda block, result, *operands, rule: result,
    lambda g, out, result, *operands, rule: [None, *rule(g, out, *operands)],
    joint=True,
)


# A call that has already run, and one of its results. They exist only on the tape, so nothing evaluates them.
# The call's cotangent is a dict of its results' cotangents by their index.
call = Primitive("call", unpartitioned, unpartitioned, lambda g, out, *xs, rule: rule(g, *xs), joint=True)
pick = Primitive("pick", unpartitioned, unpartitioned, lambda _, g, out, x, index: {index: g})


def _alias_op(value: Value) -> Op:
    """Makes a new node with the same blocks."""
    return Op(alias, (), (value.type,), value.type)


def detached(value: Value) -> Value:
    """A new value with the same blocks, off the tape."""
    if now.engine.records or now.recomputing:
        with setting(taping=False):
            return emit(_alias_op(value), (value,))
    copy = Value(value.type, value.data)
    copy.digest, copy.is_weight = value.digest, value.is_weight
    return copy


def variable(value: Value) -> Value:
    """A tracked value with the same blocks, to take a gradient for. It passes that on if `value` is tracked."""
    op = _alias_op(value)
    result = emit(op, (value,))
    result.op, result.inputs, result.tracked, result.is_weight = op, (value,), True, True
    return result


def with_gradient(result: Value, operands: Sequence[Value], rule: GradientRule) -> Value:
    """`result`, computed off the tape from `operands`, with `rule(g, result, *operands)` as their cotangents."""
    inputs = (result, *operands)
    return emit(Op(ruled, (("rule", rule),), tuple(x.type for x in inputs), result.type), inputs)


def put_on_tape(results: dict[int, Value], operands: Sequence[Value], rule: GradientRule) -> None:
    """Make `results`, by index, those of one call on `operands`, with the gradient `rule(cotangents, *operands)`."""
    bundle = Value(TensorType((), np.dtype(object), replicated(now.engine.grid, 0)))
    bundle.op = Op(call, (("rule", rule),), tuple(x.type for x in operands), bundle.type)
    bundle.inputs, bundle.tracked, bundle.where = tuple(operands), True, user_line()
    for index, value in results.items():
        value.op = Op(pick, (("index", index),), (bundle.type,), value.type)
        value.inputs, value.tracked, value.where, value.serial = (bundle,), True, bundle.where, next_serial()
