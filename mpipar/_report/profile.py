"""Measured time: its summary, and the trace that Perfetto reads."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TextIO

from mpipar._report.text import duration, table


class Event(NamedTuple):
    """A time in which a rank is in one `state`: `compute`, `exposed`, or `transfer`, which overlaps the others."""

    state: str
    start: float
    stop: float
    name: str
    where: str


class RankTimes(NamedTuple):
    """Where one rank's seconds went."""

    total: float
    compute: float
    hidden: float
    """The part of `compute` during which a transfer was under way."""
    exposed: float
    """Starting transfers, and waiting for them or for other ranks."""

    @property
    def other(self) -> float:
        """Python, tracing, compiling and reading data."""
        return max(0.0, self.total - self.compute - self.exposed)


class Profile:
    """What `mp.profile` measured. It is filled in, alike on all ranks, when the block ends; `str` gives a table.

    Attributes:
        ranks: For each rank, the seconds in `total`, in `compute`, in `hidden` and in `exposed` communication, and
            in `other` work.
    """

    def __init__(self) -> None:
        self.ranks: list[RankTimes] = []

    @property
    def slowest_rank(self) -> int:
        """The rank that spent the longest on its own work, and that the others therefore wait for."""
        return max(range(len(self.ranks)), key=self._own_work, default=0)

    def _own_work(self, rank: int) -> float:
        return self.ranks[rank].total - self.ranks[rank].exposed

    def __str__(self) -> str:
        if not self.ranks:
            return "Nothing has been measured."
        shown = sorted({*range(min(len(self.ranks), 16)), self.slowest_rank})
        columns = "total", "compute", "hidden", "exposed", "other"
        rows = [[str(rank), *(duration(getattr(self.ranks[rank], name)) for name in columns)] for rank in shown]
        lines = [table([["rank", "total", "compute", "hidden comm.", "exposed comm.", "other"], *rows], ">" * 6)]
        if len(self.ranks) > 1:
            work = sorted(map(self._own_work, range(len(self.ranks))))
            lines.append(
                f"Slowest rank: {self.slowest_rank}, with {duration(work[-1])} of its own work; "
                f"the median is {duration(work[(len(work) - 1) // 2])}."
            )
        return "\n".join(lines)


def add_up(events: Sequence[Event]) -> tuple[float, float, float]:
    """The seconds of compute, of hidden communication and of exposed communication."""
    edges = [edge for e in events for edge in ((e.start, e.state, 1), (e.stop, e.state, -1))]
    depth = dict.fromkeys(("compute", "exposed", "transfer"), 0)
    compute = hidden = exposed = 0.0
    for (time, state, change), (until, _, _) in itertools.pairwise(sorted(edges)):
        depth[state] += change
        if depth["exposed"] > 0:
            exposed += until - time
        elif depth["compute"] > 0:
            compute += until - time
            hidden += (until - time) * (depth["transfer"] > 0)
    return compute, hidden, exposed


def write_trace(file: TextIO, events: Sequence[Sequence[Event]], origins: Sequence[float]) -> None:
    """Write each rank's events in the Trace Event format, with the time at its `origin` as zero."""
    records = (record for rank in range(len(events)) for record in _records(rank, events[rank], origins[rank]))
    file.write('{"displayTimeUnit": "ms", "traceEvents": [')
    for number, record in enumerate(records):
        file.write((",\n" if number else "\n") + json.dumps(record, separators=(",", ":")))
    file.write("\n]}\n")


def _records(rank: int, events: Sequence[Event], origin: float) -> Iterator[dict[str, Any]]:
    """Slices on one track must nest, so transfers that overlap each other get a track each."""
    free_from: list[float] = []
    for event in sorted(events, key=lambda event: (event.start, -event.stop)):
        track = 0
        if event.state == "transfer":
            track = 1 + next((lane for lane, time in enumerate(free_from) if time <= event.start), len(free_from))
            free_from[track - 1 : track] = [event.stop]
        start, stop = (round((time - origin) * 1e6, 3) for time in (event.start, event.stop))
        place = {"ph": "X", "pid": rank, "tid": track, "ts": start, "dur": round(stop - start, 3)}
        yield place | {"name": event.name, "cat": event.state, "args": {"where": event.where}}
    yield {"ph": "M", "pid": rank, "name": "process_name", "args": {"name": f"rank {rank}"}}
    yield {"ph": "M", "pid": rank, "name": "process_sort_index", "args": {"sort_index": rank}}
    for track, name in enumerate(["work", *["transfers"] * len(free_from)]):
        yield {"ph": "M", "pid": rank, "tid": track, "name": "thread_name", "args": {"name": name}}
