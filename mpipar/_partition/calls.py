"""The one path by which every primitive is called, eagerly and while tracing: partition, reshard, then emit."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from mpipar._base import dtypes
from mpipar._base.location import user_line
from mpipar._ir.context import Engine, Origin, now, setting
from mpipar._ir.graph import Node, Purpose, Role, Value, constant
from mpipar._ir.primitive import Op, Params, Primitive
from mpipar._ir.structural import expanded, rename, reshard
from mpipar._partition.halos import Expansion, expansion
from mpipar._partition.propagate import choose_layouts
from mpipar._partition.requests import macro
from mpipar._partition.route import route
from mpipar._partition.waste import warn_once, wasted_gather
from mpipar._primitives.elementwise import cast
from mpipar._sharding.grid import Grid, contains
from mpipar._sharding.layout import Layout, TensorType, replicated
from mpipar._sharding.rule import Rule

# Python 3.11 takes long to look an enum's member up, and these are needed for every call.
_CONSTANT, _PARAMETER, _DATA = Role.CONSTANT, Role.PARAMETER, Role.DATA


class Partitioning(Engine):
    """Base class of the engines, which differ only in what `run` does with a partitioned call."""

    def apply(self, primitive: Primitive, operands: Sequence[Any], params: Params, hint: Any) -> Any:
        """A number among the operands takes the dtype of the last Value."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        if len(values) < len(operands):
            values = [x if isinstance(x, Value) else constant(x, values[-1].dtype) for x in operands]
        return apply(primitive, values, params, hint)


class _Decision(NamedTuple):
    """What the partitioner makes of a call on operands of certain types."""

    op: Op
    reshards_operands: bool
    needs_float32: bool
    """A rank's part of a float16 sum can overflow where the whole does not."""
    needs_settling: bool
    """Only sums may stay pending; a maximum is combined at once."""
    expansion: Expansion
    """If it reads across a cut, the calls that take its place."""
    warning: str


def apply(primitive: Primitive, operands: Sequence[Value], params: Params = (), hint: Any = None) -> Any:
    """Partition one call, reshard the operands that need it, and run or record the call."""
    if now.transcript is not None:
        arguments = {"operands": list(operands), "params": params, "hint": hint}
        return now.transcript.record(partial(apply, primitive), primitive.name, arguments)
    if now.engine.ignores_layouts:
        results = emit(_whole_op(primitive, params, tuple(x.type for x in operands), now.engine.grid), tuple(operands))
        return results if primitive.has_several_results else results[0]
    known: tuple[tuple[TensorType, bool], ...] = ()
    for x in operands:
        if x.type.layout.pending and was_reduced(x):
            return apply(primitive, list(map(reduced_if_known, operands)), params, hint)
        known += ((x.type, x.role is _PARAMETER),)
    if hint is not None and isinstance(hint, Value):
        hint = hint.type.layout
    decision = _decide(primitive, params, known, hint, now.stage, now.defers)
    op, reshards, needs_float32, needs_settling, calls, warning = decision
    if warning:
        warn_once(warning)
    if reshards:
        operands = _resharded(operands, op)
        if any(x.type.layout.pending and was_reduced(x) for x in operands):  # as in x * x
            return apply(primitive, operands, params, hint)
    if needs_float32:
        return cast(apply(primitive, list(map(_without_float16, operands)), params, hint), dtype=dtypes.float16)
    results = _emit_expansion(op, operands, calls) if calls else emit(op, tuple(operands))
    if reshards and results[0].tracked and not now.engine.records:
        for x in operands:
            if x.transient:
                x.data = None  # only the tape holds it, and the backward pass gathers it again
    if needs_settling:
        return move(results[0], op.type.layout.settled, f"a {op.type.layout.reduction} along a cut dim")
    return results if primitive.has_several_results else results[0]


def _resharded(operands: Sequence[Value], op: Op) -> list[Value]:
    meets_data = any(x.role > _PARAMETER for x in operands)
    return [
        x if x.type is t else move(x, t.layout, f"operand {index} of {op.name}", meets_data and t.ndim > 1)
        for index, (x, t) in enumerate(zip(operands, op.operands))
    ]


def _emit_expansion(op: Op, operands: Sequence[Value], calls: Expansion) -> tuple[Value, ...]:
    """The tape gets only `op`, so that its gradient rule sees no halo."""
    values = list(operands)
    with setting(taping=False):
        for call, numbers in calls:
            why = f"{op.name} reads across a cut" if call.communicates else ""
            values += emit(call, tuple([values[number] for number in numbers]), why)
    if not (now.taping and op.differentiable and any(x.tracked for x in operands)):
        return (values[-1],)
    return emit(Op(expanded, (("call", op),), (op.type, *op.operands), op.type), (values[-1], *operands))


def _without_float16(value: Value) -> Value:
    return cast(value, dtype=dtypes.float32) if value.dtype == dtypes.float16 else value


