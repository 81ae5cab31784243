"""Projects the one order of events on a rank, and turns values into views of buffers."""

from collections.abc import Callable, Sequence

import numpy as np

from mpipar._compiler.fuse import pieced_inputs, reduces_across_rows
from mpipar._compiler.order import Orders
from mpipar._compiler.program import Buffer, Call, Commit, Program, View, aligned, new_view
from mpipar._compiler.schedule import events_of
from mpipar._compiler.steps import Step
from mpipar._ir.graph import Graph, Node, Value
from mpipar._ir.primitive import ZEROS, Kind, Op
from mpipar._sharding.layout import Shape, TensorType, row_major
from mpipar._sharding.leg import HALO, Leg
from mpipar._sharding.messages import bucket

Bodies = Callable[[Step], Sequence[Program]]

_COPIED_EDGE_BYTES = 1 << 16
"""A smaller edge is sent from a copy in the arena. That does not move, so a loop binds its transfer only once."""


def project(program: Program, graph: Graph, bodies: Bodies) -> None:
    """Fill in the calls and views of `program`. Its buffers are not yet placed."""
    projection = _Projection(program, graph, bodies)
    program.inputs = [projection.fresh(value) for value in graph.inputs]
    position = {event: index for index, event in enumerate(program.events)}
    reached, counts = -1, []
    for event in events_of(program.events, program.rank):
        {"run": projection.run, "start": projection.start, "wait": projection.wait}[event.action](event.step)
        reached = max(reached, position[event])
        counts.append((reached, len(program.calls)))
    program.outputs = [projection.result(value) for value in graph.outputs]
    program.commit = _commit(program, graph, counts)


def _commit(program: Program, graph: Graph, counts: list[tuple[int, int]]) -> Commit:
    """Both points are places in the one order. `counts` pairs such places with the calls made up to them."""
    events, states = program.events, {graph.outputs[output] for output in program.donated}
    checks = [index for index, (_, step) in enumerate(events) if step.op.may_fail]
    if not checks:
        return Commit()
    writes = (at for at in range(checks[-1] + 1, len(events)) if not states.isdisjoint(events[at].step.outputs))
    stops = checks[-1] + 1, next(writes, len(events))
    checked, at = (max((count for place, count in counts if place < stop), default=0) for stop in stops)
    return Commit(checked, at, not all(_fails_on_all(events[at].step.op, program.world_size) for at in checks))


def _fails_on_all(op: Op, world_size: int) -> bool:
    """Whether a call fails on every rank if it fails on one."""
    is_replicated = all(type.layout.is_whole for type in op.operands) and op.grid.size == world_size
    return world_size == 1 or (is_replicated and op.kind not in (Kind.CALLBACK, Kind.CONTROL))


