"""This process's place in the job, and the waiting that all communication goes through."""

import math
import os
import time
import traceback
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import lru_cache
from typing import Any, NoReturn, Protocol, TypeVar

import numpy as np

from mpipar._base.digest import text_digest
from mpipar._base.errors import CommunicationError, MismatchError
from mpipar._base.location import user_frame, user_line
from mpipar._comm.abort import abort, say
from mpipar._comm.cpus import cpu_allowance, cpu_share, is_crowded
from mpipar._comm.journal import Journal, blame
from mpipar._comm.launcher import is_asked_to_be_alone
from mpipar._comm.startup import start_mpi
from mpipar._comm.status import Call, State, Status
from mpipar._comm.verdict import name_ranks, sides
from mpipar._comm.watchdog import LOOK_SECONDS, Watchdog

_SPIN_SECONDS = 0.5
_YIELD_SECONDS = 2e-3
"""With more ranks than cores, a waiting rank yields its core for this long instead of spinning. Then both nap."""
_NAP_SECONDS = 1e-4
_QUIET_SECONDS = 0.5
"""A shorter wait does not involve the watchdog."""
_LEAST_START_SECONDS = 30.0
_UNCOMPARED_CALLS = 512
"""Ranks compare their histories after this many calls at the latest, which bounds the journal."""
_CONTROL_WIDTH = 2
"""Every control message has one size, so that two which pair up by mistake are still a valid MPI call."""

Raised = TypeVar("Raised", bound=BaseException)

_name_digest = lru_cache(maxsize=256)(text_digest)


class Pending(Protocol):
    """Communication that has been started."""

    def test(self) -> bool:
        """Make progress, and say whether it is complete."""

    def peers(self) -> Collection[int]:
        """The ranks that it waits for."""


