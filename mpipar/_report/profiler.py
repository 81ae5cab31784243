"""Times what every rank does, and brings the ranks' clocks together."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import numpy as np

from mpipar._base.errors import ArgumentError, TraceError
from mpipar._base.location import user_line
from mpipar._compiler.program import Call
from mpipar._ir.context import now
from mpipar._ir.primitive import Op
from mpipar._report.profile import Event, Profile, RankTimes, add_up, write_trace
from mpipar._runtime.consensus import from_one_rank
from mpipar._runtime.eager import EAGER
from mpipar._runtime.hooks import call_observers, eager_observers, hooked
from mpipar._transport.world import World

MAX_EVENTS = 1_000_000
"""The most events in a trace, shared out among the ranks. Later ones count only in the summary."""

_CLOCK_ROUNDS = 16
_WRITING = "the file of a profile"


@contextmanager
def profile(path: str | os.PathLike[str] | None = None, *, quiet: bool = False) -> Iterator[Profile]:
    """Time every kernel and transfer of a block, compiled or eager, on all ranks.

    When the block ends, rank 0 writes the trace and prints the summary.

    Args:
        path: Where to write one trace of all ranks, on one clock, for https://ui.perfetto.dev. None writes no file.
        quiet: Do not print the summary.

    Yields:
        The summary, which is filled in when the block ends.
    """
    result = Profile()
    if now.engine.records:
        if now.engine.root is not now.engine:
            raise TraceError(f"nothing runs while jit traces; move the profile at {user_line()} around the call")
        yield result
        return
    if eager_observers:
        raise ArgumentError(f"the profile at {user_line()} is inside another one; keep only one of them")
    world = EAGER.world
    if path is not None:  # a bad path fails before the work, not after it
        from_one_rank(0, lambda: _write(path, "a", lambda file: None), _WRITING)
    offsets = _clock_offsets(world)
    stopwatch = _Stopwatch(world, 0 if path is None else MAX_EVENTS // world.size)
    with stopwatch.running():
        yield result
    starts, times = zip(*world.share((stopwatch.start, stopwatch.times()), "the end of a profile"))
    result.ranks = list(times)
    if path is not None:
        events = world.comm.gather(stopwatch.kept) or []
        origins = offsets + min(np.array(starts) - offsets)
        from_one_rank(0, lambda: _write(path, "w", lambda file: write_trace(file, events, origins.tolist())), _WRITING)
    if world.rank == 0 and not quiet:
        part = f"the first {stopwatch.limit:,} events of each rank" if stopwatch.is_full else "trace"
        note = "" if path is None else f"\nOpen {os.fspath(path)} ({part}) at https://ui.perfetto.dev"
        print(f"{result}{note}", flush=True)


def _write(path: Any, mode: str, write: Callable[[Any], None]) -> None:
    try:
        with open(os.fspath(path), mode, encoding="utf-8") as file:
            write(file)
    except (OSError, TypeError) as error:
        raise ArgumentError(
            f"cannot write the trace: {error}; give profile a path in a folder that can be written"
        ) from None


def _clock_offsets(world: World) -> np.ndarray:
    """How far each rank's clock is ahead of rank 0's.

    No rank leaves a barrier before another has entered it, which bounds the difference from both sides. Ranks of one
    host share a clock, so zero is taken where the bounds allow it.
    """
    rounds = []
    for _ in range(_CLOCK_ROUNDS):
        entered = perf_counter()
        world.extremes([], "the start of a profile")
        rounds.append((entered, perf_counter()))
    entries, exits = np.array(world.share(rounds, "the start of a profile")).transpose(2, 0, 1)
    least, most = (entries - exits[0]).max(1), (exits - entries[0]).min(1)
    return np.where((least <= 0) & (most >= 0), 0.0, (least + most) / 2)


class _Stopwatch:
    """Collects one rank's events, of which it keeps the first `limit`."""

    def __init__(self, world: World, limit: int) -> None:
        self.limit, self.start, self._world = limit, perf_counter(), world
        self.kept: list[Event] = []
        self._recent: list[Event] = []
        self._sums = np.zeros(3)
        self._in_flight: dict[object, float] = {}

    @property
    def is_full(self) -> bool:
        return len(self.kept) == self.limit

    @contextmanager
    def running(self) -> Iterator[None]:
        """Observe all that the rank does in a block."""
        with (
            hooked(eager_observers, self._eager_call),
            hooked(call_observers, self._compiled_call),
            hooked(self._world.comparison_observers, self._comparison),
        ):
            yield

    def times(self) -> RankTimes:
        total = perf_counter() - self.start
        self._add_up()
        return RankTimes(total, *self._sums.tolist())

    def _compiled_call(self, call: Call, started: float, stopped: float, arrived: float | None) -> None:
        step, name = call.step, call.name
        if step.scope:
            name += f" ({step.scope.phase} {step.scope.piece})"
        if call.kind == "start":
            self._in_flight[step] = started
        if call.bucket is None:
            self._note("compute", started, stopped, name, step.origin.where)
            return
        self._note("exposed", started, stopped, f"{call.kind} {name}", step.origin.where)
        if call.kind == "wait":
            self._note("transfer", self._in_flight.pop(step), arrived or stopped, name, step.origin.where)

    def _eager_call(self, op: Op, started: float, stopped: float) -> None:
        state, name = ("exposed", op.params["leg"].kind) if op.communicates else ("compute", op.name)
        self._note(state, started, stopped, name, now.where or user_line())

    def _comparison(self, name: str, started: float, stopped: float) -> None:
        self._note("exposed", started, stopped, name, user_line())

    def _note(self, state: str, start: float, stop: float, name: str, where: str) -> None:
        self._recent.append(Event(state, start, stop, name, where))
        if len(self._recent) > 10_000 and not self._in_flight:
            self._add_up()

    def _add_up(self) -> None:
        self._sums += add_up(self._recent)
        self.kept += self._recent[: self.limit - len(self.kept)]
        self._recent = []
