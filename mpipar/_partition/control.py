"""Partitions control flow. Under a trace it becomes one node that holds graphs; eagerly it runs step by step."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from mpipar._ir.context import now, setting
from mpipar._ir.graph import Graph, Role, Value, constant, graph_of
from mpipar._ir.primitive import Op, Primitive
from mpipar._partition.calls import emit, move
from mpipar._partition.layouts import broadcast_as, gathered_along, settled
from mpipar._partition.recording import partitioned
from mpipar._partition.requests import macro, partition
from mpipar._partition.route import cost
from mpipar._partition.scan_sums import factors_of_sum, stacked_type, sum_after_loop
from mpipar._partition.tape import detached
from mpipar._primitives import control
from mpipar._primitives.elementwise import add
from mpipar._primitives.movement import along, concatenate, reshape, slice_
from mpipar._sharding.layout import TensorType, make_layout

_LAYOUT_ROUNDS = 3
"""How often a loop's carries may take the layouts that its body gives them, before they are resharded instead."""


@macro
def run_scan(
    bodies: tuple[Graph],
    carries: list[Value],
    sequences: list[Value],
    constants: list[Value],
    steps: range,
    sums: range = range(0),
) -> list[Value]:
    """The last carries and the stacked entries of a body, which is given the entries of `sequences` at `steps`.

    The body only adds to the carries at the positions `sums`, with `accumulate`, and any order of the terms will do.
    """
    (body,), count = bodies, len(carries)
    sequences = [gathered_along(settled(x, "a sequence of scan"), (0,)) for x in sequences]
    constants = _settled_operands(constants)
    if not now.engine.records and steps:
        entries: list[list[Value]] = []
        for step in steps:
            outputs = call_graph(body, [*carries, *(_entry(x, step) for x in sequences), *constants])
            carries = outputs[:count]
            entries.append([reshape(y, shape=(1, *y.shape)) for y in outputs[count:]])
        return [*carries, *(_stacked(column[:: steps.step]) for column in zip(*entries))]
    others = [*(entry_type(x.type) for x in sequences), *(x.type for x in constants)]
    graph, carries = _with_steady_carries(body, carries, others)
    if not steps:
        empty = [stacked_type(y.type, 0) for y in graph.outputs[count:]]
        return [*carries, *(broadcast_as(constant(0, t.dtype), t.shape, t.layout) for t in empty)]
    with setting(taping=False):
        return _scan_with_sums_outside(_without_identities(graph), carries, sequences, constants, steps, sums)


def _scan_with_sums_outside(
    body: Graph, carries: list[Value], sequences: list[Value], constants: list[Value], steps: range, sums: range
) -> list[Value]:
    """Emit a scan of a partitioned body, and after it the sums of products that it need not carry."""
    count, operands = len(carries), dict(zip(body.inputs, [*carries, *sequences, *constants]))
    entries, ys = body.inputs[count : count + len(sequences)], body.outputs[count:]
    outside = {at: factors for at in sums if (factors := factors_of_sum(body, at, entries + ys))}
    carried = [at for at in range(count) if at not in outside]
    stacked = list(dict.fromkeys([*ys, *(x for factors in outside.values() for x in factors if x not in entries)]))
    outputs = [*(body.outputs[at] for at in carried), *stacked]
    nodes = graph_of([], outputs, [node.results[0] for node in body.nodes if node.op.may_fail]).nodes
    used = {*outputs, *(x for node in nodes for x in node.inputs)}
    inputs = [*(body.inputs[at] for at in carried), *(x for x in body.inputs[count:] if x in used)]
    types = [*(carries[at].type for at in carried), *(stacked_type(y.type, len(steps)) for y in stacked)]
    walked = len(used.intersection(entries))
    params = {"carries": len(carried), "sequences": walked, "length": len(steps), "reverse": steps.step < 0}
    results = _emit(control.scan, [Graph(inputs, nodes, outputs)], [operands[x] for x in inputs], types, params)
    stacks = {x: operands[x] for x in entries} | dict(zip(stacked, results[len(carried) :]))
    last = dict(zip(carried, results)) | {at: sum_after_loop(body.outputs[at], carries[at], stacks) for at in outside}
    return [*(last[at] for at in range(count)), *(stacks[y] for y in ys)]


def _without_identities(body: Graph) -> Graph:
    """Rewire a new partitioned body past the nodes that are only there for gradients, so that true uses show."""

    def source(value: Value) -> Value:
        while value.op and value.op.is_identity:
            value = value.inputs[value.index]
        return value

    for node in body.nodes:
        node.inputs = tuple(map(source, node.inputs))
    return Graph(body.inputs, body.nodes, [*map(source, body.outputs)])


