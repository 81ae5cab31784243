"""`jit`: the cache of traces, and gradients through a compiled call."""

import types
import warnings
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from mpipar._backends.interface import Backend
from mpipar._base.errors import TraceError
from mpipar._base.location import user_line
from mpipar._ir.context import call_mode, now, setting
from mpipar._ir.graph import Graph, Value, graph_of
from mpipar._partition.autodiff import cotangents
from mpipar._partition.requests import partition
from mpipar._partition.tape import detached, variable, with_gradient
from mpipar._report.plan import Plan
from mpipar._runtime.eager import EAGER
from mpipar._runtime.threads import turn
from mpipar._tensor.host import from_whole
from mpipar._tensor.tensor import Tensor, read, wrap
from mpipar._tensor.varying import Formulas
from mpipar._transforms.compiled import Compiled
from mpipar._transforms.float_arguments import FloatArguments
from mpipar._transforms.trees import substituted
from mpipar._transforms.wrappers import Wrapper, unwrapped

_KEPT_TRACES = 256
_WARN_AT_TRACE = 10

_running: list[Compiled] = []
"""The plans that are running, inside each other or on several threads."""


class _Entry:
    """A trace in the cache. It is emptied when an object that it is for dies, which frees what it holds."""

    def __init__(self, compiled: Compiled) -> None:
        self.compiled: Compiled | None = compiled
        self.mode = call_mode()
        empty = partial(_empty, weakref.ref(self))
        self._watched = [weakref.ref(item, empty) for item in compiled.guards.watched()]


def _empty(reference: "weakref.ref[_Entry]", _: object) -> None:
    if entry := reference():
        entry.compiled = None


class _Cache:
    """The traces of one function, the latest used first."""

    def __init__(self) -> None:
        self.entries: list[_Entry] = []
        self.traces = 0
        self.agreed: dict[int, Backend] = {}
        """For the fingerprint of each plan that the ranks have compared, the back end that makes its kernels."""
        self.direct: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        """Tensors that the function reaches in two ways, which are therefore traced as themselves."""
        self.floats = FloatArguments()


