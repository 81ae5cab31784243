"""Copies the live part of a trace, merging equal calls, folding constants and dropping calls that do nothing."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from mpipar._base import dtypes
from mpipar._base.digest import array_digest
from mpipar._graph.contraction import dot
from mpipar._graph.custom import alias, ruled
from mpipar._graph.elementwise import add, cast, multiply
from mpipar._graph.movement import broadcast, reshape, slice_, transpose
from mpipar._graph.primitive import Op, Primitive
from mpipar._graph.value import Value, ancestry
from mpipar._sharding.layout import TensorType


def simplify(outputs: Sequence[Value], fallible: Sequence[Value]) -> tuple[list[Value], list[Value]]:
    """The nodes in program order, and the one for each output: distinct, and each computed into memory of its own."""
    builder = _Builder()
    for value in ancestry([*outputs, *fallible], _needs):
        builder.copy(value)
    results: dict[Value, None] = {}
    for output in outputs:
        node = builder.copies[output]
        if node.op is None or is_view(node) or node in results or node.type.layout.grid is not output.type.layout.grid:
            node = builder.node(_op(broadcast, [output.type], output.type, shape=output.shape), (node,), output)
        results[node] = None
    _fold_addends(builder.nodes, results)
    live = set(ancestry([*results, *(builder.copies[x] for x in fallible)], lambda node: node.inputs))
    return [node for node in builder.nodes if node in live], list(results)


def is_view(node: Value) -> bool:
    """Whether a node only looks at its operand's memory in another way."""
    return node.op is not None and node.op.primitive.view is not None and not node.op.communicates


def base(node: Value) -> Value:
    """The node that owns the memory."""
    while is_view(node):
        node = node.inputs[0]
    return node


def _needs(value: Value) -> tuple[Value, ...]:
    if value.data is not None:
        return ()
    return value.inputs[:1] if value.op and value.op.primitive is ruled else value.inputs


def _op(primitive: Primitive, operands: Sequence[TensorType], type: TensorType, **params: Any) -> Op:
    return Op(primitive, tuple(params.items()), tuple(operands), type)


class _Builder:
    def __init__(self) -> None:
        self.nodes: list[Value] = []
        self.copies: dict[Value, Value] = {}
        self._seen: dict[tuple[Any, ...], Value] = {}

    def copy(self, value: Value) -> None:
        if value.op is None or value.data is not None:
            self.copies[value] = value if value.data is None else self._known(value.type, value.data, value)
        else:
            self.copies[value] = self._call(value.op, tuple([self.copies[x] for x in _needs(value)]), value)

    def node(self, op: Op, inputs: tuple[Value, ...], like: Value) -> Value:
        node = Value(op.type)
        node.op, node.inputs, node.serial, node.scope = op, inputs, like.serial, like.scope
        node.where, node.why, node.bucket = like.where, like.why, like.bucket
        self.nodes.append(node)
        return node

    def _known(self, type: TensorType, data: np.ndarray, like: Value) -> Value:
        is_literal = not type.ndim and like.is_constant
        key = (type.dtype, data.tobytes()) if is_literal else (type, id(data), like.digest)
        if key not in self._seen:
            node = self._seen[key] = Value(type, data)
            node.is_constant, node.serial = is_literal, -1
            node.digest = array_digest(data) if is_literal else like.digest
        return self._seen[key]

    def _call(self, op: Op, inputs: tuple[Value, ...], like: Value) -> Value:
        primitive = op.primitive
        if primitive is reshape and inputs[0].op and inputs[0].op.primitive is reshape:
            earlier = inputs[0].op.operands[0]
            if earlier is op.type:
                return inputs[0].inputs[0]
        if _does_nothing(op):
            return inputs[0]
        if primitive.c and inputs and not op.type.ndim and all(x.is_constant for x in inputs):
            with np.errstate(all="ignore"):
                data = primitive.evaluate(
                    op.block(op.type.layout.grid.ranks[0]), *(x.data for x in inputs), **op.params
                )
            return self._known(op.type.laid_out(inputs[0].type.layout), np.asarray(data), inputs[0])
        if primitive is multiply:
            for one, other in (0, 1), (1, 0):
                if inputs[one].is_constant and inputs[one].data == 1 and op.operands[other] is op.type:
                    return inputs[other]
        if primitive is dot and op.type.dtype in dtypes.HALVES:
            return self._half_dot(op, inputs, like)
        # A parameter that is gathered for use is gathered for each micro-batch, so that it need not be kept.
        regathered = op.communicates and like.is_weight and (like.transient or bool(like.salt))
        key = op, inputs, like.salt, like.scope[:2] if regathered and like.scope else None
        if key not in self._seen:
            self._seen[key] = self.node(op, inputs, like)
            self._seen[key].transient = regathered
        return self._seen[key]

    def _half_dot(self, op: Op, inputs: tuple[Value, ...], like: Value) -> Value:
        """Half precision is multiplied in float32. The casts fuse with their neighbours."""

        def wide(type: TensorType) -> TensorType:
            return TensorType(type.shape, dtypes.float32, type.layout)

        def convert(node: Value, old: TensorType, new: TensorType) -> Value:
            return self._call(_op(cast, [old], new, dtype=new.dtype), (node,), like)

        operands = tuple(convert(x, t, wide(t)) for x, t in zip(inputs, op.operands))
        product = self._call(_op(dot, list(map(wide, op.operands)), wide(op.type), **op.params), operands, like)
        return convert(product, wide(op.type), op.type)


def _does_nothing(op: Op) -> bool:
    if op.leg is not None:
        return op.leg.keeps_blocks
    if op.primitive is transpose:
        return op.params["axes"] == tuple(range(op.type.ndim))
    if op.primitive is slice_:
        return op.params["ranges"] == tuple(map(range, op.operands[0].shape)) and op.operands[0] is op.type
    return op.primitive in (alias, ruled) or (op.primitive in (reshape, broadcast, cast) and op.operands[0] is op.type)


def _fold_addends(nodes: Sequence[Value], results: dict[Value, None]) -> None:
    """Turn `earlier + dot(x, y)` into a dot with a third input, which the product is added to as it is written."""
    uses = Counter(x for node in nodes for x in node.inputs)
    uses.update(results.keys())
    for node in nodes:
        if node.op is None or node.op.primitive is not add:
            continue
        for product, addend in node.inputs, node.inputs[::-1]:
            is_plain_dot = product.op is not None and product.op.primitive is dot and len(product.inputs) == 2
            fits = is_plain_dot and uses[product] == 1 and product.type is node.type and not addend.is_constant
            if fits and product.scope == node.scope and _is_ready(addend, product):
                node.op, node.inputs, node.where = product.op, (*product.inputs, addend), product.where
                break


def _is_ready(addend: Value, product: Value) -> bool:
    """Whether the product need not wait for the addend, which would undo an overlap with communication."""
    source = base(addend)
    return source.op is None or (source.serial < product.serial and not source.op.communicates)
