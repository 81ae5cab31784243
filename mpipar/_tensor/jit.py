"""`jit`: signatures, the cache of traces, and gradients through a compiled call."""

import copy
import types
import warnings
from collections.abc import Callable, Sequence
from functools import update_wrapper
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from mpipar._base.errors import DTypeError
from mpipar._base.location import user_line
from mpipar._graph.autodiff import cotangents
from mpipar._graph.context import now, setting
from mpipar._graph.custom import put_on_tape, variable
from mpipar._graph.replay import replay
from mpipar._graph.value import Value, ancestry
from mpipar._report.plan import Plan
from mpipar._runtime.eager import EAGER
from mpipar._tensor.compiled import Compiled
from mpipar._tensor.host import from_whole
from mpipar._tensor.tensor import Tensor, read, wrap
from mpipar._tensor.trees import flatten, tree_map, unflatten

_KEPT_SIGNATURES = 32
_WARN_AT_TRACE = 10


class Jitted:
    """A function that is traced once for each signature, and from then on runs as a plan. See `jit`."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        if not callable(fn):
            raise DTypeError(f"jit needs a function or a Module, not {type(fn).__name__}")
        update_wrapper(self, fn, updated=())
        self._fn, self._name = fn, getattr(fn, "__name__", type(fn).__name__)
        self._cache: dict[tuple[Any, ...], list[Compiled]] = {}
        self._reached: set[int] = set()
        self._traces = 0

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Jitted":
        return Jitted(copy.deepcopy(self._fn, memo))  # its traces are bound to the original's state

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the function. Inside another `jit` or a `dry_run` it becomes part of that."""
        if now.engine is not EAGER:
            args, kwargs = tree_map(_as_argument, (args, kwargs))
            return self._fn(*args, **kwargs)
        compiled, tensors, values = self._find(args, kwargs)
        inputs = tuple(values) if compiled.is_differentiable else ()
        results = compiled.run(tensors, values)
        if inputs:
            _make_differentiable(compiled, inputs, results)
        if compiled.structure is None and results:
            return wrap(results[0])
        remaining = iter(results)
        return unflatten(
            compiled.structure, [wrap(next(remaining)) if isinstance(x, Tensor) else x for x in compiled.leaves]
        )

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """The Plan of a call with these arguments. Nothing runs, changes or communicates."""
        args, kwargs = tree_map(lambda x: _as_argument(x, check=False), (args, kwargs))
        leaves: list[Any] = []
        return self._trace(flatten((args, kwargs), leaves), leaves).plan

    def _find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Compiled, list[Tensor], list[Value]]:
        leaves: list[Any] = []
        if kwargs or not all([type(x) is Tensor for x in args]):
            structure = flatten((args, kwargs), leaves)
            leaves = list(map(_as_argument, leaves))
        else:
            structure, leaves = None, list(args)
        key, tensors = self._signature(structure, leaves)
        try:
            candidates = self._cache.get(key, ())
        except TypeError as error:
            raise DTypeError(f"arguments of a jitted function must be tensors, arrays or hashable: {error}") from None
        for compiled in candidates:
            values = compiled.values_for(tensors)
            if values is not None:
                return compiled, tensors, values
        self._warn_if_restless(key, candidates, tensors)
        compiled = self._trace(structure or flatten((args, {}), []), leaves)
        key = self._signature(structure, leaves)[0]
        self._cache[key] = [compiled, *self._cache.pop(key, [])][:_KEPT_SIGNATURES]
        if len(self._cache) > _KEPT_SIGNATURES:
            del self._cache[next(iter(self._cache))]
        values = compiled.values_for(tensors)
        assert values is not None
        return compiled, tensors, values

    def _signature(self, structure: Any, leaves: list[Any]) -> tuple[tuple[Any, ...], list[Tensor]]:
        key: list[Any] = [structure, now.taping, now.stage]
        tensors: list[Tensor] = []
        first: dict[int, int] = {}
        for leaf in leaves:
            if isinstance(leaf, Tensor):
                value, identity = leaf._value, id(leaf)
                which = identity if identity in self._reached else first.setdefault(identity, len(tensors))
                key.append((value.type, value.tracked, value.owner is None, leaf._shard_over, which))
                tensors.append(leaf)
            else:  # 1, 1.0 and True are equal, and so are 0.0 and -0.0, but they do not compute the same
                key.append((type(leaf), repr(leaf) if isinstance(leaf, float) else leaf))
        return tuple(key), tensors

    def _trace(self, structure: Any, leaves: list[Any]) -> Compiled:
        """An argument that the function also reaches in another way is traced as itself, and known by identity."""
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]

        def call(stand_ins: list[Tensor]) -> Any:
            same = {id(x): stand_in for x, stand_in in zip(tensors[::-1], stand_ins[::-1])}
            args, kwargs = unflatten(structure, [same.get(id(leaf), leaf) for leaf in leaves])
            return self._fn(*args, **kwargs)

        while True:
            direct = {index for index, x in enumerate(tensors) if id(x) in self._reached}
            compiled = Compiled(self._name, call, tensors, direct)
            aliased = any(id(x) in compiled.reached and index not in direct for index, x in enumerate(tensors))
            if not compiled.reached <= self._reached:
                self._cache = {} if aliased else self._cache
                self._reached |= compiled.reached
            if not aliased:
                return compiled

    def _warn_if_restless(self, key: tuple[Any, ...], candidates: Sequence[Compiled], tensors: list[Tensor]) -> None:
        self._traces += 1
        if self._traces != _WARN_AT_TRACE or not self._cache or now.engine.rank:
            return
        if candidates:
            change = candidates[0].difference(tensors)
        else:
            last = next(reversed(self._cache))
            changed = [(n, old, new) for n, (old, new) in enumerate(zip(last[3:], key[3:])) if old != new]
            shown = [f"argument {n}, from {_shown(old)} to {_shown(new)}" for n, old, new in changed]
            change = "; ".join(shown[:3]) or "the number or nesting of its arguments"
        warnings.warn(
            f"{self._name} has been compiled {self._traces} times (at {user_line()}). What changed last: {change}. "
            "Pass changing numbers as arrays, and pad to a few shapes",
            RuntimeWarning,
            stacklevel=4,
        )


