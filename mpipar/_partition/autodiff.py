"""Reverse-mode differentiation. It is one request of the one-process graph, which the partitioner expands.

Gradient rules are written for one process, and no collective has a backward of its own. What depends on layouts is only
where cotangents are added up and reduced, and that is decided here.
"""

import heapq
from collections import Counter
from collections.abc import Sequence
from functools import reduce

import numpy as np

from mpipar._base import dtypes
from mpipar._ir.context import now, setting
from mpipar._ir.graph import Node, Role, Value, next_serial
from mpipar._ir.structural import unchanged
from mpipar._partition.calls import emit, move
from mpipar._partition.recompute import Recall
from mpipar._partition.requests import macro
from mpipar._partition.sparse import scattered_after_gathering
from mpipar._partition.tape import tape
from mpipar._partition.zero import split_over
from mpipar._primitives.contraction import sum_to
from mpipar._primitives.elementwise import add, cast
from mpipar._sharding.layout import Layout

Cotangent = dict[Layout, Value]
"""Contributions to one value's cotangent, summed by layout, so that each pending sum is reduced only once.

For a weight in half precision, or a value that micro-batches share, they are float32, so that nothing is rounded before
the sum over uses, micro-batches and ranks is whole.
"""

UNREDUCED = "<unreduced>"
"""In place of a mesh axis: the gradient stays pending and in float32, since more will be added to it."""


@macro
def cotangents(
    outputs: list[Value], seeds: list[Value], wanted: list[Value], split_axes: Sequence[str | None] = ()
) -> list[Value | None]:
    """Propagate `seeds`, the cotangents of `outputs`, back to the `wanted` values. Those that they miss get None.

    Each cotangent is fully reduced, and has the cuts of its value. If its entry in `split_axes` names a mesh axis, it
    is also cut over that.
    """
    found = _BackwardPass(outputs, set(wanted)).run(seeds)
    axes = dict(zip(wanted, split_axes))
    reached = [x for x in wanted if x in found]
    parts = {x: [*found[x].values()] for x in reached if axes.get(x) == UNREDUCED}
    with setting(bucket=next_serial(), stage=None):  # every reshard first, so that none depends on another
        for x in reached:
            if x not in parts:
                layout = split_over(x.type, axes.get(x))
                ready = [scattered_after_gathering(g, layout) for g in found[x].values()]
                parts[x] = [move(g, layout, "gradient", is_gradient=True) for g in ready]
    with setting(stage=None):
        totals = {x: reduce(_add, parts[x]) for x in reached}
        totals = {x: _widened(g) if axes.get(x) == UNREDUCED else _converted(g, x.dtype) for x, g in totals.items()}
    return [totals.get(x) for x in wanted]


