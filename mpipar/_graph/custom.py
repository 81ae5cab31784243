"""Primitives that carry a gradient rule of their own, or stand for a call with several results."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mpipar._graph.context import now, setting
from mpipar._graph.primitive import Op, Primitive, emit, unpartitioned
from mpipar._graph.value import Value
from mpipar._sharding.layout import TensorType, replicated

OBJECT = np.dtype(object)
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


def _call(block: Any, *arrays: np.ndarray, function: Callable[..., Any], rule: GradientRule) -> np.ndarray:
    results = np.empty((), OBJECT)
    results[()] = list(function(*arrays))
    return results


# Python code on local blocks. Its value is the list of its results, and its cotangent a dict by their index.
call = Primitive("call", unpartitioned, _call, lambda g, out, *xs, function, rule: rule(g, *xs), joint=True)
pick = Primitive("pick", unpartitioned, lambda block, x, index: x[()][index], lambda _, g, out, x, index: {index: g})


def _alias_op(value: Value) -> Op:
    """Makes a new node with the same blocks."""
    return Op(alias, (), (value.type,), value.type)


def detached(value: Value) -> Value:
    """A new value with the same blocks, off the tape."""
    if now.engine.records:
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


def call_op(function: Callable[..., Any], rule: GradientRule, operands: Sequence[Value], first: TensorType) -> Op:
    """`function(*blocks)` on the ranks of its `first` result, with the gradient `rule(cotangents, *operands)`."""
    bundle = TensorType((), OBJECT, replicated(first.layout.grid, 0))
    return Op(call, (("function", function), ("rule", rule)), tuple(x.type for x in operands), bundle)


def pick_op(bundle: Value, index: int, type: TensorType) -> Op:
    """One result of a call."""
    return Op(pick, (("index", index),), (bundle.type,), type)
