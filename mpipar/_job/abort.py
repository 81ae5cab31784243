"""Ends the whole job, without losing its last words."""

import fcntl
import os
import struct
import sys
import termios
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from mpipar._job.launcher import ask_for_abort, can_ask_for_abort, running_mpi

_DRAIN_SECONDS = 2.0
_FORWARD_SECONDS = 0.2

before_last_words: list[Callable[[], object]] = []
"""For whoever has redirected stderr, to put it back."""


def flush() -> None:
    """Write out what the program has printed, which an abort would drop."""
    for stream in sys.stdout, sys.stderr:
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()


def say(text: str) -> None:
    """Write to the process's stderr, in one piece."""
    # The pytest plugin has a list of its own, because it must not import this package.
    for steps in before_last_words, getattr(sys.modules.get("_mpipar_pytest"), "before_last_words", []):
        while steps:
            steps.pop()()
    flush()
    with suppress(OSError), open(2, "wb", closefd=False) as stderr:
        stderr.write(f"\n{text}\n".encode(errors="replace"))


def abort(code: int) -> NoReturn:
    """Have the launcher kill every rank. It drops output that it has not passed on, so it gets time for that."""
    deadline = time.monotonic() + _DRAIN_SECONDS
    while (_unread(1) or _unread(2)) and time.monotonic() < deadline:
        time.sleep(0.01)
    time.sleep(_FORWARD_SECONDS)
    if MPI := running_mpi():
        MPI.COMM_WORLD.Abort(code)
    if can_ask_for_abort():
        ask_for_abort(code)
        time.sleep(_DRAIN_SECONDS)
    os._exit(code)


def _unread(descriptor: int) -> int:
    try:
        return struct.unpack("i", fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))[0]
    except OSError:
        return 0
