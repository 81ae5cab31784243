"""This process's place in the job, and the waiting that all communication goes through."""

import os
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from types import TracebackType
from typing import Any, Protocol

import numpy as np

from mpipar._base.errors import MismatchError
from mpipar._base.location import user_line

_SPIN_SECONDS = 2e-3
_NAP_SECONDS = 1e-4


class Pending(Protocol):
    """Communication that has been started."""

    def test(self) -> bool:
        """Make progress, and say whether it is complete."""

    def peers(self) -> Iterable[int]:
        """The ranks that it involves."""


class World:
    """The ranks of the job, on a private communicator.

    Every rank calls `begin` for every communicating call, even one in which it has no part. The tags of a call
    come from a hash of all calls so far, so messages pair up only between ranks that agree on the whole history.
    """

    def __init__(self, comm: Any = None, timeout: float | None = None) -> None:
        from mpi4py import MPI

        self.MPI = MPI
        self.comm = (MPI.COMM_WORLD if comm is None else comm).Dup()
        self.rank: int = self.comm.rank
        self.size: int = self.comm.size
        self.timeout = timeout
        self.tag_limit: int = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 32767
        self.calls = self.history = 0
        self.in_flight: dict[Pending, None] = {}
        self._groups: dict[tuple[int, ...], Any] = {}

        node = self.comm.Split_type(MPI.COMM_TYPE_SHARED)
        self.node_rank: int = node.rank
        self.node_cores: list[frozenset[int]] = node.allgather(_allowed_cores())
        node.Free()
        self.is_crowded = len(self.node_cores) > len(frozenset().union(*self.node_cores))
        if comm is None and self.size > 1:
            sys.excepthook = self._abort_on_exception

    def begin(self, digest: int, what: object) -> int:
        """Count one communicating call, which `str(what)` describes, and return the base of its tags."""
        self.calls += 1
        self.history = hash((self.history, digest))
        return self.history

    def progress(self) -> None:
        """Move all started transfers along without waiting."""
        for pending in self.in_flight:
            pending.test()

    def wait(self, pending: Pending) -> None:
        """Block until `pending` is complete. With more ranks than cores, leave the core to a rank that can use it."""
        self.in_flight.pop(pending, None)
        if pending.test():
            return
        started = time.perf_counter()
        while not pending.test():
            if self.in_flight:
                self.progress()
            if time.perf_counter() - started > (_SPIN_SECONDS if self.is_crowded else 100 * _SPIN_SECONDS):
                time.sleep(_NAP_SECONDS)
            elif self.is_crowded:
                os.sched_yield()

    def extremes(self, numbers: Iterable[int], what: str) -> tuple[list[int], list[int]]:
        """The least and the greatest of each of `numbers` over all ranks. Also a barrier."""
        numbers = list(numbers)
        if self.size == 1:
            return numbers, numbers
        both = np.zeros((2, 1 + _CONTROL_WIDTH), np.int64)
        both[0, : 1 + len(numbers)] = [self.begin(len(numbers), what), *numbers]
        both[1] = ~both[0]
        self.wait(_Control(self, self.comm.Iallreduce(self.MPI.IN_PLACE, both, self.MPI.MAX)))
        greatest, least = both[0].tolist(), (~both[1]).tolist()
        if least[0] != greatest[0]:
            raise MismatchError(f"ranks have made different calls up to {what} at {user_line()}")
        return least[1 : 1 + len(numbers)], greatest[1 : 1 + len(numbers)]

    def agree(self, digest: int, what: str, cure: str) -> None:
        """Raise on every rank unless all have the same `digest`."""
        least, greatest = self.extremes([digest], what)
        if least != greatest:
            raise MismatchError(f"ranks disagree on {what} at {user_line()}; {cure}")

    def share(self, item: Any, what: str) -> list[Any]:
        """Every rank's small Python `item`, such as a shape or an error. Tensors never travel this way."""
        if self.size == 1:
            return [item]
        self.extremes([], what)  # all have arrived, so the blocking call cannot hang or spin for long
        return self.comm.allgather(item)

    def group(self, ranks: tuple[int, ...]) -> Any:
        """An mpi4py communicator of `ranks`, all of which must ask. Cached: MPI has only about 2,000 to give."""
        if ranks not in self._groups:
            self._groups[ranks] = self.comm.Create_group(self.comm.group.Incl(ranks))
        return self._groups[ranks]

    def _abort_on_exception(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        sys.stdout.flush()
        sys.stderr.write(f"rank {self.rank} of {self.size} failed:\n{''.join(traceback.format_exception(error))}")
        sys.stderr.flush()
        self.comm.Abort(1)


_CONTROL_WIDTH = 2
"""Every control message has one size, so that two which pair up by mistake are still a valid MPI call."""


class _Control:
    def __init__(self, world: World, request: Any) -> None:
        self.test: Callable[[], bool] = request.Test
        self._size = world.size

    def peers(self) -> range:
        return range(self._size)


def _allowed_cores() -> frozenset[int]:
    return frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))
