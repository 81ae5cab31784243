"""L-BFGS. Ranks keep their blocks of the history, and all run the two-loop recursion on its inner products."""

import math
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from numbers import Integral, Real
from typing import Any

import numpy as np

from mpipar._base.digest import text_digest
from mpipar._base.errors import ArgumentError, TraceError
from mpipar._ir.context import now, setting
from mpipar._runtime.consensus import agree
from mpipar.optim._algorithms import require
from mpipar.optim._curvature import History, Point
from mpipar.optim._optimizer import Optimizer, Settings

_MAX_TRIALS = 50


class _SearchEnds(Exception):
    """Leaves SciPy's line search, which has no limit on evaluations."""


class LBFGS(Optimizer):
    """Limited-memory BFGS, with the arguments of `torch.optim.LBFGS`. Parameters are neither flattened nor gathered.

    Args:
        params: Parameters under any layouts, in one group.
        lr: The length of a step as a multiple of the quasi-Newton step, or the first that a line search tries.
        max_iter: The most iterations of one `step`.
        max_eval: `step` ends after this many calls of the closure; by default 5/4 of `max_iter`. A line search
            exceeds it until it has found a lower loss.
        tolerance_grad: `step` ends if no element of the gradient is larger.
        tolerance_change: `step` ends if the loss, or every element of the parameters, changes by less.
        history_size: How many pairs of a step and its change of the gradient are kept.
        line_search_fn: None, or `"strong_wolfe"` for SciPy's search.
        shard_over: A mesh axis over which state and update are split (ZeRO).
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
        *,
        shard_over: str | None = None,
    ) -> None:
        limits = {"max_iter": max_iter, "max_eval": max_eval, "history_size": history_size}
        tolerances = {"tolerance_grad": tolerance_grad, "tolerance_change": tolerance_change}
        super().__init__(params, {"lr": lr, "line_search_fn": line_search_fn} | limits | tolerances, shard_over)
        self._history = History(self.param_groups[0]["history_size"])

    def _add_groups(self, given: list[dict[str, Any]]) -> None:
        require(len(self.param_groups) + len(given) == 1, "LBFGS takes one group; put all the parameters into it")
        super()._add_groups(given)

    def check_group(self, group: Settings) -> None:
        """Refuse settings out of range."""
        for name, least in ("max_iter", 0), ("max_eval", 0), ("history_size", 1):
            is_valid = isinstance(group[name], Integral) and group[name] >= least
            is_default = name == "max_eval" and group[name] is None
            require(is_valid or is_default, f"{name} is a whole number of at least {least}, not {group[name]!r}")
        for name in "tolerance_grad", "tolerance_change":
            require(isinstance(group[name], Real), f"{name} is a number, not {group[name]!r}")
        search = group["line_search_fn"]
        require(search in (None, "strong_wolfe"), f"line_search_fn is None or 'strong_wolfe', not {search!r}")

    def state_names(self, group: Settings) -> list[str]:
        """Those of a `History`."""
        return History.state_names(group["history_size"])

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Iterate, and return the first loss. `closure` drops the gradients, calls `backward` and returns the loss."""
        if now.engine.records and now.engine.root is not now.engine:
            raise TraceError("LBFGS.step branches on the loss, so it cannot be called under jit; jit its closure")
        if not callable(closure):
            raise ArgumentError("LBFGS.step takes a function that calls zero_grad and backward, and returns the loss")
        group, history = self.param_groups[0], self._history
        settings = {name: x for name, x in group.items() if name != "params"}
        agree(text_digest(repr(settings)), "the settings of LBFGS", "pass the same ones on every rank")
        self.check_group(settings)
        require(settings["history_size"] == history.size, "history_size cannot change; make a new LBFGS")
        max_iter, max_eval, tolerance = settings["max_iter"], settings["max_eval"], settings["tolerance_change"]
        calls_left = (max_iter * 5 // 4 if max_eval is None else max_eval) - 1

        def evaluate(length: float) -> Point:
            nonlocal calls_left
            calls_left -= 1
            history.go(origin, direction, length)
            with setting(taping=True):
                return history.measure(closure(), settings, direction, length)

        with setting(taping=True):
            first = closure()
        history.attach({p: self._state_of(p, group) for p in group["params"] if p.requires_grad})
        point = history.measure(first, settings)
        for iteration in range(1, max_iter + 1):
            if point.is_stationary or point.loss == math.inf:
                break
            length = settings["lr"] * (1.0 if history.count else min(1.0, 1 / (point.norm or 1)))
            origin, (direction, slope) = history.position(), history.direction(point.gradient)
            start = point._replace(length=0.0, slope=slope)
            if not slope <= -tolerance:
                history.note_step(direction, length)  # PyTorch's next pair has this step too, though it is not taken
                break
            if settings["line_search_fn"]:
                point = _search(evaluate, start, length, calls_left)
                history.go(origin, direction, length := point.length)
            elif iteration < max_iter:
                point = evaluate(length)
            else:
                history.go(origin, direction, length)
            history.note_step(direction, length)
            if not length:
                history.forget()  # or the next step would fail in the same direction
            if not length or calls_left <= 0 or point.is_near or abs(point.loss - start.loss) < tolerance:
                break
        return first


def _search(evaluate: Callable[[float], Point], start: Point, length: float, calls: int) -> Point:
    """A point that meets the strong Wolfe conditions, or else the lowest that was seen, which may be `start`."""
    from scipy.optimize import line_search  # slow to import

    latest = best = start
    trials, shortest = 0, length

    def at(multiple: Any) -> Point:
        nonlocal latest, best, trials, shortest
        wanted = length * float(f"{multiple[0]:.6g}")  # so that hosts whose BLAS round differently try the same
        if wanted != latest.length:
            if trials >= (calls if best is not start else _MAX_TRIALS) or (trials and latest.is_near):
                raise _SearchEnds
            latest, trials, shortest = evaluate(wanted), trials + 1, min(shortest, wanted)
            best = latest if latest.loss < best.loss else best
        return latest

    def slope_at(multiple: Any) -> np.ndarray:
        return np.array([at(multiple).slope * length])

    with warnings.catch_warnings(), suppress(_SearchEnds):
        warnings.filterwarnings("ignore", "The line search algorithm|Rounding errors prevent the line search")
        while best is start and length:
            line = np.zeros(1), np.ones(1), np.array([start.slope * length]), start.loss
            if line_search(lambda x: at(x).loss, slope_at, *line)[-1] is not None:
                return latest
            length = shortest / 10  # SciPy gives up after a dozen trials, all of which may have overflowed
    return best
