"""A dry run of an ordinary program, which collects the plans of the jitted functions that it calls."""

import os
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from mpipar._base.location import user_line
from mpipar._ir.context import call_mode, now
from mpipar._ir.graph import Value
from mpipar._ir.primitive import Op
from mpipar._partition.calls import move
from mpipar._report.overview import Traffic, traffic_table
from mpipar._report.plan import Plan
from mpipar._sharding.exchange import bytes_received
from mpipar._sharding.layout import replicated
from mpipar._tensor.tensor import Tensor, read
from mpipar._transforms.guards import tensor_signature
from mpipar._transforms.jit import Jitted
from mpipar._transforms.tracing import DryRun
from mpipar._transforms.trees import flatten

_TRACES = 2
"""Calls with one signature that are traced. The first may make state or gradients that the second finds."""

_PATIENCE, _REPEAT = 200_000, 1000
"""The script is stopped after this many primitives with nothing new. A repeated call or a read counts as `_REPEAT`."""

_MAX_PLANS = 8
"""Of one function. A script that goes on finding new signatures is repeating itself too."""


class _OnlyRepeats(BaseException):
    """Stops a program that shows nothing new. Its own `except Exception` does not catch this."""


class Rehearsal(DryRun):
    """Rank 0 of `ranks`. The program gets ones where it asks for data, and is stopped once it only repeats itself."""

    invents_data = True

    def __init__(self, ranks: int) -> None:
        super().__init__(ranks, 0)
        self.checkpoints = {}
        self.plans: dict[int, tuple[str, Plan]] = {}
        """A title and a plan, by fingerprint."""
        self.last_read = ""
        """The last line that asked for data."""
        self.was_stopped = False
        self._eager_traffic: Counter[Traffic] = Counter()
        self._results: dict[Any, list[Any]] = {}
        self._plan_counts: Counter[Jitted] = Counter()
        self._work_since_news, self._is_in_jit = 0, False

    def perform(self, program: Callable[[], object]) -> None:
        """Call `program` under this engine."""
        with self.recording(stage=None):
            try:
                program()
            except _OnlyRepeats:
                self.was_stopped = True

    def report(self) -> str:
        """The memory and collectives of each plan, and the collectives outside jit."""
        ranks = f"{self.grid.size} rank{'s' * (self.grid.size > 1)}"
        sections = [(f"{title}, on {ranks}", str(plan._overview)) for title, plan in self.plans.values()]
        if traffic := [entry._replace(times=times) for entry, times in self._eager_traffic.items()]:
            ending = "was stopped" if self.was_stopped else "ended"
            sections.append((f"Outside jit, until the script {ending}", traffic_table(traffic)))
        return "".join(f"== {title}\n\n{text}\n\n" for title, text in sections)

    def largest_plan(self) -> tuple[str, Plan]:
        """The plan with the longest schedule, and its title."""
        return max(self.plans.values(), key=lambda entry: len(entry[1]._compilation.events))

    def run(self, op: Op, operands: tuple[Value, ...], results: tuple[Value, ...], why: str) -> None:
        """Record the call and, outside jit, count its collective."""
        super().run(op, operands, results, why)
        if self._is_in_jit:
            return
        if op.leg is not None and op.communicates:
            most = max(bytes_received(op.leg, rank) for rank in op.leg.target.layout.grid.ranks)
            entry = Traffic(1, most, str(op.leg), why, now.where or user_line())
            if entry not in self._eager_traffic:
                self._work_since_news = 0
            self._eager_traffic[entry] += 1
        self._count_work(1)

    def call_jitted(self, jitted: Jitted, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Keep the plan of the call. A repeated call is not traced again, and gives the last results."""
        if self._is_in_jit:
            return super().call_jitted(jitted, args, kwargs)
        leaves: list[Any] = []
        structure = flatten((args, kwargs), leaves)
        signature = structure, call_mode(), *map(_leaf_signature, leaves)
        results = self._results.setdefault((jitted, signature), [])
        if len(results) < _TRACES:
            if self._plan_counts[jitted] < _MAX_PLANS:
                self._keep(jitted, jitted.plan(*args, **kwargs))
            self._is_in_jit = True
            try:
                results.append(super().call_jitted(jitted, args, kwargs))
            finally:
                self._is_in_jit = False
        self._count_work(_REPEAT)
        return results[-1]

    def invent_whole(self, tensor: Tensor, dst: int | None) -> Any:
        """Ones, after the gather that `numpy()` would need."""
        value = read(tensor)
        if value.type.ndim or not self._is_result(tensor):  # every rank has a scalar that comes from jit
            move(value, replicated(self.grid, tensor.ndim), "numpy() or item()")
        return self._ones(tensor.shape, tensor.dtype) if dst in (None, 0) else None

    def invent_block(self, tensor: Tensor) -> np.ndarray:
        """Ones."""
        return self._ones(tensor.local_shape, tensor.dtype)

    def _keep(self, jitted: Jitted, plan: Plan) -> None:
        fingerprint = plan._compilation.fingerprint()
        if fingerprint not in self.plans:
            self.plans[fingerprint] = f"{jitted._name}, called at {os.path.basename(user_line())}", plan
            self._plan_counts[jitted] += 1
            self._work_since_news = 0

    def _is_result(self, tensor: Tensor) -> bool:
        leaves: list[Any] = []
        flatten(list(self._results.values()), leaves)
        return any(leaf is tensor for leaf in leaves)

    def _ones(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        self.last_read = user_line()
        self._count_work(_REPEAT)
        return np.ones(shape, dtype) if np.prod(shape) < 1 << 24 else np.broadcast_to(np.ones((), dtype), shape)

    def _count_work(self, amount: int) -> None:
        self._work_since_news += amount
        if self._work_since_news > _PATIENCE:
            raise _OnlyRepeats


def _leaf_signature(leaf: Any) -> Any:
    """Calls whose arguments are equal in this are taken for repeats."""
    if isinstance(leaf, Tensor):
        return tensor_signature(leaf)
    if isinstance(leaf, np.ndarray):
        return leaf.shape, leaf.dtype
    return type(leaf), leaf if isinstance(leaf, Hashable) else None
