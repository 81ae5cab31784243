"""Lays the pieces of a bucket of legs out as messages and staging memory, or hands them to relays."""

from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache

from mpipar._sharding.exchange import Exchange, exchanges
from mpipar._sharding.leg import Leg
from mpipar._sharding.meeting import Meeting, meetings
from mpipar._sharding.network import Network
from mpipar._sharding.relay import Relay, needs_relay, relay

_PACK_BELOW_BYTES = 1 << 17
"""In a bucket, blocks smaller than this share one message per peer. Larger ones travel from where they lie."""


@dataclass(frozen=True, eq=False)
class Part:
    """One leg's share of one round."""

    index: int
    exchange: Exchange
    packs_sends: bool
    stages_receives: bool

    @property
    def staging_bytes(self) -> int:
        """Scratch memory that the part needs, with room to align each piece."""
        sides = (self.exchange.sends, self.packs_sends), (self.exchange.receives, self.stages_receives)
        return sum(p.size * self.exchange.source.dtype.itemsize + 64 * len(p.peers) for p, used in sides if used)


@dataclass(frozen=True, eq=False)
class Bucket:
    """Legs of one kind and dtype that travel together, as one rank sees them."""

    legs: tuple[Leg, ...]
    rank: int
    rounds: tuple[tuple[Part, ...], ...]
    """Of the legs whose pieces go straight to their receivers."""
    relays: tuple[tuple[Relay, ...], ...]
    """The rounds of the other legs, of which those that meet in the same groups travel as one."""
    scratch_bytes: int
    may_call_library: bool
    """Whether any rank may call a collective of MPI for it. This one may have only messages, which those wait for."""


def is_packed(legs: tuple[Leg, ...], leg: Leg) -> bool:
    """Whether a leg's pieces share a message with others. Sender and receiver must agree, so no rank enters."""
    return len(legs) > 1 and max(t.block_bytes for t in leg.types) < _PACK_BELOW_BYTES


@lru_cache(maxsize=4096)
def bucket(legs: tuple[Leg, ...], rank: int, network: Network) -> Bucket:
    """Plan the transfer of `legs` for `rank`."""
    rounds: defaultdict[int, list[Part]] = defaultdict(list)
    relayed: defaultdict[tuple[Meeting, ...], dict[int, Leg]] = defaultdict(dict)
    scratch = 0
    for index, leg in enumerate(legs):
        scratch += sum(stop.block_bytes + 64 for stop in leg.types[1:-1])
        if any(needs_relay(meeting, rank, network) for meeting in meetings(leg)):
            relayed[meetings(leg)][index] = leg
            continue
        packed = is_packed(legs, leg)
        for number, exchange in enumerate(exchanges(leg, rank)):
            # Of two addends, the one that arrives can land in the target, since a + b equals b + a exactly.
            lands = not exchange.reduces or (len(exchange.addends.peers) == 2 and exchange.own is not None)
            lands = lands and exchange.receives.are_contiguous and not packed
            rounds[number].append(Part(index, exchange, packed or not exchange.sends.are_contiguous, not lands))
            scratch += rounds[number][-1].staging_bytes
    relays = tuple(
        tuple(relay(some, number, meeting, rank, network) for number, meeting in enumerate(all_meetings))
        for all_meetings, some in relayed.items()
    )
    scratch += sum(round.scratch_bytes for chain in relays for round in chain)
    is_large = any(x.grid.count(x.axes) > network.largest_direct_group for leg in legs for x in meetings(leg))
    return Bucket(legs, rank, tuple(map(tuple, rounds.values())), relays, scratch, is_large)
