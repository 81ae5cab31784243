"""Communicators for subsets of the ranks: those of mpipar's collectives, and those that `mesh.comm()` hands out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mpipar._base.errors import CommunicationError
from mpipar._base.location import user_line
from mpipar._job.member import Member
from mpipar._job.verdict import name_ranks
from mpipar._transport.requests import Requests


@dataclass
class Channel:
    """A communicator, with the tickets that have been issued for collectives on it and those that have been called."""

    comm: Any
    issued: int = 0
    served: int = 0


class Groups:
    """Makes each communicator once, since MPI has only about 2,000 to give."""

    def __init__(self, member: Member, tag_limit: int) -> None:
        self._member, self._tag_limit = member, tag_limit
        self._handshake_comm = member.comm.Dup()
        self._made: dict[tuple[tuple[int, ...], int | None], Channel] = {}

    def communicator(self, ranks: tuple[int, ...]) -> Any:
        """An mpi4py communicator of `ranks` for the program, all of which must ask."""

        def wait(requests: Requests) -> None:
            self._member.wait_for_group(requests, f"mesh.comm() of {name_ranks(ranks)}", user_line())

        return self._channel(ranks, None, hash(ranks), wait).comm

    def channel(self, ranks: tuple[int, ...], lane: int, tag: int) -> Channel:
        """One of several for `ranks`, all of which ask in the communicating call that has this tag."""
        return self._channel(ranks, lane, tag, self._member.wait)

    def retire_channels(self) -> None:
        """Make new ones when they are next needed. The old ones are not freed, since calls may be pending on them."""
        self._made = {(ranks, lane): channel for (ranks, lane), channel in self._made.items() if lane is None}

    def _channel(self, ranks: tuple[int, ...], lane: int | None, tag: int, wait: Callable[[Requests], None]) -> Channel:
        if (channel := self._made.get((ranks, lane))) is None:
            self._meet(ranks, hash((ranks, lane or 0, tag)) % self._tag_limit, wait)
            channel = self._made[ranks, lane] = Channel(self._create(ranks))
        return channel

    def _create(self, ranks: tuple[int, ...]) -> Any:
        comm = self._member.comm
        group = comm.group.Incl(ranks)
        try:
            return comm.Create_group(group)
        except self._member.MPI.Exception as error:
            raise CommunicationError(
                f"MPI has no communicators left after {len(self._made)} for mesh.comm() and collectives; "
                "use fewer sets of ranks, or set MPIPAR_COLLECTIVES=messages"
            ) from error
        finally:
            group.Free()

    def _meet(self, ranks: tuple[int, ...], tag: int, wait: Callable[[Requests], None]) -> None:
        """`Create_group` blocks where the watchdog cannot see it, so a barrier of empty messages comes first."""
        comm, place = self._handshake_comm, ranks.index(self._member.rank)
        for step in range((len(ranks) - 1).bit_length()):
            behind, ahead = (ranks[(place + way * 2**step) % len(ranks)] for way in (-1, 1))
            wait(Requests([comm.Irecv(bytearray(), behind, tag), comm.Isend(bytearray(), ahead, tag)], [behind, ahead]))
