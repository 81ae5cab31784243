"""Functions with a gradient rule that the user writes."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from mpipar._base.errors import ArgumentError, DTypeError, GradientError, ShapeError, TraceError
from mpipar._ir.context import now
from mpipar._ir.graph import Graph, Value, ancestry, next_serial
from mpipar._partition.control import call_graph
from mpipar._partition.requests import partition
from mpipar._partition.tape import detached, guarded, variable, with_gradient
from mpipar._tensor.creation import filled
from mpipar._tensor.operands import as_value
from mpipar._tensor.tensor import Tensor, read, wrap
from mpipar._transforms.bodies import TracedBody
from mpipar._transforms.trees import Structure, flatten, unflatten

_running = threading.local()


class custom_vjp:
    """A function whose gradient is given by `defvjp`, as in JAX. Use it as a decorator.

    Args:
        fn: What is computed when no gradient is needed.
        nondiff_argnums: The positions of arguments that have no gradient, such as functions. The backward rule gets
            them first.
    """

    def __init__(self, fn: Callable[..., Any], nondiff_argnums: Sequence[int] = ()) -> None:
        if not callable(fn):
            raise DTypeError(f"custom_vjp needs a function, not {type(fn).__name__}")
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._name, self._static = fn, getattr(fn, "__name__", type(fn).__name__), sorted(nondiff_argnums)
        self._rules: tuple[Callable[..., Any], Callable[..., Any]] | None = None

    def defvjp(self, forward: Callable[..., Any], backward: Callable[..., Any]) -> None:
        """Give the rule.

        Args:
            forward: Takes the function's arguments, and gives a pair of its result and any residuals.
            backward: Takes the residuals and the result's cotangent, and gives a tuple with a cotangent, or None, for
                each argument. Higher derivatives are taken of it, and of the residuals.
        """
        self._rules = forward, backward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the function or, if an argument may need a gradient, its forward rule."""
        if kwargs:
            bound = inspect.signature(self._fn).bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        leaves: list[Any] = []
        structure = flatten(tuple(x for at, x in enumerate(args) if at not in self._static), leaves)
        tracked = [at for at, x in enumerate(leaves) if isinstance(x, Tensor) and x.requires_grad]
        if not (now.taping and tracked) or self in getattr(_running, "forward", ()):
            return self._fn(*args, **kwargs)
        if self._rules is None or kwargs:
            raise GradientError(f"{self._name} needs a rule from defvjp, and arguments that are not keyword-only")
        since, operands = next_serial(), [read(leaves[at]) for at in tracked]
        variables = {at: variable(x, x.role) for at, x in zip(tracked, operands)}
        given = iter(
            unflatten(structure, [wrap(variables[at]) if at in variables else x for at, x in enumerate(leaves)])
        )
        result, residuals = self._forward([x if at in self._static else next(given) for at, x in enumerate(args)])
        call = _Call(
            self._name, self._rules[1], [args[at] for at in self._static], structure, tracked, result, residuals
        )
        results = call.on_tape(operands)
        if outside := _closed_over(call.outputs, set(variables.values()), since):
            message = (
                f"the rule of {self._name} gives no gradient to a tensor that it closes over; pass it as an argument"
            )
            results = guarded(results, outside, message)
        return call.result.tree(results)

    def _forward(self, args: list[Any]) -> tuple[Any, Any]:
        """The rule usually calls the function itself, which must then not call the rule again."""
        assert self._rules is not None
        outer = getattr(_running, "forward", ())
        _running.forward = (*outer, self)
        try:
            returned = self._rules[0](*args)
        finally:
            _running.forward = outer
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise ArgumentError(f"the forward rule of {self._name} must return a pair (result, residuals)")
        return returned[0], returned[1]


