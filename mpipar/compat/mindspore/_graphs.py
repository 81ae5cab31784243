"""Graph mode: the outermost call is compiled as one plan."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import mpipar as mp
from mpipar.compat._foreign import refuse, retyped
from mpipar.compat.mindspore._settings import GRAPH_MODE, Settings, device_num
from mpipar.compat.mindspore._tensor import Tensor


class Graph:
    """A function that is compiled in graph mode, or `always`, unless it is called by another that is."""

    _tracing = False

    def __init__(self, function: Callable[..., Any], name: str, always: bool = False) -> None:
        self._function, self._name, self._always = function, name, always
        self._unsaved = False

        def traced(settings: Any, /, *args: Any, **kwargs: Any) -> Any:
            """`settings` is an argument so that a change of them makes a new trace."""
            outer, Graph._tracing, self._unsaved = Graph._tracing, True, True
            try:
                return function(*args, **kwargs)
            finally:
                Graph._tracing = outer

        traced.__name__ = name
        self._jitted = mp.jit(traced)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the function."""
        if Graph._tracing or not (self._always or Settings.general.mode == GRAPH_MODE):
            return retyped(Tensor, self._function(*args, **kwargs))
        result = self._jitted(Settings.parallel, *args, **kwargs)
        if self._unsaved and Settings.general.save_graphs:
            with suppress(mp.TraceError):  # inside mp.jit it has no plan of its own
                self.plan(*args, **kwargs)
        return retyped(Tensor, result)

    def plan(self, *args: Any, **kwargs: Any) -> mp.Plan:
        """The plan of a call, which is also written out under `save_graphs`."""
        plan = self._jitted.plan(Settings.parallel, *args, **kwargs)
        if Settings.general.save_graphs:
            folder = Path(Settings.general.save_graphs_path, f"rank_{plan.rank}")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{self._name}.txt").write_text(f"{plan}\n")
            (folder / f"{self._name}.c").write_text("\n".join(k.source for k in plan.kernels if k.source))
            self._unsaved = False
        return plan


def jit(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, compiled in any mode."""
    graph = Graph(fn, getattr(fn, "__name__", type(fn).__name__), always=True)
    return lambda *args, **kwargs: graph(*args, **kwargs)  # a function, so that it can be a method


class Executor:
    """`_cell_graph_executor`."""

    def compile(self, obj: Callable[..., Any], *args: Any, phase: str = "predict", **kwargs: Any) -> mp.Plan:
        """The Plan of `obj(*args)` for rank `global_rank` of `device_num`, whatever ranks there are. Nothing runs."""
        with mp.dry_run(device_num(), Settings.parallel.global_rank):
            return Graph(obj, type(obj).__name__).plan(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        refuse(f"_cell_graph_executor.{name}")
