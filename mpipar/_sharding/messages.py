"""Lays the pieces of a bucket of legs out as messages and staging memory."""

from dataclasses import dataclass
from functools import lru_cache

from mpipar._sharding.exchange import Exchange, exchanges
from mpipar._sharding.leg import Leg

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
    scratch_bytes: int


def is_packed(legs: tuple[Leg, ...], leg: Leg) -> bool:
    """Whether a leg's pieces share a message with others. Sender and receiver must agree, so no rank enters."""
    return len(legs) > 1 and max(t.block_bytes for t in leg.types) < _PACK_BELOW_BYTES


@lru_cache(maxsize=4096)
def bucket(legs: tuple[Leg, ...], rank: int) -> Bucket:
    """Plan the transfer of `legs` for `rank`."""
    rounds: list[list[Part]] = [[] for _ in range(max(len(leg.types) for leg in legs) - 1)]
    scratch = 0
    for index, leg in enumerate(legs):
        packed = is_packed(legs, leg)
        for parts, exchange in zip(rounds, exchanges(leg, rank)):
            # Of two addends, the one that arrives can land in the target, since a + b equals b + a exactly.
            lands = not exchange.reduces or (len(exchange.addends.peers) == 2 and exchange.own is not None)
            lands = lands and exchange.receives.are_contiguous and not packed
            parts.append(Part(index, exchange, packed or not exchange.sends.are_contiguous, not lands))
            scratch += parts[-1].staging_bytes
        scratch += sum(stop.block_bytes + 64 for stop in leg.types[1:-1])
    return Bucket(legs, rank, tuple(map(tuple, rounds)), scratch)
