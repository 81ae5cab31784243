"""The one-process graph: what the user's program asked for, before any layout was chosen.

Its nodes are requests. A request is a call of a primitive, or of a macro: a function that the partitioner runs, which
may look at layouts and emit any calls. Above this folder, nothing else makes values or lets a layout decide.
"""

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, wraps
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mpipar._base.location import user_line
from mpipar._ir import verify
from mpipar._ir.context import Origin, now, setting
from mpipar._ir.graph import Graph, Node, Value, graph_of, next_serial
from mpipar._ir.primitive import Op
from mpipar._ir.structural import rename
from mpipar._sharding.grid import world_grid
from mpipar._sharding.layout import Shape, TensorType, replicated

Function = TypeVar("Function", bound=Callable[..., Any])


class _Operand(NamedTuple):
    """Among a request's arguments: the node's input at this position."""

    position: int


class Request:
    """A function, its arguments with the values taken out, and the settings that it was called under."""

    def __init__(self, function: Callable[..., Any], name: str, params: dict[str, Any]) -> None:
        self.function, self.name, self.params = function, name, params
        self.taping, self.recomputing, self.stage, self.bucket = now.taping, now.recomputing, now.stage, now.bucket
        self.autocast, self.linearizes, self.may_fail = now.autocast, now.linearizes, False

    def __call__(self, operands: Sequence[Value]) -> list[Value]:
        """Partition the request on these operands, under the present engine and settings."""
        params = {key: _with_operands(item, operands) for key, item in self.params.items()}
        return _values_in(self.function(**params))


class Transcript:
    """Builds the one-process graph of a trace. Its values are names for those that the partitioner made."""

    def __init__(self) -> None:
        self._names: dict[Value, Value] = {}
        self._effects: list[Value] = []

    def declare(self, placeholder: Value) -> None:
        """Make a name for an input. It keeps its layout, which is a pin that another partitioning may change."""
        name = self._names[placeholder] = Value(placeholder.type)
        name.role, name.tracked = placeholder.role, placeholder.tracked

    def record(self, function: Callable[..., Any], name: str, params: dict[str, Any]) -> Any:
        """Partition a request now, so that the program can see its layouts, and add it to the graph."""
        operands: list[Value] = []
        request = Request(function, name, {key: _without_operands(item, operands) for key, item in params.items()})
        origin = Origin(now.where or user_line(), scope=now.scope)
        node = Node(request, tuple(map(self._name, operands)), origin, next_serial())
        fallible: list[Value] = now.engine.fallible  # type: ignore[attr-defined]
        where, now.transcript, now.where, before = now.where, None, origin.where, len(fallible)
        try:
            returned = function(**params)
            several = returned if isinstance(returned, list | tuple) else [returned]
            made: dict[Value, None] = {}
            fresh = [value and self._fresh(value, made) for value in several]
        finally:
            now.transcript, now.where = self, where
        for value, result in zip(made, node.with_results([_on_one_process(x.shape, x.dtype) for x in made])):
            self._names[value], result.tracked = result, value.tracked
        if len(fallible) > before:
            request.may_fail = True
            self._effects += node.results
        return fresh if several is returned else fresh[0]

    def graph(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> Graph:
        """The one-process graph between these values of the trace."""
        graph = graph_of([*map(self._name, inputs)], [*map(self._name, outputs)], self._effects)
        return verify.after("tracing", graph)

    def _name(self, value: Value) -> Value:
        assert value in self._names or value.data is not None, "only a request makes values while tracing"
        return self._names.get(value, value)

    def _fresh(self, value: Value, made: dict[Value, None]) -> Value:
        """`value`, or another name for it if it has one: under other layouts the request may not be a no-op."""
        if value in self._names or value in made or value.node is None:
            old, value = value, Value(value.type)
            value.node = Node(Op(rename, (), (old.type,), old.type), (old,), Origin(scope=now.scope), value.serial)
            value.node.results, value.trace, value.role = (value,), now.engine, old.role
            value.tracked = value.node.is_taped = old.tracked and now.taping
            value.data, value.digest = old.data, old.digest
        made[value] = None
        return value


def macro(function: Function) -> Function:
    """Make calls of `function` requests. Its arguments may be Values or lists of them; so is its result.

    Which results are None, and their shapes and dtypes, must not depend on layouts.
    """
    names = list(inspect.signature(function).parameters)

    @wraps(function)
    def request(*args: Any, **kwargs: Any) -> Any:
        if now.transcript is None:
            return function(*args, **kwargs)
        return now.transcript.record(request, function.__name__, dict(zip(names, args), **kwargs))

    return typing.cast(Function, request)


def partition(
    graph: Graph, operands: Sequence[Value], amendments: Mapping[Value, Callable[[Value], Value]] | None = None
) -> list[Value]:
    """The outputs of a one-process graph on `operands`, which may have any layouts, under the present engine.

    The users of a result that is in `amendments` get what its function makes of it.
    """
    known = dict(zip(graph.inputs, operands, strict=True))
    marks = _Marks(graph)
    for node in graph.nodes:
        request, scope = node.op, node.origin.scope
        marks.advance(node.serial)
        with setting(
            where=node.origin.where,
            scope=now.scope or (scope and scope._replace(call=marks[scope.call])),
            taping=request.taping,
            autocast=request.autocast,
            linearizes=request.linearizes,
            stage=request.stage,
            recomputing=marks.get(request.recomputing, now.recomputing),
            bucket=marks.get(request.bucket),
        ):
            known.update(zip(node.results, request([known.get(x, x) for x in node.inputs]), strict=True))
            if amendments:
                known.update((x, amendments[x](known[x])) for x in node.results if x in amendments)
    return [known.get(x, x) for x in graph.outputs]


def gradient_paths(graph: Graph) -> list[frozenset[int]]:
    """For each output of a one-process graph, the positions of the inputs that a gradient can reach from it."""
    nothing = frozenset[int]()
    paths = {x: frozenset([at]) for at, x in enumerate(graph.inputs) if x.tracked}
    for node in graph.nodes:
        reached = nothing.union(*(paths.get(x, nothing) for x in node.inputs))
        paths.update((result, reached) for result in node.results if result.tracked)
    return [paths.get(x, nothing) for x in graph.outputs]


class _Marks(dict[int | None, int]):
    """New serial numbers for those in a graph's settings, taken at the same points of the program."""

    def __init__(self, graph: Graph) -> None:
        calls = {node.origin.scope.call for node in graph.nodes if node.origin.scope}
        found = calls.union(*((node.op.recomputing, node.op.bucket) for node in graph.nodes))
        self._ahead = sorted((mark for mark in found if mark is not None), reverse=True)

    def advance(self, serial: int) -> None:
        while self._ahead and self._ahead[-1] < serial:
            self[self._ahead.pop()] = next_serial()


@lru_cache(maxsize=4096)
def _on_one_process(shape: Shape, dtype: np.dtype) -> TensorType:
    return TensorType(shape, dtype, replicated(world_grid(1), len(shape)))


def _without_operands(item: Any, operands: list[Value]) -> Any:
    if isinstance(item, Value):
        operands.append(item)
        return _Operand(len(operands) - 1)
    return [_without_operands(x, operands) for x in item] if type(item) is list else item


def _with_operands(item: Any, operands: Sequence[Value]) -> Any:
    if type(item) is _Operand:
        return operands[item.position]
    return [_with_operands(x, operands) for x in item] if type(item) is list else item


def _values_in(returned: Any) -> list[Value]:
    return [value for value in (returned if isinstance(returned, list | tuple) else [returned]) if value is not None]
