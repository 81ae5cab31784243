"""The network of a job or a dry run, from its hosts and the setting for collectives."""

import math
import os

import numpy as np

from mpipar._base.errors import ArgumentError
from mpipar._machine.cost import LARGEST_DIRECT_GROUP, CostModel
from mpipar._sharding.network import Network

WAYS = "auto", "mpi", "messages"


def way_of_collectives(given: str | None = None) -> str:
    """The argument of `mp.init`, or else what the environment says."""
    name, way = (
        ("MPIPAR_COLLECTIVES", os.environ.get("MPIPAR_COLLECTIVES") or "auto")
        if given is None
        else ("collectives", given)
    )
    if way not in WAYS:
        raise ArgumentError(f"{name} must be 'auto', 'mpi' or 'messages', not {way!r}")
    return way


def network_of(hosts: np.ndarray, way: str) -> Network:
    """For ranks on these hosts."""
    largest = {"auto": LARGEST_DIRECT_GROUP, "mpi": 1, "messages": math.inf}[way]
    return Network(hosts if (hosts != hosts[0]).any() else None, largest)


def network_on(machine: CostModel | None, present: Network, ranks: int) -> Network:
    """The `present` network, on the hosts of `machine`. If that has as many, the ranks stay where they are."""
    if machine is None or machine.hosts == len(np.unique(present.hosts_of(np.arange(ranks)))):
        return present
    hosts = machine.hosts_of(ranks)
    return Network(hosts if hosts.any() else None, present.largest_direct_group)
