"""Lets all ranks stop at the same step when any of them is signalled."""

import os
import signal
from contextlib import suppress
from types import FrameType

from mpipar._ir.context import now
from mpipar._runtime.session import session

_EARLY_SIGNAL = "MPIPAR_SIGUSR1_FILE"
"""Names a file that a job script creates before it sends SIGUSR1, so that a program still starting learns of it."""


class StopSignal:
    """From now on, catches signals that would end the process: SIGUSR1 and SIGTERM, unless others are given.

    Ask `received()` after each step, then save and leave. As a context manager it puts the old handlers back.
    """

    def __init__(self, *signals: int) -> None:
        self._caught = False
        self._handlers = {n: signal.signal(n, self._catch) for n in signals or (signal.SIGUSR1, signal.SIGTERM)}
        if now.engine.records:
            return
        try:
            session()
        except BaseException:
            self.__exit__()
            raise
        for number in self._handlers:  # some MPI libraries install handlers of their own when they start
            signal.signal(number, self._catch)
        if signal.SIGUSR1 in self._handlers:
            with suppress(KeyError, OSError):
                os.unlink(os.environ[_EARLY_SIGNAL])
                self._caught = True

    def _catch(self, number: int, frame: FrameType | None) -> None:
        self._caught = True

    def received(self) -> bool:
        """Whether any rank has been signalled. Every rank must ask, and all get the same answer."""
        return not now.engine.records and bool(session().world.extremes([self._caught], "a stop signal")[1][0])

    def __enter__(self) -> "StopSignal":
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
