"""Calls MPI's own non-blocking collectives, and makes up for their lack of tags.

They pair up by their order on a communicator. So each takes a ticket when its transfer starts, which all ranks do in
one order, and waits for its turn. It also waits until the members have compared their transfers' tags. If those differ
it is never called, and the watchdog finds out why, as it does for messages that do not pair up.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mpipar._sharding.hops import Hop, Spans
from mpipar._transport.groups import Channel
from mpipar._transport.places import Round
from mpipar._transport.world import World

_COMPARISONS = -1
"""The lane of a group's comparisons. Each round has its own, so that the rounds of different transfers overlap."""


class _Agreement:
    """Finds out whether the members of a group are in the same transfer."""

    def __init__(self, MPI: Any, comm: Any, tag: int) -> None:
        self._bounds = np.array([tag % 2**62, -(tag % 2**62)])
        self._request = comm.Iallreduce(MPI.IN_PLACE, self._bounds, MPI.MAX)

    def holds(self) -> bool:
        return self._request.Test() and self._bounds[0] == -self._bounds[1]


class _Call:
    """An all-gather or an all-to-all of bytes. The member's own piece is left out, or is in place already."""

    def __init__(self, MPI: Any, hop: Hop, source: np.ndarray, target: np.ndarray) -> None:
        def described(array: np.ndarray, spans: Spans) -> list[Any]:
            sizes = spans.sizes * (hop.is_gather | (np.arange(len(hop.ranks)) != hop.place))
            return [
                array.view(np.uint8),
                ((sizes * array.itemsize).tolist(), (spans.starts * array.itemsize).tolist()),
                MPI.BYTE,
            ]

        self.ranks: tuple[int, ...] = tuple(hop.ranks.tolist())
        self._name, sent = hop.call, MPI.IN_PLACE if hop.is_gather else described(source, hop.sends)
        filled = target[: hop.receives.sizes.sum()].view(np.uint8)
        self._arguments = sent, filled if hop.call == "Iallgather" else described(target, hop.receives)
        self._request: Any = None

    def queue(self, channel: Channel, agreement: _Agreement) -> None:
        self._channel, self._agreement, self._ticket, self._request = channel, agreement, channel.issued, None
        channel.issued += 1

    def test(self) -> bool:
        if self._request is None:
            if self._channel.served != self._ticket or not self._agreement.holds():
                return False
            self._request = getattr(self._channel.comm, self._name)(*self._arguments)
            self._channel.served += 1
        return self._request.Test()


class LibraryCalls:
    """The collectives of a transfer's rounds, bound to its arrays."""

    def __init__(self, world: World, rounds: Sequence[Round], arrays: list[np.ndarray]) -> None:
        self._world = world
        self._rounds = [
            [_Call(world.MPI, hop, *(place.region()(arrays) for place in places)) for hop, *places in plan.collectives]
            for plan in rounds
        ]

    def start(self, tag: int) -> None:
        """Take the tickets. The first transfer of a group waits here for its members, to make their communicators."""
        # A ticket that is never used would hold up its channel, so none is taken while making a channel can still fail.
        channel = self._world.groups.channel
        calls = [(x, channel(x.ranks, number, tag)) for number, some in enumerate(self._rounds) for x in some]
        comms = {call.ranks: channel(call.ranks, _COMPARISONS, tag).comm for call, _ in calls}
        agreements = {ranks: _Agreement(self._world.MPI, comm, tag) for ranks, comm in comms.items()}
        for call, lane in calls:
            call.queue(lane, agreements[call.ranks])

    def test(self, round: int) -> bool:
        """Make those of a round whose turn has come, and say whether all are complete."""
        return all([call.test() for call in self._rounds[round]])

    def peers(self, round: int) -> set[int]:
        """The members of those that are not."""
        return {rank for call in self._rounds[round] if not call.test() for rank in call.ranks} - {self._world.rank}
