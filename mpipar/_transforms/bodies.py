"""Traces a user's function into a graph that a node can hold, with the tensors that it closes over as inputs."""

from collections.abc import Callable, Sequence
from typing import Any

from mpipar._base import dtypes
from mpipar._base.errors import TraceError
from mpipar._base.location import user_line
from mpipar._ir.context import now
from mpipar._ir.graph import Graph, Role, Value
from mpipar._runtime.threads import turn
from mpipar._tensor.operands import as_value
from mpipar._tensor.tensor import Tensor, wrap
from mpipar._transforms.journal import Cell
from mpipar._transforms.tracing import Trace
from mpipar._transforms.trees import flatten


class TracedBody:
    """`function(tensors)`, for tensors like `inputs`, as a one-process graph.

    Attributes:
        structure: How the function's result is nested.
        leaves: Its leaves, with None where it had None and a Value for anything else.
        captured: The tensors from outside that it uses.
        written: Those of them that it assigns to, such as the random stream.
    """

    def __init__(self, function: Callable[[list[Tensor]], Any], inputs: Sequence[Value], what: str) -> None:
        outer, trace, returned = now.engine, Trace(now.engine.root), list[Any]()
        with turn, trace.recording():
            placeholders = [trace.placeholder(x.type, Role.DATA, may_need_gradient(x)) for x in inputs]
            for placeholder, given in zip(placeholders, inputs):
                placeholder.owner = None if given.tracked else _nobody
            self.structure = flatten(function([*map(wrap, placeholders)]), returned)
            self.leaves = [None if x is None else as_value(x) for x in returned]
        cells = list(trace.journal.cells.values())
        for cell in cells:
            if cell.attribute != "_value":
                _check_unchanged(cell, what)
                outer.touch(cell.holder, cell.attribute)
        cells = [cell for cell in cells if cell.attribute == "_value"]
        changed = [cell for cell in cells if cell.final is not cell.seen]
        self.captured: list[Tensor] = [cell.holder for cell in cells]
        self.written: list[Tensor] = [cell.holder for cell in changed]
        self.is_differentiable = not trace.differentiated
        self.outputs = [x for x in self.leaves if x is not None]
        self._graph = trace.one_process_graph(
            [*placeholders, *(cell.seen for cell in cells)], [*self.outputs, *(cell.final for cell in changed)]
        )

    def graph(self, state: Sequence[Tensor], constants: Sequence[Tensor]) -> Graph:
        """The graph from `state`, the function's inputs and `constants`, to new `state` and the function's outputs."""
        graph, own = self._graph, len(self._graph.inputs) - len(self.captured)
        inputs = dict(zip(map(id, self.captured), graph.inputs[own:]))
        inputs = {id(x): inputs.get(id(x)) or Value(x._value.type) for x in (*state, *constants)}
        finals = inputs | dict(zip(map(id, self.written), graph.outputs[len(self.outputs) :]))
        return Graph(
            [*(inputs[id(x)] for x in state), *graph.inputs[:own], *(inputs[id(x)] for x in constants)],
            graph.nodes,
            [*(finals[id(x)] for x in state), *graph.outputs[: len(self.outputs)]],
        )


def state_and_constants(*bodies: TracedBody) -> tuple[list[Tensor], list[Tensor]]:
    """The captured tensors that some body writes, and the others."""
    state = {id(x): x for body in bodies for x in body.written}
    return [*state.values()], [*{id(x): x for body in bodies for x in body.captured if id(x) not in state}.values()]


def may_need_gradient(value: Value) -> bool:
    """Whether a body must be traced so that it can be differentiated for an input like `value`."""
    return now.taping and value.dtype in dtypes.FLOATS


def _nobody() -> None:
    """The owner of an input that is tracked only in case, so that `backward` inside the body passes it by."""


def _check_unchanged(cell: Cell, what: str) -> None:
    if isinstance(cell.seen, Value) or cell.final is not cell.seen:
        raise TraceError(
            f"{what} at {user_line()} uses or leaves a gradient in `.grad`, or changes an optimizer's settings; "
            "start and end it with no gradients (zero_grad), or use mp.grad"
        )
