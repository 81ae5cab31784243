"""Drops values from the tape, and computes them again when the backward pass needs them."""

import copy
from collections.abc import Sequence

from mpipar._ir.context import now, setting
from mpipar._ir.graph import Node, Value, ancestry, next_serial
from mpipar._partition.calls import emit
from mpipar._partition.requests import macro


@macro
def forget(results: list[Value]) -> list[Value]:
    """Stand-ins for `results` whose tape keeps no value that was made since `recompute` was entered."""
    since, kept = now.recomputing, set(results)
    values: dict[Value, Value] = {}
    nodes: dict[Node, Node] = {}

    def is_inside(value: Value) -> bool:
        return since is not None and value.serial > since and value.node is not None and not value.owner

    def stand_in(value: Value, node: Node) -> Value:
        twin = values[value] = copy.copy(value)
        twin.node = node
        if value not in kept:
            twin.transient, twin.data, twin.settled, twin.storage = True, None, None, None
        return twin

    for value in ancestry(results, lambda value: value.inputs if is_inside(value) else ()):
        if value.node is not None and is_inside(value) and value not in values:
            if value.node not in nodes:
                node = nodes[value.node] = copy.copy(value.node)
                node.inputs = tuple([values.get(x, x) for x in node.inputs])
                node.results = tuple([stand_in(x, node) for x in node.results])
            if value not in values:
                stand_in(value, nodes[value.node])
    return [values.get(value, value) for value in results]


def rerouted(values: Sequence[Value], replacements: dict[Value, Value]) -> list[Value]:
    """`values`, computed again from equal `replacements` for some of their ancestors, which then get the gradient."""
    new, recall, oldest = dict(replacements), Recall(), min(x.serial for x in replacements)
    for value in ancestry(values, lambda v: () if v.is_leaf or v.serial <= oldest else v.inputs):
        if value not in new and not value.is_leaf and not new.keys().isdisjoint(value.inputs):
            new[value] = emit(value.op, tuple(new.get(x) or recall(x) for x in value.inputs))[value.index]
    return [new.get(value, value) for value in values]


class Recall:
    """Gives the backward pass the values that it needs, computing the transient ones again."""

    def __init__(self) -> None:
        self._again: dict[Node | None, tuple[Value, ...]] = {}
        self._salt = next_serial()

    def __call__(self, value: Value) -> Value:
        """`value`, or a new computation of it."""
        if not value.transient:
            return value
        if value.node not in self._again:
            lost = ancestry([value], lambda v: [x for x in v.inputs if x.transient and x.node not in self._again])
            for node in dict.fromkeys(x.node for x in lost if x.node):
                where, why = node.origin.where or now.where, node.origin.why
                with setting(salt=self._salt, where=where):
                    operands = tuple([self._again[x.node][x.index] if x.transient else x for x in node.inputs])
                    self._again[node] = emit(node.op, operands, why and f"{why}, again for the backward pass")
        return self._again[value.node][value.index]

    def release(self, node: Node) -> None:
        """The backward pass is past `node`."""
        self._again.pop(node, None)
