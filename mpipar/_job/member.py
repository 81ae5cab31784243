"""A rank as a member of its job: how it waits, fails and leaves, so that no other rank waits for ever."""

import os
import time
import traceback
from collections.abc import Collection
from typing import Any, NoReturn, Protocol

from mpipar._job.cpus import cpu_allowance, cpu_share, is_crowded
from mpipar._job.journal import Journal, blame
from mpipar._job.startup import join_job
from mpipar._job.status import Call, State, Status
from mpipar._job.watchdog import LOOK_SECONDS, Watchdog

_SPIN_SECONDS = 0.5
_YIELD_SECONDS = 2e-3
"""With more ranks than cores, a waiting rank yields its core for this long instead of spinning. Then both nap."""
_NAP_SECONDS = 1e-4
_QUIET_SECONDS = 0.5
"""A shorter wait does not involve the watchdog."""


class Pending(Protocol):
    """Communication that has been started."""

    def test(self) -> bool:
        """Make progress, and say whether it is complete."""

    def peers(self) -> Collection[int]:
        """The ranks that it waits for."""


class Member:
    """This process in the job, on a private communicator. Every wait goes through it, under the watchdog."""

    started = False
    """Whether this process has joined a job."""

    def __init__(self, comm: Any, timeout: float) -> None:
        self.MPI, self.comm = join_job(comm, timeout)
        Member.started = True
        self.timeout, self.is_forked = timeout, False
        self.rank: int = self.comm.rank
        self.size: int = self.comm.size
        self.history = 0
        """A hash of all communicating calls so far."""
        self.in_flight: dict[Pending, None] = {}
        self._interrupted: list[Pending] = []
        self._journal = Journal()
        self._watchdog = Watchdog(self.comm.Dup(), self._journal)

        node = self.comm.Split_type(self.MPI.COMM_TYPE_SHARED)
        ranks, allowances = zip(*node.allgather((self.rank, cpu_allowance())))
        self.host: int = min(ranks)
        """The lowest of the ranks that share memory with this one."""
        self.cpu_share, self.is_crowded = cpu_share(allowances[node.rank], allowances), is_crowded(allowances)
        node.Free()
        os.register_at_fork(after_in_child=self._on_fork)

    def progress(self) -> None:
        """Move all started transfers along without waiting."""
        for pending in self.in_flight:
            pending.test()

    def wait(self, pending: Pending) -> None:
        """Block until `pending` is complete, or end the job if it never will be."""
        self.in_flight.pop(pending, None)
        if not pending.test():
            self._wait(pending)

    def wait_for_group(self, pending: Pending, what: str, where: str) -> None:
        """As `wait`, for a call that only some ranks make, and that is therefore not in the history."""
        self._wait(pending, Status(self.rank, State.GROUPS, self._journal.count, Call(self.history, what, where)))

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

    def _waiting(self) -> Status:
        return Status(self.rank, State.WAITS, self._journal.count, self._journal.latest())

    def _failure(self, state: State, error: BaseException, code: int) -> Status:
        at = Call(self.history, "".join(traceback.format_exception_only(error)).strip(), blame(error))
        trace = "".join(traceback.format_exception(error))
        return Status(self.rank, state, self._journal.count, at, code=code, trace=trace)

    def _on_fork(self) -> None:
        self.is_forked = True
