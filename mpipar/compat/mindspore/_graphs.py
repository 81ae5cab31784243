"""Graph mode: the outermost call is laid out, and compiled as one plan."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import mpipar as mp
from mpipar.compat._foreign import refuse, retyped
from mpipar.compat.mindspore._layouts import Held, Layouts, planning
from mpipar.compat.mindspore._settings import GRAPH_MODE, Settings
from mpipar.compat.mindspore._tensor import Tensor


class Graph:
    """A function that is compiled in graph mode, or `always`, unless it is called by another that is.

    `owners` are the cells and parameters that it uses, which are laid out before it first runs.
    """

    _tracing = False
    _running = False

    def __init__(self, function: Callable[..., Any], name: str, *owners: Any, always: bool = False) -> None:
        self._function, self._name, self._always = function, name, always
        self._unsaved = False

        def inline(*args: Any, **kwargs: Any) -> Any:
            with _raised("_tracing"):
                return function(*args, **kwargs)

        def traced(settings: Any, /, *args: Any, **kwargs: Any) -> Any:
            """`settings` is an argument so that a change of them makes a new trace."""
            self._unsaved = True
            return inline(*args, **kwargs)

        traced.__name__ = name
        self._jitted, self._layouts = mp.jit(traced), Layouts(inline, Held(*owners))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the function."""
        if not (Graph._tracing or Graph._running):
            args = tuple(self._layouts.arguments(args, kwargs))
        if Graph._tracing or not (self._always or Settings.general.mode == GRAPH_MODE):
            with _raised("_running"):
                return retyped(Tensor, self._function(*args, **kwargs))
        result = self._jitted(Settings.parallel, *args, **kwargs)
        if self._unsaved and Settings.general.save_graphs:
            with suppress(mp.TraceError):  # inside mp.jit it has no plan of its own
                self._plan(*args, **kwargs)
        return retyped(Tensor, result)

    def plan(self, *args: Any, **kwargs: Any) -> mp.Plan:
        """The plan of a call, which is also written out under `save_graphs`."""
        return self._plan(*self._layouts.arguments(args, kwargs), **kwargs)

    def _plan(self, *args: Any, **kwargs: Any) -> mp.Plan:
        plan = self._jitted.plan(Settings.parallel, *args, **kwargs)
        if Settings.general.save_graphs:
            folder = Path(Settings.general.save_graphs_path, f"rank_{plan.rank}")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{self._name}.txt").write_text(f"{plan}\n")
            (folder / f"{self._name}.c").write_text("\n".join(k.source for k in plan.kernels if k.source))
            self._unsaved = False
        return plan


@contextmanager
def _raised(flag: str) -> Iterator[None]:
    outer = getattr(Graph, flag)
    setattr(Graph, flag, True)
    try:
        yield
    finally:
        setattr(Graph, flag, outer)


def jit(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, compiled in any mode."""
    graph = Graph(fn, getattr(fn, "__name__", type(fn).__name__), fn, always=True)
    return lambda *args, **kwargs: graph(*args, **kwargs)  # a function, so that it can be a method


def plan_of(obj: Callable[..., Any], inputs: Callable[[], Any], **kwargs: Any) -> mp.Plan:
    """The Plan of `obj(*inputs())` for rank `global_rank` of `device_num`, whatever ranks there are. Nothing runs."""
    with planning(Held(obj)):
        return Graph(obj, type(obj).__name__, obj).plan(*inputs(), **kwargs)


def layouts_of(cell: Any, args: Sequence[Any]) -> dict[str, Any]:
    """The mesh and the placements of each of a cell's parameters, by name, once `cell(*args)` is planned."""
    with planning(Held(cell)):
        Graph(cell, type(cell).__name__, cell).plan(*args)
        return {x.name: (x.mesh, x.placements) for x in cell.parameters()}


def lazy_inline(fn: Callable[..., Any] | None = None, attrs: Any = None, policy: Any = None) -> Any:
    """A decorator that changes nothing: it shortens MindSpore's compilation."""
    return fn or lazy_inline


class _Phase(mp.Plan):
    """A Plan that also unpacks as MindSpore's pair: `phase, is_new = compile(...)`."""

    def __iter__(self) -> Iterator[Any]:
        return iter((self, True))


class Executor:
    """`_cell_graph_executor`."""

    def compile(
        self, obj: Callable[..., Any], *args: Any, phase: str = "", auto_parallel_mode: bool = False, **kwargs: Any
    ) -> mp.Plan:
        """The Plan of `obj(*args)` for rank `global_rank` of `device_num`. The context alone says what is parallel."""
        plan = plan_of(obj, lambda: args, **kwargs)
        plan.__class__ = _Phase
        return plan

    def __getattr__(self, name: str) -> Any:
        refuse(f"_cell_graph_executor.{name}")