@macro
def run_while(bodies: tuple[Graph], carries: list[Value], constants: list[Value]) -> list[Value]:
    """The carries once the last of them, a bool that every rank holds, is false."""
    (body,), constants = bodies, _settled_operands(constants)
    if not now.engine.records:
        while now.engine.read_scalar(carries[-1]):
            carries = call_graph(body, [*carries, *constants])
        return carries
    graph, carries = _with_steady_carries(body, carries, _types(constants))
    return _emit(control.while_loop, [graph], [*carries, *constants], _types(carries), {"carries": len(carries)})


@macro
def run_cond(bodies: tuple[Graph, Graph], condition: Value, operands: list[Value]) -> list[Value]:
    """The outputs of the first body if `condition`, a bool that every rank holds, is true; else of the second."""
    operands = _settled_operands(operands)
    if not now.engine.records:
        return call_graph(bodies[not now.engine.read_scalar(condition)], operands)
    first, second = (partitioned(body, _types(operands)) for body in bodies)
    types = [*map(_meeting_type, _types(first.outputs), _types(second.outputs))]
    finish = partial(_moved_to, types, "the branches of cond agree on a layout")
    graphs = [
        graph if _types(graph.outputs) == types else partitioned(body, _types(operands), finish)
        for graph, body in zip((first, second), bodies)
    ]
    return _emit(control.cond, graphs, [condition, *operands], types, {})


@macro
def accumulate(total: Value, term: Value) -> Value:
    """`total + term` in the layout of `term`, so that a loop's running sum of pending sums stays pending."""
    return add(move(total, term.type.layout, "a running sum"), term)


def call_graph(graph: Graph, operands: Sequence[Value]) -> list[Value]:
    """The outputs of a one-process graph, off the tape."""
    leaves = [detached(x, traced.tracked, traced.role) for x, traced in zip(operands, graph.inputs)]
    return [detached(output, role=Role.DATA) for output in partition(graph, leaves)]


def _settled_operands(operands: Sequence[Value]) -> list[Value]:
    """A pending sum is reduced once outside, and not on every step."""
    return [settled(x, "an operand of control flow") for x in operands]


def _with_steady_carries(body: Graph, carries: list[Value], others: list[TensorType]) -> tuple[Graph, list[Value]]:
    """A partitioned body whose carries come out as they go in, and the first carries in those layouts."""
    types = _types(carries)
    for _ in range(_LAYOUT_ROUNDS):
        graph = partitioned(body, types + others)
        if (given := _types(graph.outputs[: len(types)])) == types:
            break
        types = given
    else:
        graph = partitioned(body, types + others, partial(_moved_to, types, "a carry keeps its layout"))
    return graph, _moved_to(types, "the first carry of a loop", carries)


def _meeting_type(a: TensorType, b: TensorType) -> TensorType:
    """Of two branches' types for one result, the one that the other reaches by moving fewer bytes."""
    return min((a, b), key=lambda type: cost(a, type.layout) + cost(b, type.layout) + type.block_bytes / 1e3)


def _moved_to(types: Sequence[TensorType], why: str, values: list[Value]) -> list[Value]:
    return [move(x, type.layout, why) for x, type in zip(values, types)] + values[len(types) :]


def _emit(
    primitive: Primitive, bodies: list[Graph], operands: list[Value], types: list[TensorType], params: dict[str, Any]
) -> list[Value]:
    if not types:
        return []
    params = {**params, "bodies": tuple(bodies), "grid": now.engine.grid}
    results = emit(Op(primitive, tuple(params.items()), tuple(_types(operands)), *types), tuple(operands))
    for result in results:
        result.role = Role.DATA
    return list(results)


def _types(values: Sequence[Value]) -> list[TensorType]:
    return [x.type for x in values]


def _entry(sequence: Value, step: int) -> Value:
    return reshape(slice_(sequence, ranges=along(sequence.shape, 0, range(step, step + 1))), shape=sequence.shape[1:])


def _stacked(entries: Sequence[Value]) -> Value:
    return concatenate(*entries, axis=0) if len(entries) > 1 else entries[0]


def entry_type(sequence: TensorType) -> TensorType:
    """The type in which a scan's body gets one entry of a sequence."""
    layout = sequence.layout
    return TensorType(sequence.shape[1:], sequence.dtype, make_layout(layout.grid, layout.dims[1:]))
