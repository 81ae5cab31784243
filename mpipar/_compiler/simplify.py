"""Copies the live part of a graph, merging equal calls, folding constants and dropping calls that do nothing."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from mpipar._base.digest import array_digest
from mpipar._compiler.target import Target
from mpipar._ir.context import Origin
from mpipar._ir.graph import Graph, Node, Purpose, Role, Value, ancestry
from mpipar._ir.primitive import Kind, Op
from mpipar._ir.structural import store
from mpipar._sharding.layout import TensorType

_PLAIN_KINDS = Kind.ELEMENTWISE, Kind.REDUCTION, Kind.CONTRACTION, Kind.PERMUTATION, Kind.RESHAPE
_DEEPEST_LINEAR_CHAIN = 6


def simplify(graph: Graph, target: Target) -> Graph:
    """An equal graph whose outputs are distinct, and each computed into memory of its own."""
    builder = _Builder(target)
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
    """The new nodes, and the new value for each old one."""

    def __init__(self, target: Target) -> None:
        self.nodes: list[Node] = []
        self._target = target
        self._copies: dict[Value, Value] = {}
        self._seen: dict[tuple[Any, ...], Sequence[Value]] = {}
        self._reduced: dict[Value, Value] = {}

    def add(self, node: Node) -> None:
        inputs = tuple([self.copy_of(x) for x in node.inputs])
        self._copies.update(zip(node.results, self._call(node, node.op, inputs)))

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
        if _is_all_reduce(op) and (settled := self._settled_for_free(like, inputs[0])):
            return (settled,)
        if rewritten := self._target.rewrite(op, inputs, partial(self._call, like)):
            return rewritten
        # A parameter that is gathered for use is gathered for each micro-batch, so that it need not be kept.
        result, (scope, salt) = like.results[0], (like.origin.scope, like.origin.salt)
        is_regathered = op.communicates and result.is_weight and (result.transient or bool(salt))
        key = op, tuple(inputs), salt, scope[:2] if is_regathered and scope else None
        if key not in self._seen:
            node = self.new_node(op, tuple(inputs), like)
            node.purpose = Purpose.PARAMETER if is_regathered else node.purpose
            self._seen[key] = node.results
            if _is_all_reduce(op):
                self._reduced[inputs[0]] = node.results[0]
        return self._seen[key]

    def _settled_for_free(self, like: Node, value: Value) -> Value | None:
        """A pending sum that is linear in others which have been reduced already, computed again from those."""

        def is_known(x: Value, depth: int) -> bool:
            if x in self._reduced or not x.type.layout.pending:
                return True
            return depth > 0 and _inherits_pending(x) and all(is_known(y, depth - 1) for y in x.inputs)

        def settled(x: Value) -> Value:
            if x in self._reduced or not x.type.layout.pending:
                return self._reduced.get(x, x)
            operands, result = ([t.laid_out(t.layout.settled) for t in types] for types in (x.op.operands, x.op.types))
            op = Op(x.op.primitive, tuple(x.op.params.items()), tuple(operands), *result)
            self._reduced[x] = self._call(like, op, [*map(settled, x.inputs)])[0]
            return self._reduced[x]

        is_new = value.type.layout.pending and value not in self._reduced
        return settled(value) if is_new and is_known(value, _DEEPEST_LINEAR_CHAIN) else None


def _is_all_reduce(op: Op) -> bool:
    return op.communicates and op.type.layout is op.operands[0].layout.settled


def _inherits_pending(value: Value) -> bool:
    """Whether its call starts no sum, and is given its operands as they are."""
    op = value.op
    if op is None or op.kind not in _PLAIN_KINDS or len(op.types) > 1:
        return False
    if any(
        x.type is not type for x, type in zip(value.inputs, op.operands) if x.type.layout.pending or type.layout.pending
    ):
        return False
    return {axis for type in op.operands for axis in type.layout.pending} == set(op.type.layout.pending)