@lru_cache(maxsize=8192)
def _decide(
    primitive: Primitive,
    params: Params,
    operands: tuple[tuple[TensorType, bool], ...],
    hint: Layout | None,
    stage: Grid | None,
    defers: bool,
) -> _Decision:
    types = tuple(t for t, _ in operands)
    rule = _rule_of(primitive, params, types)
    chosen = choose_layouts(rule, types, [is_parameter for _, is_parameter in operands], hint, stage, defers)
    wanted = tuple(t if _serves(t.layout, layout) else t.laid_out(layout) for t, layout in zip(types, chosen.operands))
    op = Op(primitive, params, wanted, *chosen.results)
    layout, inherited = op.type.layout, {axis for t in wanted for axis in t.layout.pending}
    starts_sum = layout.reduction == "sum" and not inherited.issuperset(layout.real_pending)
    needs_float32 = starts_sum and op.type.dtype == dtypes.float16
    calls = expansion(op, rule, chosen.misfits) if chosen.misfits else ()
    moved = [(old, new) for (old, is_parameter), new in zip(operands, wanted) if old is not new and not is_parameter]
    warning = max((wasted_gather(old, new, wanted + op.types, op.name) for old, new in moved), default="")
    return _Decision(op, wanted != types, needs_float32, layout.reduction != "sum", calls, warning)


@lru_cache(maxsize=4096)
def _whole_op(primitive: Primitive, params: Params, types: tuple[TensorType, ...], grid: Grid) -> Op:
    results = _rule_of(primitive, params, types).results
    return Op(
        primitive, params, types, *(TensorType(x.shape, x.dtype, replicated(grid, len(x.shape))) for x in results)
    )


def _rule_of(primitive: Primitive, params: Params, types: Sequence[TensorType]) -> Rule:
    assert primitive.rule is not None, "this primitive is emitted, not applied"
    if not primitive.takes_complex:
        for operand in types:
            dtypes.check_real(primitive.name, operand.dtype)
    return primitive.rule(*types, **dict(params))


def _serves(held: Layout, wanted: Layout) -> bool:
    return held.is_replicated and wanted.is_replicated and contains(held.grid, wanted.grid)


def emit(op: Op, operands: tuple[Value, ...], why: str = "") -> tuple[Value, ...]:
    """Run or record a call whose operands have the types that it needs."""
    engine, tracked, role = now.engine, False, _CONSTANT
    for x in operands:
        if x.tracked:
            tracked = True
        if x.role > role:
            role = x.role
    results = tuple(map(Value, op.types)) if op.primitive.has_several_results else (Value(op.type),)
    if role is not _DATA and role is not _CONSTANT:
        for result in results:
            result.role = role
    is_taped = tracked and op.differentiable and now.taping
    if is_taped or engine.records or now.recomputing is not None:
        node = new_node(op, operands, results, why)
        node.is_taped = is_taped
        for result in results if is_taped else ():
            result.tracked = result.type.dtype in dtypes.INEXACT
    engine.run(op, operands, results, why)
    return results


def new_node(op: Op, operands: tuple[Value, ...], results: tuple[Value, ...], why: str = "") -> Node:
    """Make `results` those of a node, which comes from the present line and settings."""
    node = Node(
        op, operands, Origin(now.where or user_line(), why, now.scope, now.salt, now.operator), results[0].serial
    )
    for index, result in enumerate(results):
        result.node, result.index = node, index
    if now.engine.records:
        node.results = results
    return node


@macro
def move(
    value: Value, layout: Layout, why: str, for_use: bool = False, remembers: bool = True, is_gradient: bool = False
) -> Value:
    """`value` under another layout.

    Args:
        value: Any value.
        layout: On any grid.
        why: The reason, for plans and logs.
        for_use: It is gathered for one call. A parameter is then not kept: the backward pass gathers it again.
        remembers: Later users of a pending sum get the result of this reduction.
        is_gradient: The scheduler bounds how many such bytes are in flight.
    """
    if now.engine.ignores_layouts:
        return value
    source = value.type.layout
    for position, op in enumerate(_reshards(value.type, layout)):
        (moved,) = emit(op, (value,), why)
        if remembers and op.type.layout is value.type.layout.settled and not was_reduced(value):
            _first_name(value).settled = True if moved.data is None else moved.data
        is_gathered_for_use = for_use and op.communicates and not source.pending and op.type.layout.grid is source.grid
        if is_gathered_for_use and moved.role is _PARAMETER:
            moved.transient = True
            if moved.node is None:
                new_node(op, (value,), (moved,), why)
        if moved.node is not None:
            moved.node.bucket = None if now.bucket is None else (now.bucket, position)
            moved.node.purpose = Purpose.GRADIENT if is_gradient else None
        value = moved
    return value


@lru_cache(maxsize=4096)
def _reshards(source: TensorType, layout: Layout) -> tuple[Op, ...]:
    return tuple(Op(reshard, (("leg", leg),), (leg.source,), leg.target) for leg in route(source, layout))


def was_reduced(value: Value) -> bool:
    """Whether a pending sum has been reduced for some user already."""
    return _first_name(value).settled is not None


@macro
def reduced_if_known(value: Value) -> Value:
    """`value`, settled if that has been paid for already."""
    return move(value, value.type.layout.settled, "") if was_reduced(value) else value


def _first_name(value: Value) -> Value:
    while value.node is not None and value.node.op.primitive is rename:
        value = value.node.inputs[0]
    return value
