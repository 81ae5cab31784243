"""Writes the one message with which a job ends, from what its ranks have said."""

import itertools
import linecache
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

from mpipar._job.status import Call, State, Status

Key = TypeVar("Key", bound=Hashable)

_SHOWN = 6
"""Sides of a disagreement, or runs of ranks, after which a message stops listing."""

_SAME_CALLS = (
    "Every rank must make every call, in the same order: none may be under `if mp.rank() == ...`, or in a loop\n"
    "whose length depends on the rank. To give one rank a value, call x.numpy(dst=0) on all."
)
_SAME_VALUES = (
    "The calls look alike, but the tensors are different ones, or come from numbers that differ between ranks.\n"
    "Make the same calls on the same tensors everywhere, and bring in what differs by rank with mp.from_local."
)
_SAME_TYPES = "Shapes, dtypes, meshes and placements must be the same on every rank."


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 3`, or `ranks 0-2, 5`."""
    ordered = sorted(ranks)
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ordered), lambda p: p[1] - p[0])]
    words = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    more = f" and {sum(map(len, runs[_SHOWN:]))} more" if runs[_SHOWN:] else ""
    return f"rank{'s' * (len(ordered) > 1)} {', '.join(words[:_SHOWN])}{more}"


def sides(views: Iterable[tuple[int, Call]]) -> str:
    """Lines that show what each rank does and where, with ranks that do the same together."""
    groups = _grouped(views)
    lines = [f"  {name_ranks(ranks)}: {call.what}{_place(call.where)}" for call, ranks in groups[:_SHOWN]]
    if groups[_SHOWN:]:
        lines.append(f"  {name_ranks(rank for _, ranks in groups[_SHOWN:] for rank in ranks)}: others still")
    return "\n".join(lines)


def verdict(heard: Iterable[Status], size: int) -> str:
    """The cause that explains the most, from the latest that each rank has said."""
    statuses = sorted(heard, key=lambda s: s.rank)
    present = [s for s in statuses if s.journal is not None or s.state is State.LEFT]
    past = [s._replace(journal={s.number: s.at}) for s in statuses if s.journal is None and s.state is State.WAITS]
    cause = _error(present, size) or _exit(present, size) or _disagreement(present + past) or _stall(present, size)
    return f"mpipar: {cause}"


def _error(statuses: Sequence[Status], size: int) -> str | None:
    failed = [s for s in statuses if s.trace]
    if not failed:
        return None
    first = failed[0]
    alike = [s.rank for s in failed if s.at[1:] == first.at[1:]]
    who = f"all {size} ranks" if len(alike) == size else f"{name_ranks(alike)} of {size}"
    how = " in the middle of a call that the others cannot finish" * (first.state is State.GAVE_UP)
    return f"{who} failed{how}:\n{first.trace.rstrip()}" + _others(statuses, alike)


def _exit(statuses: Sequence[Status], size: int) -> str | None:
    leavers = [s for s in statuses if s.code]
    if not leavers:
        return None
    ranks = [s.rank for s in leavers]
    return f"{name_ranks(ranks)} of {size} exited without the others:\n{_now(leavers)}" + _others(statuses, ranks)


def _disagreement(statuses: Sequence[Status]) -> str | None:
    journals = {s.rank: dict(s.journal or {}) for s in statuses}
    calls = {call for journal in journals.values() for call in journal.values()}
    for s in statuses:
        if s.state is State.LEFT or (s.state is State.GROUPS and not any(s.is_overdue for s in statuses)):
            journals[s.rank][s.number + 1] = s.at._replace(history=s.state.value)
    for number in sorted({number for journal in journals.values() for number in journal}):
        views = [(rank, journal[number]) for rank, journal in journals.items() if number in journal]
        if len({call.history for _, call in views}) > 1:
            whats, wheres = {call.what for _, call in views}, {call.where for _, call in views}
            is_one_call = len(wheres) == 1 and calls.issuperset(call for _, call in views)
            cure = _SAME_VALUES if len(whats) == 1 else _SAME_TYPES if is_one_call else _SAME_CALLS
            return f"ranks disagree on what to do next (communicating call {number}):\n{sides(views)}\n{cure}"
    return None


def _stall(statuses: Sequence[Status], size: int) -> str:
    waiting = {s.rank: s for s in statuses if s.peers}
    late = [s for s in statuses if s.is_overdue] or list(waiting.values())
    silent = set(range(size)).difference(s.rank for s in statuses)
    reached, fresh = set[int](), {s.rank for s in late}
    while fresh:
        reached |= fresh
        fresh = {peer for rank in fresh & waiting.keys() for peer in waiting[rank].peers} - reached

    def waits(s: Status) -> Call:
        absent = [
            p for p in s.peers if p not in waiting or (waiting[p].number, waiting[p].state) != (s.number, s.state)
        ]
        return Call(0, f"waiting for {name_ranks(absent or s.peers)} in {s.at.what}", s.at.where)

    stalled = reached & silent
    cause = (
        f"No answer from {name_ranks(stalled)}: still computing, or blocked outside mpipar."
        if stalled
        else "All of them answer, so the network may be slow or down."
    )
    return (
        f"timed out after {max((s.waited for s in late), default=0):.0f} s:\n"
        f"{sides((s.rank, waits(s)) for s in waiting.values())}\n"
        f"{cause} If that is expected, raise mp.init(timeout=) or MPIPAR_TIMEOUT."
    )


def _others(statuses: Sequence[Status], shown: Sequence[int]) -> str:
    others = [s for s in statuses if s.rank not in shown]
    return f"\nMeanwhile:\n{_now(others)}" if others else ""


def _now(statuses: Iterable[Status]) -> str:
    waits = State.WAITS, State.GROUPS
    return sides((s.rank, Call(0, "waiting in " * (s.state in waits) + s.at.what, s.at.where)) for s in statuses)


def _grouped(views: Iterable[tuple[int, Key]]) -> list[tuple[Key, list[int]]]:
    groups: dict[Key, list[int]] = {}
    for rank, key in views:
        groups.setdefault(key, []).append(rank)
    return list(groups.items())


def _place(where: str) -> str:
    file, _, line = where.rpartition(":")
    source = linecache.getline(file, int(line)).strip() if line.isdecimal() else ""
    return (f"\n      at {where}" if where else "") + (f": {source}" if source else "")