class _Projection:
    """Appends one rank's calls to its program, with the copies that they need, and keeps each value's view."""

    def __init__(self, program: Program, graph: Graph, bodies: Bodies) -> None:
        self.program, self.rank, self._bodies = program, program.rank, bodies
        self._orders = Orders(graph, [step for _, step in program.events])
        self.views: dict[Value, View] = {}
        self._results: dict[Value, View | None] = dict.fromkeys(graph.outputs)
        self._started: dict[Step, Call] = {}

    def fresh(self, value: Value, order: Shape | None = None) -> View:
        view = self.views[value] = new_view(value.type.local_shape(self.rank), value.dtype, order)
        return view

    def result(self, value: Value) -> View:
        """The row-major view of an output of the graph."""
        return self._results[value] or self.views.get(value) or self.fresh(value)

    def run(self, step: Step) -> None:
        if step.op.kind is Kind.CONTROL:
            self._run_control(step)
            return
        pattern, inputs = step.pattern, [self._view(x, step) for x in step.inputs]
        outputs = [*map(self.fresh, step.outputs, self._orders.of_results(step, inputs, self.rank))]
        if not any(view.size for view in outputs) and step.op.kind is not Kind.CALLBACK:
            return
        call = Call("run", step, inputs, outputs)
        if pattern is not None:
            call.overwritable = pattern.overwritable
            for position, order in pattern.memory_orders(step.nodes, inputs, outputs).items():
                inputs[position] = self._packed(inputs[position], step, order)
        elif step.domain is not None and not any(map(_starts_another_pass, step.nodes)):
            pieced = pieced_inputs(step)
            call.overwritable = [at for at, x in enumerate(step.inputs) if x not in pieced]
        elif step.op.primitive.fill is not None:
            call.overwritable = (0,)
        self.program.calls.append(call)
        self._results.update((x, self._packed(self.views[x], step)) for x in step.outputs if x in self._results)

    def _run_control(self, step: Step) -> None:
        """A loop's carries alternate between their results and a second copy in its scratch."""
        inputs = [self._contiguous(x, type, step) for x, type in zip(step.inputs, step.op.operands)]
        outputs = [self.fresh(x) for x in step.outputs]
        spare = Buffer(sum(aligned(view.buffer.nbytes) for view in outputs[: step.op.params.get("carries", 0)]))
        self.program.calls.append(Call("run", step, inputs, outputs, spare, bodies=self._bodies(step)))

    def start(self, step: Step) -> None:
        planned = bucket(step.legs, self.rank, self.program.network)
        inputs = [self._sent(x, leg, step) for x, leg in zip(step.inputs, step.legs)]
        outputs = [self.fresh(node) for node in step.outputs]
        call = self._started[step] = Call("start", step, inputs, outputs, Buffer(planned.scratch_bytes), planned)
        self.program.calls.append(call)

    def wait(self, step: Step) -> None:
        start = self._started.pop(step)
        self.program.calls.append(Call("wait", step, start.inputs, start.outputs, start.scratch, start.bucket))

    def _sent(self, value: Value, leg: Leg, user: Step) -> View:
        if leg.kind != HALO or leg.source.block_bytes > _COPIED_EDGE_BYTES:
            return self._contiguous(value, leg.source, user)
        edge = self._view(value, user)
        return self._copied(edge, new_view(edge.shape, edge.dtype), user) if edge.size else edge

    def _contiguous(self, value: Value, type: TensorType, user: Step) -> View:
        """This rank's block of `value` in row-major order; empty if the rank is outside the grid of `type`."""
        return self._packed(self._view(value, user), user) if type.box(self.rank) else new_view((0,), value.dtype)

    def _view(self, value: Value, user: Step) -> View:
        chain = []
        while value not in self.views and value.op and value.op.is_view:
            chain.append(value)
            value = value.inputs[0]
        if value not in self.views:
            assert value.data is not None, "every other value is an input or has been computed"
            self.program.constants.append((self.fresh(value), np.asarray(value.data, order="C")))
        view = self.views[value]
        for link in reversed(chain):
            view = self.views[link] = self._derived(link.op, view, user)
        return view

    def _derived(self, op: Op, source: View, user: Step) -> View:
        """The view that `op` makes of `source`. A reshape that strides cannot express copies it first."""
        block, dtype = op.block(self.rank), op.type.dtype
        assert block is not None and op.primitive.view is not None
        if 0 in block.shape:
            return new_view(block.shape, dtype)
        found = op.primitive.view(block, source.shape, source.strides, **op.params)
        if found is None:
            return self._packed(source, user)._replace(shape=block.shape, strides=row_major(block.shape))
        if found is ZEROS:
            self.program.calls.append(Call("zero", user, [], [zeros := new_view(block.shape, dtype)]))
            return zeros
        return View(source.buffer, dtype, block.shape, found[1], source.offset + found[0])

    def _packed(self, view: View, user: Step, order: Shape | None = None) -> View:
        """`view`, or a copy of it, contiguous with its dims in `order`."""
        packed = new_view(view.shape, view.dtype, order)
        if not view.size or all(n == 1 or a == b for n, a, b in zip(view.shape, view.strides, packed.strides)):
            return view
        return self._copied(view, packed, user)

    def _copied(self, source: View, target: View, user: Step) -> View:
        self.program.calls.append(Call("copy", user, [source], [target]))
        return target


def _starts_another_pass(node: Node) -> bool:
    """A loop that goes over a row twice would read, the second time, what it wrote over its input the first."""
    return node.op.kind is Kind.REDUCTION and not reduces_across_rows(node.results[0])
