"""The rule on threads: one at a time traces, communicates or runs a plan that writes state."""

import threading

from mpipar._base.errors import CommunicationError
from mpipar._base.location import user_line
from mpipar._runtime.session import session


class _Turn:
    """A re-entrant lock that gives up after the job's time-out."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        if not self._lock.acquire(False):
            seconds = min(session().world.timeout, threading.TIMEOUT_MAX)
            if not self._lock.acquire(timeout=seconds):
                raise CommunicationError(
                    f"{user_line()} waited {seconds:.0f} s for another thread's jitted call; "
                    "a jitted function must not wait for a thread that calls mpipar"
                )

    def __exit__(self, *_: object) -> None:
        self._lock.release()


turn = _Turn()
