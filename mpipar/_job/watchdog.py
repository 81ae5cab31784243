"""Finds out why a wait does not end, and ends the job with one message if it never will.

A healthy job pays nothing for it: only a rank that has waited for a while, or is on its way out, tells the others
where it is, and only such ranks listen.
"""

import signal
import time
from collections import deque
from contextlib import suppress
from typing import Any, NoReturn

from mpipar._job.abort import abort, flush, say
from mpipar._job.journal import Journal
from mpipar._job.status import State, Status, conflict
from mpipar._job.verdict import verdict

LOOK_SECONDS = 0.02
_ANSWER_SECONDS = 2.0
"""Ranks that take longer to answer an alarm are left out of the message."""
_EXIT_SECONDS = 5.0
"""After one rank has exited with an error code, the time for the others to do the same."""
_REPORT_SECONDS = 6.0
"""The time for the rank that reports to end the job, after which the others do."""
_REPORTED = "reported"


class Watchdog:
    """Exchanges statuses on a communicator of its own, and holds them against this rank's journal."""

    def __init__(self, comm: Any, journal: Journal) -> None:
        self._comm, self._journal = comm, journal
        self._rank, self._size = comm.rank, comm.size
        self._heard: dict[int, Status] = {}
        self._sends: list[Any] = []
        self._receives: deque[Any] = deque()
        self._is_reported = False

    def tell(self, message: Status | str) -> None:
        """Send every other rank a message, without waiting."""
        self._sends = [request for request in self._sends if not request.Test()]
        self._sends += [self._comm.isend(message, rank) for rank in range(self._size) if rank != self._rank]

    def look(self, mine: Status) -> None:
        """End the job if this rank is overdue, or what the others have said shows that it cannot go on."""
        self._listen()
        if mine.is_overdue or any(conflict(mine, s, self._journal.history_at(s.number)) for s in self._heard.values()):
            self.end_job(mine)

    def leave(self, mine: Status) -> None:
        """Wait until all ranks are leaving after the same calls. One that still works may take as long as it likes."""
        flush()
        self.tell(mine)
        began = time.monotonic()
        while True:
            self.look(mine)
            if sum(s.state is State.LEFT for s in self._heard.values()) == self._size - 1:
                break
            waited = time.monotonic() - began
            if mine.code and waited > _EXIT_SECONDS:
                self.end_job(mine)
            time.sleep(min(LOOK_SECONDS, 1e-4 + waited / 10))
        statuses = [mine, *self._heard.values()]
        if not self._rank and len({bool(s.code) for s in statuses}) > 1:
            say(verdict(statuses, self._size))
        self._finish()

    def end_job(self, mine: Status) -> NoReturn:
        """Have one rank say why, and abort."""
        self.inquire(mine, may_return=False)
        raise AssertionError

    def inquire(self, mine: Status, may_return: bool) -> None:
        """Raise the alarm, which every rank that hears it repeats. The lowest of them reports and aborts.

        With `may_return`, ranks that have all failed after the same calls report once and return, to exit in order.
        """
        with suppress(ValueError):  # only the main thread may
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        flush()
        mine = self._heard[self._rank] = mine._replace(journal=self._journal.calls())
        self.tell(mine)
        began = time.monotonic()
        while True:
            time.sleep(LOOK_SECONDS)
            self._listen()
            statuses = [s for _, s in sorted(self._heard.items()) if s.journal is not None]
            waited, is_complete = time.monotonic() - began, len(statuses) == self._size
            is_first = statuses[0] is mine and not self._is_reported
            is_orderly = {(s.state, s.at.history, bool(s.peers)) for s in statuses} == {
                (State.FAILED, mine.at.history, False)
            }
            if may_return and is_complete and is_orderly and not self._is_reported:
                if is_first:
                    say(verdict(self._heard.values(), self._size))
                return self._finish()
            if (is_first and (is_complete or waited > _ANSWER_SECONDS)) or waited > _ANSWER_SECONDS + _REPORT_SECONDS:
                if not self._is_reported:
                    self.tell(_REPORTED)
                    say(verdict(self._heard.values(), self._size))
                abort(next((s.code for s in statuses if s.code), 1))

    def _listen(self) -> None:
        # A probe that finds nothing may only have set the message moving, so it takes two to be sure.
        while message := self._comm.improbe() or self._comm.improbe():
            self._receives.append(message.irecv())
        while self._receives:
            has_arrived, message = self._receives[0].test()
            if not has_arrived:
                return
            self._receives.popleft()
            if message == _REPORTED:
                self._is_reported = True
            else:
                self._heard[message.rank] = message

    def _finish(self) -> None:
        """Every rank has heard the last word of every other, so nothing is left in flight for MPI to complain of."""
        for request in self._sends:
            request.Wait()
        self._heard.clear()
