"""Runs an ordinary script as a dry run, and collects the plans of the jitted functions that it calls."""

import copy
import os
import runpy
import sys
from collections import Counter
from collections.abc import Hashable
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

import mpipar
from mpipar._base.location import user_line
from mpipar._ir.context import now
from mpipar._ir.graph import Value
from mpipar._ir.primitive import Op
from mpipar._partition.calls import move
from mpipar._report.overview import Traffic
from mpipar._report.plan import Plan
from mpipar._sharding.exchange import bytes_received
from mpipar._sharding.layout import replicated
from mpipar._tensor.tensor import Tensor, read
from mpipar._tools.overlay import writes_discarded
from mpipar._transforms.guards import tensor_signature
from mpipar._transforms.jit import Jitted
from mpipar._transforms.tracing import dry_run
from mpipar._transforms.trees import flatten
from mpipar.io._checkpoint import load
from mpipar.io._contents import Contents

_TRACES = 2
"""Calls with one signature that are traced. The first may make state or gradients that the second finds."""

_PATIENCE, _REPEAT = 200_000, 1000
"""The script is stopped after this many primitives with nothing new. A repeated call or a read counts as `_REPEAT`."""

_MAX_PLANS = 8
"""Of one function. A script that goes on finding new signatures is repeating itself too."""

_call, _numpy, _local = Jitted.__call__, Tensor.numpy, vars(Tensor)["local"].fget


class _Seen(BaseException):
    """The script only repeats itself. Its own `except Exception` does not catch this."""


class Rehearsal:
    """A script as rank 0 of `ranks`. It gets ones where it asks for data, and what it writes is thrown away."""

    def __init__(self, ranks: int) -> None:
        self.ranks = ranks
        self.plans: dict[int, tuple[str, Plan]] = {}
        """A title and a plan, by fingerprint."""
        self.eager: list[Traffic] = []
        """The collectives outside jit."""
        self.made_up = ""
        """The last line that asked for data."""
        self.was_stopped = False
        self._results: dict[Any, list[Any]] = {}
        self._plan_counts: Counter[Jitted] = Counter()
        self._known: set[Traffic] = set()
        self._saved: dict[str, dict[str, Any]] = {}
        self._idle, self._inside = 0, False

    def run(self, script: Path, arguments: list[str]) -> BaseException | None:
        """Run it, with its output on stderr, and give what it raised, if anything."""
        with ExitStack() as stack:
            stack.enter_context(dry_run(self.ranks))
            self._engine, self._record = now.engine, now.engine.run
            for change in (
                patch.object(now.engine, "run", self._primitive),
                patch.object(Jitted, "__call__", lambda jitted, /, *args, **kwargs: self._jitted(jitted, args, kwargs)),
                patch.object(Tensor, "numpy", lambda tensor, dst=None: self._whole(tensor, dst)),
                patch.object(Tensor, "local", property(self._block)),
                patch.multiple(mpipar, save=self._save, load=self._load),
                patch.object(sys, "argv", [str(script), *arguments]),
                patch.object(sys, "path", [str(script.resolve().parent), *sys.path]),
                redirect_stdout(sys.stderr),
                writes_discarded(),
            ):
                stack.enter_context(change)
            try:
                runpy.run_path(str(script), run_name="__main__")
            except _Seen:
                self.was_stopped = True
                print("\nStopped the script, which only repeats itself.")
            except SystemExit as leaving:
                return leaving.with_traceback(None) if leaving.code else None
            except Exception as error:
                return _from_script(error, script)
        return None

    def _jitted(self, jitted: Jitted, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if now.engine is not self._engine or self._inside:
            return _call(jitted, *args, **kwargs)
        leaves: list[Any] = []
        structure = flatten((args, kwargs), leaves)
        signature = structure, now.taping, now.stage, *map(_likeness, leaves)
        results = self._results.setdefault((jitted, signature), [])
        if len(results) == _TRACES:
            self._wait(_REPEAT)
            return results[-1]
        if self._plan_counts[jitted] < _MAX_PLANS:
            self._keep(jitted, jitted.plan(*args, **kwargs))
        with patch.object(self, "_inside", True):
            results.append(_call(jitted, *args, **kwargs))
        self._wait(_REPEAT)
        return results[-1]

    def _keep(self, jitted: Jitted, plan: Plan) -> None:
        fingerprint = plan._compilation.fingerprint()
        if fingerprint not in self.plans:
            self.plans[fingerprint] = f"{jitted._name}, called at {os.path.basename(user_line())}", plan
            self._plan_counts[jitted] += 1
            self._idle = 0

    def _primitive(self, op: Op, operands: tuple[Value, ...], results: tuple[Value, ...], why: str) -> None:
        self._record(op, operands, results, why)
        if self._inside:
            return
        if op.leg is not None and op.communicates:
            most = max(bytes_received(op.leg, rank) for rank in op.leg.target.layout.grid.ranks)
            self.eager.append(entry := Traffic(1, most, str(op.leg), why, now.where or user_line()))
            self._idle *= entry in self._known
            self._known.add(entry)
        self._wait(1)

    def _whole(self, tensor: Tensor, dst: int | None) -> Any:
        if now.engine is not self._engine:
            return _numpy(tensor, dst)
        value = read(tensor)
        if value.type.ndim or not self._is_result(tensor):  # every rank has a scalar that comes from jit
            move(value, replicated(now.engine.grid, tensor.ndim), "numpy() or item()")
        return self._ones(tensor.shape, tensor.dtype) if dst in (None, 0) else None

    def _is_result(self, tensor: Tensor) -> bool:
        leaves: list[Any] = []
        flatten(list(self._results.values()), leaves)
        return any(leaf is tensor for leaf in leaves)

    def _block(self, tensor: Tensor) -> np.ndarray:
        return self._ones(tensor.local_shape, tensor.dtype) if now.engine is self._engine else _local(tensor)

    def _ones(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        self.made_up = user_line()
        self._wait(_REPEAT)
        return np.ones(shape, dtype) if np.prod(shape) < 1 << 24 else np.broadcast_to(np.ones((), dtype), shape)

    def _save(self, path: Any, state: Any, *args: Any, **kwargs: Any) -> None:
        """There is no data to write, but the script may want to load its checkpoint again."""
        self._saved[os.path.abspath(path)] = copy.deepcopy(Contents(state, None).values)

    def _load(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        values = self._saved.get(os.path.abspath(path))
        return load(path, *args, **kwargs) if values is None else values

    def _wait(self, amount: int) -> None:
        self._idle += amount
        if self._idle > _PATIENCE:
            raise _Seen


def _likeness(leaf: Any) -> Any:
    """Calls whose arguments are equal in this are taken for repeats."""
    if isinstance(leaf, Tensor):
        return tensor_signature(leaf)
    if isinstance(leaf, np.ndarray):
        return leaf.shape, leaf.dtype
    return type(leaf), leaf if isinstance(leaf, Hashable) else None


def _from_script(error: Exception, script: Path) -> Exception:
    """`error`, without the frames that led up to the script."""
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_code.co_filename != str(script):
        trace = trace.tb_next
    return error.with_traceback(trace)
