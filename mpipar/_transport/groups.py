"""Communicators for subsets of the ranks, which `mesh.comm()` hands to programs."""

from typing import Any

from mpipar._base.errors import CommunicationError
from mpipar._base.location import user_line
from mpipar._job.member import Member
from mpipar._job.verdict import name_ranks
from mpipar._transport.requests import Requests


class Groups:
    """Makes each communicator once, since MPI has only about 2,000 to give."""

    def __init__(self, member: Member, tag_limit: int) -> None:
        self._member, self._tag_limit = member, tag_limit
        self._handshake_comm = member.comm.Dup()
        self._made: dict[tuple[int, ...], Any] = {}

    def communicator(self, ranks: tuple[int, ...]) -> Any:
        """An mpi4py communicator of `ranks`, all of which must ask."""
        if ranks not in self._made:
            self._wait_for_all(ranks)
            comm = self._member.comm
            group = comm.group.Incl(ranks)
            try:
                self._made[ranks] = comm.Create_group(group)
            except self._member.MPI.Exception as error:
                raise CommunicationError(
                    f"MPI has no communicators left after {len(self._made)} for mesh.comm(); use fewer sets of ranks"
                ) from error
            finally:
                group.Free()
        return self._made[ranks]

    def _wait_for_all(self, ranks: tuple[int, ...]) -> None:
        """`Create_group` blocks where the watchdog cannot see it, so the ranks first exchange empty messages."""
        comm, tag = self._handshake_comm, hash(ranks) % self._tag_limit
        others = [rank for rank in ranks if rank != self._member.rank]
        requests = [call(bytearray(), rank, tag) for call in (comm.Irecv, comm.Isend) for rank in others]
        self._member.wait_for_group(Requests(requests, others * 2), f"mesh.comm() of {name_ranks(ranks)}", user_line())