def _closed_over(outputs: list[Value], arguments: set[Value], since: int) -> list[Value]:
    """The tracked values, other than `arguments`, that went into `outputs` after the serial number `since`."""

    def is_outside(value: Value) -> bool:
        return value.is_leaf or value.serial < since

    def follow(value: Value) -> list[Value]:
        return [] if value in arguments or is_outside(value) else [x for x in value.inputs if x.tracked]

    return [x for x in ancestry([x for x in outputs if x.tracked], follow) if x not in arguments and is_outside(x)]


class _Tensors:
    """A tree whose tensors can be replaced. Its other leaves stay."""

    def __init__(self, tree: Any) -> None:
        leaves: list[Any] = []
        self._structure = flatten(tree, leaves)
        self.values = [read(x) for x in leaves if isinstance(x, Tensor)]
        self._others = [Tensor if isinstance(x, Tensor) else x for x in leaves]

    def tree(self, values: Iterable[Value]) -> Any:
        remaining = iter(values)
        return unflatten(self._structure, [wrap(next(remaining)) if x is Tensor else x for x in self._others])


class _Call:
    """One call of the forward rule, and the backward rule for it."""

    def __init__(
        self,
        name: str,
        backward: Callable[..., Any],
        static: list[Any],
        arguments: Structure,
        tracked: list[int],
        result: Any,
        residuals: Any,
    ) -> None:
        self._name, self._backward, self._static = name, backward, static
        self._arguments, self._tracked = arguments, tracked
        self.result, self._residuals = _Tensors(result), _Tensors(residuals)
        self.outputs = self.result.values

    def on_tape(self, operands: list[Value]) -> list[Value]:
        """The results. While tracing, the backward rule becomes a graph, so that it is not called again."""
        self._types = [x.type for x in operands]
        saved, backward = self._residuals.values, self._cotangents
        if now.transcript is not None:
            traced = TracedBody(
                lambda given: [x and wrap(x) for x in self._cotangents([*map(read, given)])],
                self.outputs + saved,
                "a backward rule",
            )
            if traced.written:
                raise TraceError(f"under jit, the backward rule of {self._name} cannot assign or draw random numbers")
            saved, backward = (
                saved + [*map(read, traced.captured)],
                partial(_replayed, traced.graph([], traced.captured), [x is not None for x in traced.leaves]),
            )

        def rule(seeds: dict[int, Value], results: Sequence[Value], given: Sequence[Value]) -> list[Value | None]:
            full = [seeds.get(at) or filled(x.type, 0, x) for at, x in enumerate(results)]
            return [*backward([*full, *given[count:]]), *[None] * (len(given) - count)]

        count = len(operands)
        return list(with_gradient([detached(x) for x in self.outputs], operands + saved, rule)) if self.outputs else []

    def _cotangents(self, given: list[Value]) -> list[Value | None]:
        """Those of the tracked arguments, from the results' cotangents and the residuals."""
        seeds, saved = given[: len(self.outputs)], given[len(self.outputs) :]
        returned = self._backward(*self._static, self._residuals.tree(saved), self.result.tree(seeds))
        parts = self._arguments.children()
        if not isinstance(returned, tuple | list) or len(returned) != len(parts):
            raise GradientError(f"the backward rule of {self._name} must return a tuple of {len(parts)} cotangents")
        try:
            leaves = [
                x
                for part, tree in zip(parts, returned)
                for x in ([None] * part.num_leaves if tree is None else part.flatten_up_to(tree))
            ]
        except ValueError as error:
            raise GradientError(f"the cotangents of {self._name} must be nested as its arguments: {error}") from None
        found = [
            None if leaves[at] is None else as_value(leaves[at], t.dtype) for at, t in zip(self._tracked, self._types)
        ]
        for g, type in zip(found, self._types):
            if g is not None and g.shape != type.shape:
                raise ShapeError(
                    f"the backward rule of {self._name} gave {g.type} for an argument of shape {type.shape}"
                )
        return found


def _replayed(graph: Graph, is_given: list[bool], operands: list[Value]) -> list[Value | None]:
    outputs = iter(partition(graph, operands) if now.taping else call_graph(graph, operands))
    return [next(outputs) if present else None for present in is_given]
