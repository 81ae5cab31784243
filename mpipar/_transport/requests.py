"""Non-blocking MPI calls, in the form in which a rank waits for them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mpipar._job.member import Member

_CONTROL_WIDTH = 2
"""Every control message has one size, so that two which pair up by mistake are still a valid MPI call."""


class Comparison:
    """An all-reduce that finds the extremes of the ranks' histories, and of `numbers`."""

    def __init__(self, member: Member, numbers: list[int]) -> None:
        self._size, self._count = member.size, 1 + len(numbers)
        both = self._both = np.zeros((2, 1 + _CONTROL_WIDTH), np.int64)
        both[0, : self._count] = [member.history, *numbers]
        both[1] = ~both[0]
        self.test = member.comm.Iallreduce(member.MPI.IN_PLACE, both, member.MPI.MAX).Test

    def peers(self) -> range:
        """All ranks."""
        return range(self._size)

    def extremes(self) -> tuple[list[int], list[int]]:
        """The least and the greatest of each number, the history first."""
        return (~self._both[1, : self._count]).tolist(), self._both[0, : self._count].tolist()


class Requests:
    """Point-to-point requests, each with its peer."""

    def __init__(self, requests: Sequence[Any], peers: Sequence[int]) -> None:
        self._open = list(zip(requests, peers))

    def test(self) -> bool:
        """Whether all are complete."""
        self._open = [(request, peer) for request, peer in self._open if not request.Test()]
        return not self._open

    def peers(self) -> set[int]:
        """The peers of those that are not."""
        return {peer for _, peer in self._open}
