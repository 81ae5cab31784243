"""What a collective asks of a rank, and of the link into its host."""

import math
from functools import lru_cache

import numpy as np

from mpipar._machine.cost import LARGEST_DIRECT_GROUP, Workload
from mpipar._sharding.exchange import exchanges
from mpipar._sharding.layout import TensorType
from mpipar._sharding.leg import Leg
from mpipar._sharding.meeting import Form, Meeting, meetings
from mpipar._sharding.network import Network

_SAMPLED_RANKS = 8


def traffic(legs: tuple[Leg, ...], network: Network) -> Workload:
    """The work of legs that travel together, and so wait for their peers together."""
    parts = np.array([_of_leg(leg, network) for leg in legs])
    longest = Workload(*parts.max(0).tolist())
    return Workload(*parts.sum(0).tolist())._replace(collectives=longest.collectives, link_hops=longest.link_hops)


@lru_cache(maxsize=4096)
def _of_leg(leg: Leg, network: Network) -> Workload:
    total = Workload() if meetings(leg) else _of_irregular(leg, network)
    for meeting, target in zip(meetings(leg), leg.types[1:]):
        total = total.plus(_of_round(meeting, target, network))
    return total


def _of_round(meeting: Meeting, target: TensorType, network: Network) -> Workload:
    """As the first rank has it, whose blocks are the largest. Each element crosses a link once."""
    grid, block = meeting.grid, target.block_bytes
    hosts = network.hosts_of(grid.array[meeting.positions(grid.ranks[0])])
    size, near, far = len(hosts), int((hosts == hosts[0]).sum()), len(np.unique(hosts)) - 1
    neighbours = int((network.hosts_of(grid.array) == hosts[0]).sum())
    received, foreign = {
        Form.GATHER: (1 - 1 / size, (1 - near / size) / near),
        Form.SHUFFLE: (1 - 1 / size, 1 - near / size),
        Form.SCATTER: (size - 1, far),
        Form.SUM: (size - 1, far / near),
    }[meeting.form]
    is_sum = meeting.form in (Form.SCATTER, Form.SUM)
    steps = 1 if size <= LARGEST_DIRECT_GROUP else math.log2(size)
    return Workload(
        memory_bytes=block * (size + 1 if is_sum else 2 / size),
        collectives=steps,
        messages=2 * min(size - 1, LARGEST_DIRECT_GROUP * steps),
        received_bytes=block * received,
        link_bytes=block * foreign * neighbours,
        link_hops=math.log2(far + 1),
    )


def _of_irregular(leg: Leg, network: Network) -> Workload:
    """From a few of the ranks on the last receiver's host."""
    ranks = np.union1d(leg.source.layout.grid.array, leg.target.layout.grid.array)
    host = network.hosts_of(leg.target.layout.grid.array[-1:])
    local = ranks[network.hosts_of(ranks) == host]
    sampled = np.unique(local[np.linspace(0, len(local) - 1, _SAMPLED_RANKS).round().astype(int)])
    moved, messages, foreign = 0, 0, np.zeros(2)
    for rank in sampled.tolist():
        for exchange in exchanges(leg, rank):
            for side, pieces in enumerate((exchange.sends, exchange.receives)):
                moved, messages = max(moved, pieces.size), max(messages, len(pieces.peers))
                foreign[side] += pieces.shapes.prod(1)[network.hosts_of(pieces.peers) != host].sum()
    itemsize = leg.source.dtype.itemsize
    link_bytes = float(foreign.max()) * itemsize * len(local) / len(sampled)
    return Workload(
        collectives=1,
        messages=2 * messages,
        received_bytes=moved * itemsize,
        link_bytes=link_bytes,
        link_hops=float(link_bytes > 0),
    )
