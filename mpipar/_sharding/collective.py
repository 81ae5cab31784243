"""A collective as logs and plans show it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mpipar._sharding.exchange import bytes_received
from mpipar._sharding.leg import Leg
from mpipar._sharding.messages import Bucket, bucket, is_packed
from mpipar._sharding.network import Network


@dataclass(frozen=True)
class Stage:
    """One exchange of a collective, as one rank sees it."""

    call: str
    """MPI's function: `Iallgather`, `Iallgatherv`, `Ialltoallv`, or `Isend` for point-to-point messages."""
    group_size: int
    """The ranks in it, this one included."""
    leaves_host: bool
    calls: int
    """The sends, receives or collectives that this rank posts. A group's first collective adds a comparison of tags."""
    bytes_received: int

    def __str__(self) -> str:
        return f"{self.call} among {self.group_size}{' between hosts' * self.leaves_host}"


@dataclass(frozen=True)
class Collective:
    """One collective, as one rank sees it."""

    kind: str
    """`all_gather`, `reduce_scatter`, `all_to_all`, `all_reduce`, `halo`, `send_recv` or `broadcast`."""
    bytes_received: int
    """The payload that this rank gets from other ranks."""
    where: str
    """The user's file and line."""
    why: str
    what: str
    """The tensor's type before and after."""
    stages: tuple[Stage, ...] = ()
    """How it is carried out. Ranks that pass pieces on for others may receive more in them than the payload."""

    def __str__(self) -> str:
        return f"{self.what}, {self.bytes_received} bytes in: {self.why} at {self.where}"


def summary(legs: Sequence[Leg]) -> str:
    """One line for legs that travel together."""
    largest = max(legs, key=lambda leg: leg.source.size)
    return str(largest) + (f" and {len(legs) - 1} more" if len(legs) > 1 else "")


def describe(legs: tuple[Leg, ...], rank: int, network: Network, where: str, why: str) -> Collective:
    """The entry for legs that travel together."""
    planned, received = bucket(legs, rank, network), sum(bytes_received(leg, rank) for leg in legs)
    stages = *_direct_stages(planned, network), *_relayed_stages(planned, network)
    return Collective(legs[0].kind, received, where, why, summary(legs), tuple(x for x in stages if x.calls))


def _direct_stages(planned: Bucket, network: Network) -> Iterator[Stage]:
    for parts in planned.rounds:
        sides = [part.exchange.sends.peers for part in parts], [part.exchange.receives.peers for part in parts]
        packed, calls = [is_packed(planned.legs, planned.legs[part.index]) for part in parts], 0
        for side in sides:
            shared = {peer for peers, is_shared in zip(side, packed) if is_shared for peer in peers.tolist()}
            calls += len(shared) + sum(len(peers) for peers, is_shared in zip(side, packed) if not is_shared)
        received = sum(part.exchange.receives.size * part.exchange.source.dtype.itemsize for part in parts)
        yield _stage("Isend", np.concatenate([*sides[0], *sides[1], [planned.rank]]), network, calls, received)


def _relayed_stages(planned: Bucket, network: Network) -> Iterator[Stage]:
    for chain in planned.relays:
        compared = set()
        for relay, hop in [(x, hop) for x in chain for hop in x.hops if hop]:
            is_other = hop.ranks != planned.rank
            sends, receives = (spans.sizes * is_other for spans in (hop.sends, hop.receives))
            if hop.calls_library:
                ranks, calls = hop.ranks, 1 + (hop.ranks.tobytes() not in compared)
                compared.add(hop.ranks.tobytes())
            else:
                ranks, calls = hop.ranks[(sends + receives > 0) | ~is_other], int(np.count_nonzero([sends, receives]))
            yield _stage(hop.call, ranks, network, calls, receives.sum() * relay.buffers[hop.target][1].itemsize)


def _stage(call: str, ranks: np.ndarray, network: Network, calls: int, received: int) -> Stage:
    return Stage(call, len(np.unique(ranks)), len(np.unique(network.hosts_of(ranks))) > 1, calls, int(received))
