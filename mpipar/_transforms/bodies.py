"""Traces a user's function into a graph that a node can hold, with the tensors that it closes over as inputs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from types import FunctionType
from typing import Any

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import TraceError
from mpipar._base.location import user_line
from mpipar._ir.context import now
from mpipar._ir.graph import Graph, Role, Value
from mpipar._runtime.threads import turn
from mpipar._tensor.operands import as_value
from mpipar._tensor.tensor import Tensor, wrap
from mpipar._tensor.varying import sample_of
from mpipar._transforms.guards import ABSENT
from mpipar._transforms.interception import Listener, current_listener, listening
from mpipar._transforms.journal import Cell
from mpipar._transforms.python_state import PythonState
from mpipar._transforms.tracing import Trace
from mpipar._transforms.trees import flatten

_ADOPTED = {int: dtypes.INEXACT | dtypes.INTEGERS, float: dtypes.INEXACT, complex: dtypes.COMPLEX}


class TracedBody:
    """`function(tensors)`, for tensors like `inputs`, as a one-process graph.

    Args:
        function: Calls the user's functions.
        inputs: Give the types of the tensors.
        what: Names the body in errors.
        roots: The user's functions. They run once here, so they may not change the Python objects that they reach.

    Attributes:
        structure: How the function's result is nested.
        leaves: Its leaves, with None where it had None and a Value for anything else.
        numbers: By position, those of the leaves that were Python numbers.
        captured: The tensors from outside that it uses.
        written: Those of them that it assigns to, such as the random stream.
    """

    def __init__(
        self, function: Callable[[list[Tensor]], Any], inputs: Sequence[Value], what: str, roots: Sequence[Any] = ()
    ) -> None:
        outer, trace, returned = now.engine, Trace(now.engine.root), list[Any]()
        with turn, trace.recording():
            placeholders = [trace.placeholder(x.type, Role.DATA, _may_need_gradient(x)) for x in inputs]
            for placeholder, given in zip(placeholders, inputs):
                placeholder.owner = None if given.tracked else _no_tensor
            with _refusing_python_writes(roots, what) if roots else nullcontext():
                self.structure = flatten(function([*map(wrap, placeholders)]), returned)
            self.leaves = [None if x is None else as_value(x) for x in returned]
        self.numbers = {at: x for at, x in enumerate(returned) if type(x) in _ADOPTED}
        cells = list(trace.journal.cells.values())
        trace.journal.cells.clear()  # the trace is in a reference cycle, and must not keep the tensors alive
        for cell in cells:
            if cell.attribute != "_value":
                _check_unchanged(cell, what)
                outer.touch(cell.holder, cell.attribute)
        cells = [cell for cell in cells if cell.attribute == "_value"]
        changed = [cell for cell in cells if cell.final is not cell.seen]
        self.captured: list[Tensor] = [cell.holder for cell in cells]
        self.written: list[Tensor] = [cell.holder for cell in changed]
        outer.differentiated |= trace.differentiated
        self._graph = trace.one_process_graph(
            [*placeholders, *(cell.seen for cell in cells)], [*self.outputs, *(cell.final for cell in changed)]
        )

    @property
    def outputs(self) -> list[Value]:
        """The leaves that are not None."""
        return [x for x in self.leaves if x is not None]

    def convert_numbers(self, like: Sequence[Value | None]) -> None:
        """Give each Python number among the leaves the dtype of the same leaf of `like`, if that can stand for it."""
        for at, number in self.numbers.items():
            if at < len(like) and (other := like[at]) and can_adopt(number, other.dtype):
                position = sum(x is not None for x in self.leaves[:at])
                self.leaves[at] = self._graph.outputs[position] = as_value(number, other.dtype)

    def graph(self, state: Sequence[Tensor], constants: Sequence[Tensor]) -> Graph:
        """The graph from `state`, the function's inputs and `constants`, to new `state` and the function's outputs."""
        graph, own = self._graph, len(self._graph.inputs) - len(self.captured)
        inputs = dict(zip(map(id, self.captured), graph.inputs[own:]))
        inputs = {id(x): inputs.get(id(x)) or Value(x._value.type) for x in (*state, *constants)}
        finals = inputs | dict(zip(map(id, self.written), graph.outputs[len(self.outputs) :]))
        outputs = [*(finals[id(x)] for x in state), *graph.outputs[: len(self.outputs)]]
        return Graph(
            [*(inputs[id(x)] for x in state), *graph.inputs[:own], *(inputs[id(x)] for x in constants)],
            graph.nodes,
            outputs or [as_value(False)],  # a body that gives nothing may still raise, and a node needs a result
        )


def state_and_constants(*bodies: TracedBody) -> tuple[list[Tensor], list[Tensor]]:
    """The captured tensors that some body writes, and the others."""
    state = {id(x): x for body in bodies for x in body.written}
    return [*state.values()], [*{id(x): x for body in bodies for x in body.captured if id(x) not in state}.values()]


def can_adopt(number: Any, dtype: np.dtype) -> bool:
    """Whether `number` is a Python number that would take `dtype` in arithmetic with a tensor of that dtype."""
    return dtype in _ADOPTED.get(type(sample_of(number)), ())


def _may_need_gradient(value: Value) -> bool:
    """Whether a body must be traced so that it can be differentiated for an input like `value`."""
    return now.taping and value.dtype in dtypes.INEXACT


def _no_tensor() -> None:
    """The owner of an input that is tracked only as a precaution, so that `backward` inside the body skips it."""


class _Listeners:
    """Tells several listeners about each access, in order."""

    def __init__(self, *listeners: Listener | None) -> None:
        self._listeners = [x for x in listeners if x is not None]

    def reading(self, holder: Any, name: str) -> None:
        for listener in self._listeners:
            listener.reading(holder, name)

    def writing(self, holder: Any, name: str) -> None:
        for listener in self._listeners:
            listener.writing(holder, name)

    def created(self, holder: Any) -> None:
        for listener in self._listeners:
            listener.created(holder)


@contextmanager
def _refusing_python_writes(roots: Sequence[Any], what: str) -> Iterator[None]:
    """Undo and refuse the changes to Python objects that `jit` would repeat on each call. A body cannot repeat them."""
    outer, state = current_listener(), PythonState()
    with state.following():
        state.enter(tuple(roots), (), {})
        with listening(_Listeners(outer, state)):
            yield
    for write in state.writes:
        holder = state.found[write.holder]
        is_attribute = isinstance(write.key, str) and not isinstance(holder, FunctionType)
        with listening(None):
            if is_attribute and getattr(holder, write.key, ABSENT) is write.value:
                continue
        if isinstance(holder, FunctionType):
            changed = (
                f"the variable {write.key if isinstance(write.key, str) else holder.__code__.co_freevars[write.key]}"
            )
        else:
            changed = f"{type(holder).__name__}.{write.key}" if is_attribute else f"a {type(holder).__name__}"
        raise TraceError(
            f"{what} at {user_line()} changes {changed}, but its Python runs once, however often the body does; "
            "return the new value, as part of the carry, or keep it in a tensor and write that with mp.assign"
        )


def _check_unchanged(cell: Cell, what: str) -> None:
    if isinstance(cell.seen, Value) or cell.final is not cell.seen:
        raise TraceError(
            f"{what} at {user_line()} uses or leaves a gradient in `.grad`, or changes an optimizer's settings; "
            "start and end it with no gradients (zero_grad), or use mp.grad"
        )