class _BackwardPass:
    """Visits each node between the outputs and the wanted values once, after all its users."""

    def __init__(self, outputs: Sequence[Value], wanted: set[Value]) -> None:
        self._outputs, self._wanted, self._needed = outputs, wanted, set(wanted)
        self._results: dict[Node, dict[int, Value]] = {}
        self._users: Counter[Node | None] = Counter()
        self._found: dict[Value, Cotangent] = {}
        self._recall = Recall()
        for value in tape(outputs, wanted):
            if value.node is None or value.is_leaf or value in wanted:
                continue
            if value.node not in self._results and not self._needed.isdisjoint(value.inputs):
                self._results[value.node] = {}
                self._users.update(self._producers(value.node))
            if value.node in self._results:
                self._results[value.node][value.index] = value
                self._needed.add(value)

    def run(self, seeds: Sequence[Value]) -> dict[Value, Cotangent]:
        for output, seed in zip(self._outputs, seeds):
            if output in self._needed:
                self._accumulate(output, seed)
        ready = [_priority(node) for node in self._results if not self._users[node]]
        heapq.heapify(ready)
        with setting(stage=None, scope=now.scope, where=None, defers=False, forward=None, autocast=None):
            outer = now.scope
            while ready:
                node = heapq.heappop(ready)[-1]
                now.where, now.scope, now.forward = node.origin.where, outer or node.origin.scope, node
                self._step(node)
                self._recall.release(node)
                for producer in self._producers(node):
                    self._users[producer] -= 1
                    if not self._users[producer]:
                        heapq.heappush(ready, _priority(producer))
        return self._found

    def _producers(self, node: Node) -> list[Node]:
        return [x.node for x in node.inputs if x.node and x in self._needed and x not in self._wanted]

    def _step(self, node: Node) -> None:
        """Hand the cotangents of a node's results on to its inputs."""
        results = {index: x for index, x in self._results[node].items() if x in self._found}
        if not results:
            return
        first, gradient, params = next(iter(results.values())), node.op.primitive.gradient, node.op.params
        now.defers = first.is_weight
        _enter_phase(first)
        if gradient is unchanged:
            self._pass_through(node, first)
            return
        settled = {index: _settle(x, self._found.pop(x)) for index, x in results.items()}
        results = {index: self._recall(x) for index, x in self._results[node].items()}
        inputs = [self._recall(x) for x in node.inputs]
        if now.taping and node.op.is_identity and len(results) < len(node.op.types):
            # The tape keeps only the results that were used, but a higher derivative flows through the others too.
            results = dict(enumerate(emit(node.op, tuple(inputs)))) | results
        if node.op.primitive.has_several_results:
            rounded = {index: _converted(g, results[index].dtype) for index, g in settled.items()}
            parts = gradient(rounded, results, inputs, **params)
        for index, x in enumerate(node.inputs):
            if x not in self._needed:
                continue
            _enter_phase(x)
            if node.op.primitive.has_several_results:
                part = parts[index]
            elif x.is_weight:
                part = gradient(index, *map(_widened, (settled[0], results[0], *inputs)), **params)
            else:
                part = gradient(index, _converted(settled[0], first.dtype), results[0], *inputs, **params)
            if part is not None:
                self._accumulate(x, sum_to(_as_addend(part, x, node), x.shape))

    def _pass_through(self, node: Node, result: Value) -> None:
        """The gradient of a gathered parameter is as large as all of it, so it is scattered at once."""
        (x,) = node.inputs
        was_gathered = result.transient and result.is_weight and node.op.communicates
        for part in self._found.pop(result).values():
            part = _as_addend(part, x, node)
            self._accumulate(
                x, move(part, x.type.layout.settled, "gradient", is_gradient=True) if was_gathered else part
            )

    def _accumulate(self, value: Value, g: Value) -> None:
        parts, layout = self._found.setdefault(value, {}), g.type.layout
        parts[layout] = _add(parts[layout], g) if layout in parts else g


def _priority(node: Node) -> tuple[int, int, int, int, Node]:
    """Latest first, but micro-batches in their own order, which is the one in which their gradients can be added."""
    call, piece = node.origin.scope[:2] if node.origin.scope else (node.serial, 0)
    return -call, piece, -node.serial, next_serial(), node


def _enter_phase(value: Value) -> None:
    now.scope = now.scope and now.scope._replace(phase="weights" if value.is_weight else "backward")


def _as_addend(part: Value, x: Value, user: Node) -> Value:
    """A contribution to the cotangent of `x`, in the dtype in which those are added up."""
    is_shared_by_micro_batches = user.origin.scope is not None and (x.node is None or x.node.origin.scope is None)
    return _widened(part) if x.is_weight or is_shared_by_micro_batches else part


def _converted(value: Value, dtype: np.dtype) -> Value:
    return value if value.dtype == dtype else cast(value, dtype=dtype)


def _widened(value: Value) -> Value:
    return _converted(value, dtypes.computing(value.dtype))


def _add(a: Value, b: Value) -> Value:
    return add(a, b) if a.dtype == b.dtype else add(_widened(a), _widened(b))


def _settle(value: Value, parts: Cotangent) -> Value:
    """The sum of the parts, in the layout of `value`. For a weight, sums that can stay pending do."""
    layout = value.type.layout.settled
    if value.is_weight and len(parts) == 1:
        (g,) = parts.values()
        held = g.type.layout
        if layout.is_replicated and not held.cut_axes:
            return g
        if held.grid is layout.grid:
            layout = layout.with_pending(tuple(axis for axis in held.pending if axis not in layout.cut_axes))
    return reduce(
        _add, [move(g, layout, "cotangent", is_gradient=value.role is Role.PARAMETER) for g in parts.values()]
    )
