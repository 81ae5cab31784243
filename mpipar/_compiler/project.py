"""Projects the one order of events on a rank, and turns values into views of buffers."""

from collections.abc import Sequence

import numpy as np

from mpipar._compiler.fuse import is_final, is_reduction
from mpipar._compiler.matrices import as_matrices, is_well_formed
from mpipar._compiler.program import Buffer, Call, Commit, Program, View, new_view
from mpipar._compiler.schedule import Event, events_of
from mpipar._compiler.simplify import is_view
from mpipar._compiler.steps import Step
from mpipar._graph.contraction import dot, roles
from mpipar._graph.movement import reshape, row_major, transpose
from mpipar._graph.primitive import unpartitioned
from mpipar._graph.value import Value
from mpipar._sharding.layout import Shape
from mpipar._sharding.messages import bucket


def project(program: Program, nodes: Sequence[Value], inputs: Sequence[Value], results: Sequence[Value]) -> None:
    """Fill in the calls and views of `program`. Its buffers are not yet placed."""
    projection = _Projection(program, _memory_orders(nodes, results))
    program.inputs = [projection.fresh(value) for value in inputs]
    uncommitted, checked, at = _before_commit(program, results), 0, 0
    is_committed = False
    for event in events_of(program.events, program.rank):
        action, step = event
        if action == "run":
            projection.run(step)
        elif action == "start":
            projection.start(step)
        else:
            projection.wait(step)
        is_committed = is_committed or event not in uncommitted
        checked, at = len(program.calls) if step.may_fail else checked, at if is_committed else len(program.calls)
    checks = [step for _, step in program.events if step.may_fail]
    program.commit = Commit(checked, at, not all(_is_seen_by_all(step, program.world_size) for step in checks))
    program.outputs = [projection.views.get(node) or projection.fresh(node) for node in results]


def _before_commit(program: Program, results: Sequence[Value]) -> set[Event]:
    """The events up to the first that makes new state after the last that may fail; none if nothing may fail."""
    events, states = program.events, {results[output] for output in program.donated}
    checked = max((index + 1 for index, (_, step) in enumerate(events) if step.may_fail), default=0)
    writes = (index for index in range(checked, len(events)) if not states.isdisjoint(events[index].step.outputs))
    return set(events[: next(writes, len(events))]) if checked else set()


def _is_seen_by_all(step: Step, ranks: int) -> bool:
    """Whether a step fails on every rank if it fails on one."""
    assert step.last.op is not None
    is_replicated = all(type.layout.is_whole for type in step.last.op.operands) and step.grid.size == ranks
    return ranks == 1 or (is_replicated and step.last.op.primitive.rule is not unpartitioned)


def _memory_orders(nodes: Sequence[Value], results: Sequence[Value]) -> dict[Value, Shape]:
    """A value that is transposed and then reshaped is written transposed, so that both are free."""
    orders = {}
    for node in nodes:
        first = node.inputs[0] if node.op and node.op.primitive is reshape else None
        if first and first.op and first.op.primitive is transpose:
            source, axes = first.inputs[0], first.op.params["axes"]
            if axes[-1] == len(axes) - 1 and source.op and not is_final(source):
                orders[source] = axes
    for node in results:
        orders.pop(node, None)
    return orders


class _Projection:
    def __init__(self, program: Program, orders: dict[Value, Shape]) -> None:
        self.program, self.rank, self._orders = program, program.rank, orders
        self.views: dict[Value, View] = {}
        self._started: dict[Step, Call] = {}

    def fresh(self, node: Value, order: Shape | None = None) -> View:
        view = self.views[node] = new_view(node.type.local_shape(self.rank), node.dtype, order)
        return view

    def run(self, step: Step) -> None:
        inputs, op = [self._view(x, step) for x in step.inputs], step.last.op
        assert op is not None
        is_dot = op.primitive is dot
        outputs = [self.fresh(x, self._orders.get(x) if step.domain or is_dot else None) for x in step.outputs]
        if not any(view.size for view in outputs):
            return
        if is_dot and not is_well_formed(as_matrices(op, inputs, outputs[0]), op, inputs):
            found = roles(op.params["left"], op.params["right"], op.params["out"])
            sides = ("left", found.rows + found.inner), ("right", found.inner + found.columns)
            for index, (side, wanted) in enumerate(sides):
                order = tuple(op.params[side].index(label) for label in found.batch + wanted)
                inputs[index] = self._packed(inputs[index], step, order)
        # A loop that goes over a row twice would read, the second time, what it wrote the first.
        one_pass = step.domain is not None and all(is_final(x) or not is_reduction(x) for x in step.nodes)
        kind = "loop" if step.domain else "dot" if is_dot else "single"
        self.program.calls.append(Call(kind, step, inputs, outputs, overwrites=one_pass or is_dot))

    def start(self, step: Step) -> None:
        planned = bucket(step.legs, self.rank)
        inputs = [
            self._packed(self._view(x, step), step) if leg.source.box(self.rank) else new_view((0,), x.dtype)
            for x, leg in zip(step.inputs, step.legs)
        ]
        outputs = [self.fresh(node) for node in step.outputs]
        call = self._started[step] = Call("start", step, inputs, outputs, Buffer(planned.scratch_bytes), planned)
        self.program.calls.append(call)

    def wait(self, step: Step) -> None:
        start = self._started.pop(step)
        self.program.calls.append(Call("wait", step, start.inputs, start.outputs, start.scratch, start.bucket))

    def _view(self, node: Value, user: Step) -> View:
        chain = []
        while node not in self.views and is_view(node):
            chain.append(node)
            node = node.inputs[0]
        if node not in self.views:
            assert node.data is not None, "every other value is an input or has been computed"
            self.program.constants.append((self.fresh(node), np.asarray(node.data, order="C")))
        view = self.views[node]
        for link in reversed(chain):
            view = self.views[link] = self._derived(link, view, user)
        return view

    def _derived(self, node: Value, source: View, user: Step) -> View:
        assert node.op is not None and node.op.primitive.view is not None
        block = node.op.block(self.rank)
        assert block is not None
        if 0 in block.shape:
            return new_view(block.shape, node.dtype)
        found = node.op.primitive.view(block, source.shape, source.strides, **node.op.params)
        if found is not None:
            return View(source.buffer, node.dtype, block.shape, found[1], source.offset + found[0])
        if node.op.primitive is reshape:
            return self._packed(source, user)._replace(shape=block.shape, strides=row_major(block.shape))
        zeros = new_view(block.shape, node.dtype)  # this rank's addend of a value that has become a pending sum
        self.program.calls.append(Call("zero", user, [], [zeros]))
        return zeros

    def _packed(self, view: View, user: Step, order: Shape | None = None) -> View:
        """`view`, or a copy of it, contiguous with its dims in `order`."""
        packed = new_view(view.shape, view.dtype, order)
        if not view.size or all(n == 1 or a == b for n, a, b in zip(view.shape, view.strides, packed.strides)):
            return view
        self.program.calls.append(Call("copy", user, [view], [packed]))
        return packed
