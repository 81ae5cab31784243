"""Functions with a gradient rule that the user writes."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError, DTypeError, GradientError, ShapeError, TraceError
from mpipar._ir.context import now, setting
from mpipar._ir.graph import Value, ancestry, next_serial
from mpipar._partition.control import call_graph
from mpipar._partition.recompute import rerouted
from mpipar._partition.requests import partition
from mpipar._partition.tape import detached, guarded, variable, with_gradient
from mpipar._sharding.layout import TensorType
from mpipar._tensor.creation import filled
from mpipar._tensor.operands import as_value
from mpipar._tensor.tensor import Tensor, read, wrap
from mpipar._transforms.bodies import TracedBody
from mpipar._transforms.trees import Structure, flatten, unflatten


class _ForwardRules(threading.local):
    """For each custom function whose forward rule is running, the values that the function has given to that rule."""

    def __init__(self) -> None:
        self.running: dict[custom_vjp, list[Value]] = {}


_forward_rules = _ForwardRules()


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
        self._fn, self._name, self._static = fn, getattr(fn, "__name__", type(fn).__name__), [*nondiff_argnums]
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
        if self in _forward_rules.running:  # the rule usually calls the function, which must not call the rule again
            result = _TensorTree(self._fn(*args, **kwargs))
            own = _tracked_like(result.values, _TensorTree((args, kwargs)).values)
            _forward_rules.running[self] += own
            return result.tree(own)
        if not all(-len(args) <= at < len(args) for at in self._static):
            raise ArgumentError(f"nondiff_argnums is {self._static}, but {self._name} got {len(args)} arguments")
        static = {at % len(args) for at in self._static}
        leaves: list[Any] = []
        structure = flatten(tuple(x for at, x in enumerate(args) if at not in static), leaves)
        tracked = [at for at, x in enumerate(leaves) if isinstance(x, Tensor) and x.requires_grad]
        if not (now.taping and tracked):
            return self._fn(*args, **kwargs)
        if self._rules is None or kwargs:
            raise GradientError(f"{self._name} needs a rule from defvjp, and arguments that are not keyword-only")
        forward, backward = self._rules
        since, operands = next_serial(), [read(leaves[at]) for at in tracked]
        variables = [variable(x, x.role) for x in operands]
        for at, x in zip(tracked, variables):
            leaves[at] = wrap(x)
        dynamic = iter(unflatten(structure, leaves))
        merged = [x if at in static else next(dynamic) for at, x in enumerate(args)]
        result, residuals, own = self._run_forward(forward, merged)
        backward = partial(backward, *(args[at] for at in sorted(static)))
        types = {at: x.type for at, x in zip(tracked, operands)}
        rule = _BackwardRule(self._name, backward, structure, types, result, residuals)
        results = rule.attach(operands, set(own))
        if outside := _closed_over(result.values, set(variables), since):
            message = (
                f"the rule of {self._name} gives no gradient to a tensor that it closes over; pass it as an argument"
            )
            results = guarded(results, outside, message)
        return result.tree(results)

    def _run_forward(
        self, forward: Callable[..., Any], args: list[Any]
    ) -> tuple["_TensorTree", "_TensorTree", list[Value]]:
        """The result, the residuals, and the values that the rule got by calling the function itself."""
        own = _forward_rules.running[self] = []
        try:
            returned = forward(*args)
        finally:
            del _forward_rules.running[self]
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise ArgumentError(f"the forward rule of {self._name} must return a pair (result, residuals)")
        return _TensorTree(returned[0]), _TensorTree(returned[1]), own


def _tracked_like(results: list[Value], arguments: list[Value]) -> list[Value]:
    """`results`, with their own gradients, but on the tape if an argument is, even where nothing leads back to it."""

    def passing(seeds: dict[int, Value], *_: Any) -> list[Value | None]:
        return [*map(seeds.get, range(count))]

    count = len(results) + len(arguments)
    return list(with_gradient(results, results + arguments, passing)) if results else []


def _closed_over(outputs: list[Value], arguments: set[Value], since: int) -> list[Value]:
    """The tracked values, other than `arguments`, that went into `outputs` after the serial number `since`."""

    def is_outside(value: Value) -> bool:
        return value.serial < since or value.is_leaf

    def follow(value: Value) -> list[Value]:
        return [] if value in arguments or is_outside(value) else [x for x in value.inputs if x.tracked]

    return [x for x in ancestry([x for x in outputs if x.tracked], follow) if x not in arguments and is_outside(x)]


class _TensorTree:
    """A tree whose tensors can be replaced. Its other leaves stay."""

    def __init__(self, tree: Any) -> None:
        leaves: list[Any] = []
        self._structure = flatten(tree, leaves)
        self.values = [read(x) for x in leaves if isinstance(x, Tensor)]
        self._others = [Tensor if isinstance(x, Tensor) else x for x in leaves]

    def tree(self, values: Iterable[Value]) -> Any:
        """The same tree with these in place of its tensors."""
        remaining = iter(values)
        return unflatten(self._structure, [wrap(next(remaining)) if x is Tensor else x for x in self._others])


@dataclass
class _BackwardRule:
    """The user's backward rule, for one call of the forward rule."""

    name: str
    backward: Callable[..., Any]
    arguments: Structure
    """How the arguments are nested, without those in `nondiff_argnums`."""
    types: dict[int, TensorType]
    """Of the leaves of the arguments that may need a gradient, by position."""
    result: _TensorTree
    residuals: _TensorTree

    def attach(self, operands: list[Value], own: set[Value]) -> list[Value]:
        """The results, on the tape with this rule for `operands`.

        Residuals may be computed from results that the function itself gave, its `own`. A higher derivative then goes
        through this rule there too, and not through the function's body.
        """
        outputs, saved, count = self.result.values, self.residuals.values, len(operands)
        if not outputs:
            return []
        own_results = {at: x for at, x in enumerate(outputs) if x in own and x.dtype in dtypes.INEXACT}
        is_traced = now.transcript is not None or now.engine.ignores_layouts
        pull_back, captured = self._traced() if is_traced else (self._cotangents, [])

        def rule(seeds: dict[int, Value], results: Sequence[Value], given: Sequence[Value]) -> list[Value | None]:
            all_seeds = [seeds.get(at) or filled(x.type, 0, x) for at, x in enumerate(results)]
            originals, kept = given[count:first_kept], given[first_kept:]
            if now.taping and originals:
                kept = rerouted(kept, {x: results[at] for at, x in zip(own_results, originals)})
            found = pull_back([*all_seeds, *kept])
            if now.linearizes and any(g.tracked for g in all_seeds) and not all(g is None or g.tracked for g in found):
                raise GradientError(
                    f"jvp transposes the backward rule of {self.name}, which must make each result of its cotangent "
                    "with operators, and not through NumPy, detach or no_grad; for a gradient of zero, return None"
                )
            return [*found, *[None] * (len(given) - count)]

        first_kept, inputs = count + len(own_results), [*operands, *own_results.values(), *saved, *captured]
        return list(with_gradient([detached(x) for x in outputs], inputs, rule))

    def _traced(self) -> tuple[Callable[[list[Value]], list[Value | None]], list[Value]]:
        """`_cotangents` as a graph, which runs without the user's Python, and the further operands that it takes."""
        traced = TracedBody(
            lambda given: [x and wrap(x) for x in self._cotangents([*map(read, given)])],
            self.result.values + self.residuals.values,
            "a backward rule",
        )
        if traced.written:
            raise TraceError(
                f"under jit and vmap, the backward rule of {self.name} cannot assign or draw random numbers"
            )
        graph, is_given = traced.graph([], traced.captured), [x is not None for x in traced.leaves]

        def pull_back(operands: list[Value]) -> list[Value | None]:
            outputs = iter(partition(graph, operands) if now.taping else call_graph(graph, operands))
            return [next(outputs) if present else None for present in is_given]

        return pull_back, [*map(read, traced.captured)]

    def _cotangents(self, given: list[Value]) -> list[Value | None]:
        """Those of the tracked arguments, from the results' cotangents and then the residuals."""
        count, arguments = len(self.result.values), self.arguments.children()
        with setting(autocast=None):  # as in the backward pass, even where it is traced with the forward one
            returned = self.backward(self.residuals.tree(given[count:]), self.result.tree(given[:count]))
        if not isinstance(returned, tuple | list) or len(returned) != len(arguments):
            raise GradientError(f"the backward rule of {self.name} must return a tuple of {len(arguments)} cotangents")
        leaves: list[Any] = []
        try:
            for argument, tree in zip(arguments, returned):
                leaves += [None] * argument.num_leaves if tree is None else argument.flatten_up_to(tree)
        except ValueError as error:
            raise GradientError(f"the cotangents of {self.name} must be nested as its arguments: {error}") from None
        return [None if leaves[at] is None else self._checked(leaves[at], type) for at, type in self.types.items()]

    def _checked(self, cotangent: Any, type: TensorType) -> Value:
        value = as_value(cotangent, type.dtype)
        if value.shape != type.shape:
            raise ShapeError(
                f"the backward rule of {self.name} gave {value.type} for an argument of shape {type.shape}"
            )
        return value
