"""Copies the live part of a graph, merging equal calls, folding constants and dropping calls that do nothing."""

from collections.abc import Container, Sequence
from functools import partial
from typing import Any

import numpy as np

from mpipar._base.digest import array_digest
from mpipar._compiler.sums import DEEPEST_LINEAR_CHAIN, inherits_pending, settles_in_place, shared_sums
from mpipar._compiler.target import Target
from mpipar._ir.context import Origin
from mpipar._ir.graph import Graph, Node, Purpose, Role, Value, ancestry
from mpipar._ir.primitive import Kind, Op
from mpipar._ir.structural import reshard, store
from mpipar._partition.route import route
from mpipar._sharding.layout import Layout, TensorType


def simplify(graph: Graph, target: Target) -> Graph:
    """An equal graph whose outputs are distinct, and each computed into memory of its own."""
    builder = _Builder(target)
    simplified = _copied(graph, builder)
    if shared := shared_sums(simplified.nodes):
        return _copied(graph, _Builder(target, builder.originals(shared)))
    return simplified


def _copied(graph: Graph, builder: "_Builder") -> Graph:
    for x in graph.inputs:
        builder.note_copy(x, x)
    for node in graph.nodes:
        builder.add(node)
    outputs: dict[Value, None] = {}
    for output in graph.outputs:
        value = builder.copy_of(output)
        is_elsewhere = value.type.layout.grid is not output.type.layout.grid
        if value.node is None or value.op.is_view or value in outputs or is_elsewhere:
            like = output.node or Node(None, (), Origin(), output.serial)
            (value,) = builder.new_node(Op(store, (), (output.type,), output.type), (value,), like).results
        outputs[value] = None
    effects = [node.results[0] for node in builder.nodes if node.op.may_fail]
    live = set(ancestry([*outputs, *effects], lambda value: value.inputs))
    nodes = [node for node in builder.nodes if not live.isdisjoint(node.results)]
    for node in nodes:
        if node.op.primitive.prune is not None:
            node.op, kept = node.op.primitive.prune(node.op, {x.index for x in node.results if x in live})
            node.results = tuple(node.results[at] for at in kept)
            for index, result in enumerate(node.results):
                result.index = index
    return Graph(graph.inputs, nodes, list(outputs))


def base(value: Value) -> Value:
    """The value that owns the memory which `value` is a view of."""
    while value.node is not None and value.node.op.is_view:
        value = value.node.inputs[0]
    return value