def _shown(entry: tuple[Any, ...]) -> str:
    return str(entry[1] if len(entry) == 2 else entry[0])


class _Method:
    """A jitted method of one object."""

    def __init__(self, jitted: Jitted, instance: Any) -> None:
        self.plan = types.MethodType(jitted.plan, instance)
        self._call = types.MethodType(jitted, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)


def jit(fn: Callable[..., Any]) -> Jitted:
    """Compile `fn`: forward, backward and optimizer together, if it has them.

    It is traced once for each signature: its tensors' shapes, dtypes and layouts, its other arguments' values, which
    gradients exist, and train or eval mode. Every Tensor that it reaches, gradients, optimizer state, the learning
    rate and the random stream are read and written on each call. Other Python values are frozen at the trace.
    """
    return Jitted(fn)


def _as_argument(leaf: Any, check: bool = True) -> Any:
    return wrap(from_whole(leaf, check=check)) if isinstance(leaf, np.ndarray) else leaf


_pullbacks: WeakKeyDictionary[Compiled, Jitted] = WeakKeyDictionary()


def _make_differentiable(compiled: Compiled, inputs: tuple[Value, ...], results: list[Value]) -> None:
    """The tape gets one node for the call. Its gradient runs the recorded graph again, forward and backward."""
    if compiled not in _pullbacks:
        _pullbacks[compiled] = Jitted(_pullback(compiled.inputs, compiled.results))
    pullback = _pullbacks[compiled]

    def rule(seeds: dict[int, Value], *operands: Value) -> list[Value | None]:
        run = pullback._fn if now.taping else pullback
        return [
            None if g is None else read(g) for g in run([*map(wrap, operands)], {n: wrap(g) for n, g in seeds.items()})
        ]

    put_on_tape({n: value for n, value in enumerate(results) if compiled.results[n].tracked}, inputs, rule)


def _pullback(inputs: list[Value], results: list[Value]) -> Callable[..., list[Tensor | None]]:
    nodes = ancestry(results, lambda value: value.inputs if value.data is None else ())

    def pullback(operands: list[Tensor], seeds: dict[int, Tensor]) -> list[Tensor | None]:
        with setting(taping=True):
            known = {x: variable(read(t)) if x.tracked else read(t) for x, t in zip(inputs, operands)}
            for x in inputs:
                known[x].is_weight = x.is_weight
            replay([node for node in nodes if node.data is None], known, as_recorded=True)
        wanted = {known[x]: x.type.layout.settled for x in inputs if x.tracked}
        found = cotangents([(known[results[index]], read(g)) for index, g in seeds.items()], wanted)
        return [wrap(found[known[x]]) if known[x] in found else None for x in inputs]

    return pullback
