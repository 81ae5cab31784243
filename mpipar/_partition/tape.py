"""Puts values on the tape, takes them off it, and gives them gradient rules of their own."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from mpipar._base import dtypes
from mpipar._base.errors import GradientError
from mpipar._ir.context import now, setting
from mpipar._ir.graph import Role, Value, ancestry, constant
from mpipar._ir.primitive import Op
from mpipar._ir.structural import alias, custom_gradient
from mpipar._partition.calls import emit, new_node
from mpipar._partition.requests import macro

GradientRule = Callable[[dict[int, Value], Sequence[Value], Sequence[Value]], Sequence[Value | None]]
"""`(cotangents by index, results, operands)`: the cotangent of each operand."""


def tape(outputs: Iterable[Value], stop: Collection[Value] = ()) -> list[Value]:
    """The tracked values that lead to `outputs`, oldest first, looking no further than `stop`."""
    tracked = [value for value in outputs if value.tracked]
    return ancestry(tracked, lambda v: () if v.is_leaf or v in stop else [x for x in v.inputs if x.tracked])


@macro
def detached(value: Value, tracked: bool = False, role: Role | None = None) -> Value:
    """A new leaf with the same blocks, and by default the same role. If it is `tracked`, it can have a gradient."""
    if now.engine.records or (now.recomputing is not None and not tracked):
        with setting(taping=False):
            (leaf,) = emit(_alias_op(value), (value,))
    else:
        leaf = Value(value.type, value.data)
        leaf.digest = value.digest
    leaf.tracked, leaf.role = tracked, (value.role if role is None else role) or Role.DATA
    return leaf


@macro
def variable(value: Value, role: Role | None = None) -> Value:
    """A tracked value with the same blocks, to take a gradient for. It passes that on if `value` is tracked."""
    op = _alias_op(value)
    (result,) = emit(op, (value,))
    (result.node or new_node(op, (value,), (result,))).is_taped = result.tracked = True
    result.role = role or trained_role(value)
    return result


def trained_role(value: Value) -> Role:
    """The role of `value` once gradients are taken for it. That changes no layout in the forward pass."""
    return Role.PARAMETER if value.role is Role.PARAMETER else Role.VARIABLE


@macro
def with_gradient(results: list[Value], operands: list[Value], rule: GradientRule) -> tuple[Value, ...]:
    """`results`, which were computed off the tape, with `rule` for the cotangents of `operands`."""
    inputs = (*results, *operands)
    params = ("rule", rule), ("count", len(results))
    op = Op(custom_gradient, params, tuple(x.type for x in inputs), *(x.type for x in results))
    return emit(op, inputs)


def _alias_op(value: Value) -> Op:
    return Op(alias, (), (value.type,), value.type)


def guarded(results: list[Value], operands: list[Value], message: str) -> list[Value]:
    """`results`, with their own gradients. A gradient that would have to reach `operands` from them raises."""

    def refuse(*_: Any) -> list[Value | None]:
        raise GradientError(message)

    def passing(seeds: dict[int, Value], *_: Any) -> list[Value | None]:
        return [*map(seeds.get, range(count)), constant(0, dtypes.float32)]

    count, (guard,) = len(results), with_gradient([constant(0, dtypes.float32)], operands, refuse)
    return list(with_gradient([detached(x) for x in results], [*results, guard], passing))
