"""A collective as logs and plans show it."""

from collections.abc import Sequence
from dataclasses import dataclass

from mpipar._sharding.exchange import bytes_received
from mpipar._sharding.leg import Leg


@dataclass(frozen=True)
class Collective:
    """One collective, as one rank sees it."""

    kind: str
    """`all_gather`, `reduce_scatter`, `all_to_all`, `all_reduce`, `send_recv` or `broadcast`."""
    bytes_received: int
    """The payload that this rank gets from other ranks."""
    where: str
    """The user's file and line."""
    why: str
    what: str
    """The tensor's type before and after."""

    def __str__(self) -> str:
        return f"{self.what}, {self.bytes_received} bytes in: {self.why} at {self.where}"


def summary(legs: Sequence[Leg]) -> str:
    """One line for legs that travel together."""
    largest = max(legs, key=lambda leg: leg.source.size)
    return str(largest) + (f" and {len(legs) - 1} more" if len(legs) > 1 else "")


def describe(legs: Sequence[Leg], rank: int, where: str, why: str) -> Collective:
    """The entry for legs that travel together."""
    return Collective(legs[0].kind, sum(bytes_received(leg, rank) for leg in legs), where, why, summary(legs))