class World:
    """The ranks of the job, on a private communicator.

    Every rank calls `begin` for every communicating call, even one in which it has no part. The tags of a call
    come from a hash of all calls so far, so messages pair up only between ranks that agree on the whole history.
    Ranks that do not agree wait, and the watchdog finds out why.
    """

    started = False
    """Whether this process has made one."""

    def __init__(self, comm: Any = None, timeout: float = math.inf) -> None:
        start_seconds = max(timeout, _LEAST_START_SECONDS)
        MPI = self.MPI = start_mpi(comm is None, start_seconds)
        self.timeout, self.is_forked = timeout, False
        if comm is None:
            comm = MPI.COMM_SELF if is_asked_to_be_alone() else MPI.COMM_WORLD
        self.comm = self._duplicate(comm, start_seconds)
        World.started = True
        self.rank: int = self.comm.rank
        self.size: int = self.comm.size
        self.tag_limit: int = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 32767
        self.history = 0
        self.in_flight: dict[Pending, None] = {}
        self.comparison_observers: list[Callable[[str, float, float], None]] = []
        """Get the name of each comparison between ranks, and the `perf_counter` at its start and stop."""
        self._interrupted: list[Pending] = []
        self._groups: dict[tuple[int, ...], Any] = {}
        self._group_comm = self.comm.Dup()
        self._journal = Journal()
        self._entries, self._room = self._journal.entries, _UNCOMPARED_CALLS
        self._watchdog = Watchdog(self.comm.Dup(), self._journal)

        node = self.comm.Split_type(MPI.COMM_TYPE_SHARED)
        allowances = node.allgather(cpu_allowance())
        self.cpu_share, self.is_crowded = cpu_share(allowances[node.rank], allowances), is_crowded(allowances)
        node.Free()
        os.register_at_fork(after_in_child=self._on_fork)

    def begin(self, digest: int, what: object) -> int:
        """Count one communicating call, which `str(what)` describes, and return the base of its tags."""
        self.history = history = hash((self.history, digest))
        frame = user_frame()
        self._entries.append((history, what, frame.f_code, frame.f_lasti) if frame else (history, what, None, 0))
        if len(self._entries) > self._room:
            self._compare([])
        return history

    def progress(self) -> None:
        """Move all started transfers along without waiting."""
        for pending in self.in_flight:
            pending.test()

    def wait(self, pending: Pending) -> None:
        """Block until `pending` is complete, or end the job if it never will be."""
        self.in_flight.pop(pending, None)
        if not pending.test():
            self._wait(pending)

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

    def agree(self, digest: int, what: str, cure: str) -> None:
        """Raise on every rank unless all have the same `digest`."""
        least, greatest = self.extremes([digest], f"a check that ranks agree: {what}")
        if least != greatest:
            views = self.comm.allgather(Call(digest, what, user_line()))
            versions = {digest: f"version {n}" for n, digest in enumerate(dict.fromkeys(v.history for v in views), 1)}
            shown = sides(enumerate(v._replace(what=f"{versions[v.history]} of {v.what}") for v in views))
            raise MismatchError(f"ranks disagree on {views[0].what}; {cure}\n{shown}")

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
        self.wait(_Requests(requests, [peer for _, peer in (*receives, *sends)]))

    def first_error(self, error: Raised | None, what: str) -> Raised | None:
        """The `error` of the first rank that has one, for all ranks to raise. That rank keeps its traceback."""
        if not self.extremes([error is not None], what)[1][0]:
            return None
        errors = self.share(error, what)
        first = next(rank for rank, found in enumerate(errors) if found is not None)
        return error if first == self.rank else errors[first]

    def start_vote(self, yes: bool) -> "_Comparison":
        """Start finding out whether any rank says yes, as part of the call that has begun last."""
        vote = _Comparison(self, [yes])
        self.in_flight[vote] = None
        return vote

    def any_voted(self, vote: "_Comparison") -> bool:
        """Wait for a vote, and give its result."""
        self.in_flight.pop(vote, None)
        return bool(self._finish(vote)[1][0])

    def group(self, ranks: tuple[int, ...]) -> Any:
        """An mpi4py communicator of `ranks`, all of which must ask. Cached: MPI has only about 2,000 to give."""
        if ranks not in self._groups:
            comm, tag = self._group_comm, hash(ranks) % self.tag_limit
            others = [rank for rank in ranks if rank != self.rank]
            greetings = [call(bytearray(), rank, tag) for call in (comm.Irecv, comm.Isend) for rank in others]
            at = Call(self.history, f"mesh.comm() of {name_ranks(ranks)}", user_line())
            self._wait(_Requests(greetings, others * 2), Status(self.rank, State.GROUPS, self._journal.count, at))
            members = self.comm.group.Incl(ranks)
            try:
                self._groups[ranks] = self.comm.Create_group(members)
            except self.MPI.Exception as error:
                raise CommunicationError(
                    f"MPI has no communicators left after {len(self._groups)} for mesh.comm(); use fewer sets of ranks"
                ) from error
            finally:
                members.Free()
        return self._groups[ranks]

    def abandon(self, error: BaseException) -> None:
        """Give up the latest call half way because of `error`. Ends the job unless every rank does the same."""
        if self.size == 1:
            return
        self.begin(hash(tuple(sorted(line for _, line in traceback.walk_tb(error.__traceback__)))), "giving up")
        self._compare([], self._failure(State.GAVE_UP, error, 1))
        for pending in list(self.in_flight):
            self.wait(pending)

    def fail(self, error: BaseException, code: int) -> None:
        """Report an uncaught error once. Returns only if all ranks have failed and can exit in order."""
        unfinished = [*self.in_flight, *self._interrupted]
        status = self._failure(State.FAILED, error, code)
        self._watchdog.inquire(status._replace(peers=range(self.size) if unfinished else ()), may_return=True)

    def end_job(self, what: str, details: str) -> NoReturn:
        """End the job with one report of a failure, however many ranks have it."""
        at = Call(self.history, what, "")
        self._watchdog.end_job(Status(self.rank, State.FAILED, self._journal.count, at, code=1, trace=details))

    def leave(self, what: str, where: str, code: int) -> None:
        """Return once all ranks are leaving after the same calls, or end the job."""
        at = Call(self.history, what, where)
        self._watchdog.leave(Status(self.rank, State.LEFT, self._journal.count, at, code=code))

    def _wait(self, pending: Pending, status: Status | None = None) -> None:
        started, look, has_told = time.perf_counter(), _QUIET_SECONDS, False
        is_crowded, eager_seconds = self.is_crowded, _YIELD_SECONDS if self.is_crowded else _SPIN_SECONDS
        try:
            while not pending.test():
                if self.in_flight:
                    self.progress()
                waited = time.perf_counter() - started
                if waited > look:
                    status = (status or self._waiting())._replace(
                        peers=pending.peers(), waited=waited, is_overdue=waited > self.timeout
                    )
                    if not has_told:
                        self._watchdog.tell(status)
                    self._watchdog.look(status)
                    look, has_told = waited + LOOK_SECONDS, True
                elif waited > eager_seconds:
                    time.sleep(_NAP_SECONDS)
                elif is_crowded:
                    os.sched_yield()
        except BaseException:
            self._interrupted.append(pending)  # MPI may still write to its buffers
            raise

    def _compare(self, numbers: list[int], status: Status | None = None) -> tuple[list[int], list[int]]:
        """The extremes of `numbers`, once all ranks have arrived with the same history."""
        if self.is_forked:
            raise CommunicationError(
                f"{user_line()} communicates in a forked child of rank {self.rank}, which has no place in the job; "
                "hand the child NumPy arrays, or start it with the 'spawn' method"
            )
        extremes = self._finish(_Comparison(self, numbers), status)
        self._journal.forget()
        return extremes

    def _finish(self, comparison: "_Comparison", status: Status | None = None) -> tuple[list[int], list[int]]:
        self._wait(comparison, status)
        least, greatest = comparison.extremes()
        if least[0] != greatest[0]:
            self._watchdog.end_job(status or self._waiting())
        return least[1:], greatest[1:]

    def _waiting(self) -> Status:
        return Status(self.rank, State.WAITS, self._journal.count, self._journal.latest())

    def _failure(self, state: State, error: BaseException, code: int) -> Status:
        at = Call(self.history, "".join(traceback.format_exception_only(error)).strip(), blame(error))
        trace = "".join(traceback.format_exception(error))
        return Status(self.rank, state, self._journal.count, at, code=code, trace=trace)

    def _duplicate(self, comm: Any, limit: float) -> Any:
        """The first call that needs all ranks, for which there is no watchdog yet."""
        duplicate, request = comm.Idup()
        started = time.perf_counter()
        while not request.Test():
            time.sleep(_NAP_SECONDS)
            if time.perf_counter() - started > limit + min(comm.rank, 10):  # so that the first rank speaks for all
                say(
                    f"mpipar: timed out after {limit:.0f} s: rank {comm.rank} waits at {user_line()} for the others "
                    "to start mpipar. Call mp.init() on every rank, before anything that only some ranks do."
                )
                abort(1)
        return duplicate

    def _on_fork(self) -> None:
        self.is_forked, self._room = True, 0


class _Comparison:
    """An all-reduce that finds the extremes of the ranks' histories, and of `numbers`."""

    def __init__(self, world: World, numbers: list[int]) -> None:
        self._size, self._count = world.size, 1 + len(numbers)
        both = self._both = np.zeros((2, 1 + _CONTROL_WIDTH), np.int64)
        both[0, : self._count] = [world.history, *numbers]
        both[1] = ~both[0]
        self.test = world.comm.Iallreduce(world.MPI.IN_PLACE, both, world.MPI.MAX).Test

    def peers(self) -> range:
        return range(self._size)

    def extremes(self) -> tuple[list[int], list[int]]:
        return (~self._both[1, : self._count]).tolist(), self._both[0, : self._count].tolist()


class _Requests:
    def __init__(self, requests: Sequence[Any], peers: Sequence[int]) -> None:
        self._open = list(zip(requests, peers))

    def test(self) -> bool:
        self._open = [(request, peer) for request, peer in self._open if not request.Test()]
        return not self._open

    def peers(self) -> set[int]:
        return {peer for _, peer in self._open}