class Jitted(Wrapper):
    """A function that is traced once for each signature, and from then on runs as a plan. See `jit`."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        super().__init__(fn, "jit")
        vars(self).update(_name=getattr(fn, "__name__", type(fn).__name__), _cache=_Cache())

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None or unwrapped(self) is not self else _Method(self, instance)

    def __deepcopy__(self, memo: dict[int, Any]) -> Wrapper:
        twin = super().__deepcopy__(memo)
        vars(twin)["_cache"] = _Cache()
        return twin

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the function. Inside another `jit` or a `dry_run` it becomes part of that."""
        if now.engine is not EAGER:
            return now.engine.call_jitted(self, args, kwargs)
        with turn:
            compiled, found, values = self._find(args, kwargs)
            _running.append(compiled)
            if compiled.is_exclusive:
                return _run(compiled, found, values)
        return _run(compiled, found, values)

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """The Plan of a call with these arguments. Nothing runs, changes or communicates."""
        with turn:
            return self._trace(args, kwargs).plan

    def _inline(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with substituted((args, kwargs), as_argument) as (args, kwargs):
            return self.__wrapped__(*args, **kwargs)

    def _find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Compiled, list[Any], list[Value]]:
        entries, mode = self._cache.entries, call_mode()
        for index, entry in enumerate(entries):
            compiled, found = entry.compiled, [args, kwargs, self.__wrapped__]
            is_valid = compiled is not None and entry.mode == mode and compiled.matches(found)
            if compiled is not None and is_valid and (values := compiled.inputs_for(found)) is not None:
                if index:
                    entries.insert(0, entries.pop(index))
                return compiled, found, values
        self._warn_if_restless(args, kwargs)
        floats, varying = self._cache.floats, self._cache.floats.varying
        compiled = floats.traced(partial(self._trace, args, kwargs), self._cache.agreed)
        if floats.varying != varying:
            entries.clear()
        found = [args, kwargs, self.__wrapped__]
        if not compiled.matches(found) or (values := compiled.inputs_for(found)) is None:
            raise TraceError(
                f"tracing {self._name} (at {user_line()}) changed what it depends on in a way that cannot be repeated "
                f"on each call: {compiled.difference([args, kwargs, self.__wrapped__])}; change that outside jit"
            )
        compiled.load(self._cache.agreed)
        entries[:] = [_Entry(compiled), *(entry for entry in entries if entry.compiled)][:_KEPT_TRACES]
        return compiled, found, values

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any], formulas: Formulas | None = None) -> Compiled:
        formulas = formulas or Formulas()
        while True:
            compiled = Compiled(self._name, self.__wrapped__, args, kwargs, self._cache.direct, formulas)
            if not compiled.aliased:
                return compiled
            self._cache.direct.update({id(tensor): tensor for tensor in compiled.aliased})
            formulas.clear()

    def _warn_if_restless(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        cache = self._cache
        cache.traces += 1
        if cache.traces != _WARN_AT_TRACE or not cache.entries or now.engine.rank:
            return
        last = cache.entries[0].compiled
        change = last.difference([args, kwargs, self.__wrapped__]) if last else "an object that no longer exists"
        warnings.warn(
            f"{self._name} has been compiled {cache.traces} times (at {user_line()}). What changed last: {change}. "
            "Keep changing numbers in arrays or tensors, and pad to a few shapes",
            RuntimeWarning,
            stacklevel=4,
        )


def _run(compiled: Compiled, found: list[Any], values: list[Value]) -> Any:
    try:
        inputs = [value.snapshot() for value in values] if compiled.is_differentiable else None
        results = compiled.run(found, values, is_alone=len(_running) == 1)
    finally:
        _running.remove(compiled)
    return compiled.finish(found, results if inputs is None else _on_tape(compiled, inputs, results))


class _Method:
    """A jitted method of one object."""

    def __init__(self, jitted: Jitted, instance: Any) -> None:
        self.plan = types.MethodType(jitted.plan, instance)
        self.__wrapped__ = types.MethodType(jitted, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)


def jit(fn: Callable[..., Any]) -> Jitted:
    """Compile `fn`: forward, backward and optimizer together, if it has them.

    It is traced again when something that it read has changed: the shape, dtype or layout of a tensor, another
    argument or one of its fields, an attribute of a Module, or a variable that it names. Tensors' values, gradients,
    optimizer state, the learning rate and the random stream are read and written on each call, and so are the
    attributes and dict entries that it rebinds. So is a float argument that changes, if it only enters arithmetic.
    A jitted Module is still that Module to its parent.
    """
    return Jitted(fn)


def traced(fn: Callable[..., Any], *args: Any) -> tuple[Compiled, list[Tensor | None]]:
    """A trace of a call, and the `holders` of its inputs. Nothing runs, changes or communicates."""
    with turn:
        compiled, found = Jitted(fn)._trace(args, {}), [args, {}, fn]
        if not compiled.matches(found):
            raise TraceError(
                f"tracing {compiled.name} changed what it depends on: {compiled.difference([args, {}, fn])}"
            )
        return compiled, compiled.holders(found)


def as_argument(leaf: Any) -> Any:
    """Jitted functions get arrays as tensors."""
    return wrap(from_whole(leaf)) if isinstance(leaf, np.ndarray) else leaf


_pullbacks: WeakKeyDictionary[Compiled, Jitted] = WeakKeyDictionary()


def _on_tape(compiled: Compiled, inputs: list[Value], results: list[Value]) -> list[Value]:
    """The tape gets one node for the call. Its gradient runs the one-process graph again, forward and backward."""
    tracked = [number for number, result in enumerate(compiled.results) if result.tracked]
    if compiled not in _pullbacks:
        graph = compiled.graph
        outputs = [graph.outputs[number - len(results)] for number in tracked]
        _pullbacks[compiled] = Jitted(partial(_pullback, graph_of(graph.inputs, outputs)))
    pullback = _pullbacks[compiled]

    def rule(seeds: dict[int, Value], _: Sequence[Value], operands: Sequence[Value]) -> list[Value | None]:
        run = pullback.__wrapped__ if now.taping else pullback
        found = run([*map(wrap, operands)], {number: wrap(g) for number, g in seeds.items()})
        return [None if g is None else read(g) for g in found]

    with setting(taping=True):
        taped = dict(zip(tracked, with_gradient([results[number] for number in tracked], inputs, rule)))
    return [taped.get(number, result) for number, result in enumerate(results)]


def _pullback(graph: Graph, operands: list[Tensor], seeds: dict[int, Tensor]) -> list[Tensor | None]:
    with setting(taping=True):
        pairs = list(zip(graph.inputs, map(read, operands)))
        given = [variable(x, traced.role) if traced.tracked else detached(x, role=traced.role) for traced, x in pairs]
        outputs = partition(graph, given)
    wanted = [x for x in given if x.tracked]
    found = dict(zip(wanted, cotangents([outputs[number] for number in seeds], [*map(read, seeds.values())], wanted)))
    return [wrap(g) if (g := found.get(x)) else None for x in given]
