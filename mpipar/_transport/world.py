"""The calls that all ranks make together, numbered and tagged so that only equal calls pair up."""

import math
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from mpipar._base.digest import text_digest
from mpipar._base.errors import CommunicationError
from mpipar._base.location import user_frame, user_line
from mpipar._job.member import Member, Pending
from mpipar._job.status import State, Status
from mpipar._transport.groups import Groups
from mpipar._transport.requests import Comparison, Requests

_UNCOMPARED_CALLS = 512
"""Ranks compare their histories after this many calls at the latest, which bounds the journal."""

_INTERRUPT = "going on after an interrupt in the middle of a call; to stop on a signal, use mp.io.StopSignal"

_name_digest = lru_cache(maxsize=256)(text_digest)


class World(Member):
    """The ranks of the job.

    Every rank calls `begin` for every communicating call, even one in which it has no part. The tags of a call
    come from a hash of all calls so far, so messages pair up only between ranks that agree on the whole history.
    Ranks that do not agree wait, and the watchdog finds out why.
    """

    def __init__(self, comm: Any = None, timeout: float = math.inf) -> None:
        super().__init__(comm, timeout)
        self.tag_limit: int = self.MPI.COMM_WORLD.Get_attr(self.MPI.TAG_UB) or 32767
        self.groups = Groups(self, self.tag_limit)
        self.comparison_observers: list[Callable[[str, float, float], None]] = []
        """Get the name of each comparison between ranks, and the `perf_counter` at its start and stop."""
        self._entries, self._max_entries = self._journal.entries, _UNCOMPARED_CALLS

    def begin(self, digest: int, what: object, depth: int = 1) -> int:
        """Count one communicating call, which `str(what)` describes, and return the base of its tags.

        The user's line is looked for beyond `depth` callers.
        """
        self.history = history = hash((self.history, digest))
        frame = user_frame(depth + 1)
        self._entries.append((history, what, frame.f_code, frame.f_lasti) if frame else (history, what, None, 0))
        if len(self._entries) > self._max_entries:
            self._compare([])
        return history

    def extremes(self, numbers: Iterable[int], what: str) -> tuple[list[int], list[int]]:
        """The least and the greatest of each of `numbers` over all ranks. Also a barrier.

        `what` must be the same on all ranks up to its first colon, after which each may add its own details.
        """
        numbers = list(numbers)
        if self.size == 1:
            return numbers, numbers
        started, name = time.perf_counter(), what.partition(":")[0]
        self.begin(_name_digest(name) + len(numbers), what)
        extremes = self._compare(numbers)
        for observer in self.comparison_observers:
            observer(name, started, time.perf_counter())
        return extremes

    def share(self, item: Any, what: str) -> list[Any]:
        """Every rank's small Python `item`, such as a shape or an error. Tensors never travel this way."""
        if self.size == 1:
            return [item]
        self.extremes([], what)  # all have arrived, so the blocking call cannot hang or spin for long
        return self.comm.allgather(item)

    def exchange(
        self, receives: Sequence[tuple[np.ndarray, int]], sends: Sequence[tuple[np.ndarray, int]], what: str
    ) -> None:
        """Receive and send contiguous arrays, each with its peer. Those between two ranks pair up in order."""
        tag = self.begin(_name_digest(what), what) % self.tag_limit
        requests = [self.comm.Irecv(array.reshape(-1).view(np.uint8), peer, tag) for array, peer in receives]
        requests += [self.comm.Isend(array.reshape(-1).view(np.uint8), peer, tag) for array, peer in sends]
        self.wait(Requests(requests, [peer for _, peer in (*receives, *sends)]))

    def start_vote(self, yes: bool) -> Comparison:
        """Start finding out whether any rank says yes, as part of the call that has begun last."""
        vote = Comparison(self, [yes])
        self.in_flight[vote] = None
        return vote

    def any_voted(self, vote: Comparison) -> bool:
        """Wait for a vote, and give its result."""
        self.in_flight.pop(vote, None)
        return bool(self._finish(vote)[1][0])

    def abandon(self, error: BaseException) -> None:
        """Give up the latest call half way because of `error`. Ends the job unless every rank does the same."""
        if self.size == 1:
            return
        self.begin(hash(tuple(sorted(line for _, line in traceback.walk_tb(error.__traceback__)))), "giving up")
        self._compare([], self._failure(State.GAVE_UP, error, 1))
        for pending in list(self.in_flight):
            self.wait(pending)

    def finish_library_calls(self) -> None:
        """Before code that may block in MPI: other ranks' collectives may queue behind one that this rank owes them."""
        for pending in self._library_transfers():
            self.wait(pending)

    def note_interrupt(self) -> None:
        """Ranks stop at different places in a call, so their collectives would no longer pair up by order.

        A rank that has finished the call keeps its communicators. So this counts as a call, for the watchdog to see.
        """
        for pending in self._library_transfers():
            del self.in_flight[pending]
            self._interrupted.append(pending)
        self.groups.retire_channels()
        self.begin(_name_digest(_INTERRUPT), _INTERRUPT)

    def _library_transfers(self) -> list[Pending]:
        return [pending for pending in self.in_flight if getattr(pending, "may_call_library", False)]

    def _compare(self, numbers: list[int], status: Status | None = None) -> tuple[list[int], list[int]]:
        """The extremes of `numbers`, once all ranks have arrived with the same history."""
        if self.is_forked:
            raise CommunicationError(
                f"{user_line()} communicates in a forked child of rank {self.rank}, which has no place in the job; "
                "hand the child NumPy arrays, or start it with the 'spawn' method"
            )
        extremes = self._finish(Comparison(self, numbers), status)
        self._journal.forget()
        return extremes

    def _finish(self, comparison: Comparison, status: Status | None = None) -> tuple[list[int], list[int]]:
        self._wait(comparison, status)
        least, greatest = comparison.extremes()
        if least[0] != greatest[0]:
            self._watchdog.end_job(status or self._waiting())
        return least[1:], greatest[1:]

    def _on_fork(self) -> None:
        """With no room in the journal, the child's first call reaches `_compare`, which refuses it."""
        super()._on_fork()
        self._max_entries = 0