class _Builder:
    """The new nodes, and the new value for each old one. The `shared` old ones are reduced once for all their users."""

    def __init__(self, target: Target, shared: Container[Value] = ()) -> None:
        self.nodes: list[Node] = []
        self._target = target
        self._copies: dict[Value, Value] = {}
        self._seen: dict[tuple[Any, ...], Sequence[Value]] = {}
        self._reduced: dict[Value, Value] = {}
        self._shared, self._shared_copies = shared, set[Value]()
        self._last_gather: tuple[Any, Sequence[Value]] = None, ()

    def add(self, node: Node) -> None:
        inputs = tuple([self.copy_of(x) for x in node.inputs])
        for old, new in zip(node.results, self._call(node, node.op, inputs)):
            self.note_copy(old, new)

    def note_copy(self, old: Value, new: Value) -> None:
        self._copies[old] = new
        if old in self._shared:
            self._shared_copies.add(new)

    def originals(self, copies: Container[Value]) -> set[Value]:
        return {old for old, new in self._copies.items() if new in copies}

    def copy_of(self, value: Value) -> Value:
        if value in self._copies:
            return self._copies[value]
        return value if value.data is None else self._known(value.type, value.data, value)

    def new_node(self, op: Op, inputs: tuple[Value, ...], like: Node) -> Node:
        node = Node(op, inputs, like.origin, like.serial)
        node.bucket, node.purpose = like.bucket, like.purpose
        for result in node.with_results(op.types):
            result.serial = like.serial
        self.nodes.append(node)
        return node

    def _known(self, type: TensorType, data: np.ndarray, like: Value) -> Value:
        """The one value for a constant, or for an array that was made while tracing."""
        key = (type.dtype, data.tobytes()) if like.is_constant else (type, id(data), like.digest)
        if key not in self._seen:
            value = Value(type, data)
            value.role, value.serial = Role.CONSTANT if like.is_constant else Role.DATA, -1
            value.digest = array_digest(data) if like.is_constant else like.digest
            self._seen[key] = (value,)
        return self._seen[key][0]

    def _call(self, like: Node, op: Op, inputs: Sequence[Value]) -> Sequence[Value]:
        if op.is_identity:
            return inputs[: len(op.types)]
        if op.primitive.simplify and (equal := op.primitive.simplify(op, *inputs)):
            return (equal,)
        if op.kind is Kind.ELEMENTWISE and inputs and not op.type.ndim and all(x.is_constant for x in inputs):
            block = op.block(op.grid.ranks[0])
            assert block is not None
            data = self._target.to_host(self._target.evaluate(block, [x.data for x in inputs])[0])
            return (self._known(op.type.laid_out(inputs[0].type.layout), data, inputs[0]),)
        if settles_in_place(op) and (settled := self._settled_for_free(like, inputs[0])):
            for leg in _reshards(settled.type, op.type.layout):
                (settled,) = self._call(like, leg, [settled])
            return (settled,)
        return self._target.rewrite(op, inputs, partial(self._call, like)) or self._once(like, op, inputs)

    def _once(self, like: Node, op: Op, inputs: Sequence[Value]) -> Sequence[Value]:
        """The results of an equal call, or else of a new node."""
        # A parameter that is gathered for use is gathered for each micro-batch, so that it need not be kept.
        result, (scope, salt) = like.results[0], (like.origin.scope, like.origin.salt)
        is_regathered = op.communicates and result.is_weight and (result.transient or bool(salt))
        call = op, tuple(inputs), scope[:2] if is_regathered and scope else None
        key = *call, salt
        if key not in self._seen and is_regathered and self._last_gather[0] == call:
            self._seen[key] = self._last_gather[1]  # a second copy would be fetched while the first is in use
        if key not in self._seen:
            node = self.new_node(op, tuple(inputs), like)
            self._seen[key] = node.results
            if is_regathered:
                node.purpose, self._last_gather = Purpose.PARAMETER, (call, node.results)
            if op.communicates and result.role is Role.PARAMETER:
                node.results[0].role = Role.PARAMETER
            if _is_all_reduce(op):
                self._reduced[inputs[0]] = node.results[0]
        return self._seen[key]

    def _settled_for_free(self, like: Node, value: Value) -> Value | None:
        """A pending sum that is linear in others which are reduced anyway, computed again from those."""

        def is_known(x: Value, depth: int) -> bool:
            if x in self._reduced or x in self._shared_copies or not x.type.layout.pending:
                return True
            return depth > 0 and inherits_pending(x) and all(is_known(y, depth - 1) for y in x.inputs)

        def settled(x: Value) -> Value:
            if x in self._reduced or not x.type.layout.pending:
                return self._reduced.get(x, x)
            if inherits_pending(x) and all(is_known(y, DEEPEST_LINEAR_CHAIN) for y in x.inputs):
                operands, result = ([t.laid_out(t.layout.settled) for t in ts] for ts in (x.op.operands, x.op.types))
                op = Op(x.op.primitive, tuple(x.op.params.items()), tuple(operands), *result)
                (total,) = self._call(like, op, [*map(settled, x.inputs)])
            else:
                total = x
                for op in _reshards(x.type, x.type.layout.settled):
                    (total,) = self._once(like, op, [total])
            self._reduced[x] = total
            return total

        is_new = value not in self._reduced or value in self._shared_copies
        return settled(value) if is_new and is_known(value, DEEPEST_LINEAR_CHAIN) else None


def _is_all_reduce(op: Op) -> bool:
    return op.communicates and op.type.layout is op.operands[0].layout.settled


def _reshards(source: TensorType, layout: Layout) -> list[Op]:
    return [Op(reshard, (("leg", leg),), (leg.source,), leg.target) for leg in route(source, layout)]
