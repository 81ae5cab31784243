"""The cost model. It is the same on all ranks, since it decides where a plan polls and what `simulate` predicts."""

import itertools
import math
from dataclasses import astuple, dataclass
from functools import cached_property

import numpy as np

from mpipar._base.errors import ArgumentError


@dataclass(frozen=True)
class Machine:
    """A cluster to plan for with `dry_run`: its hosts, and the rates of one rank and its network link.

    Ranks fill the hosts in order. With `ranks_per_host=None` they are spread evenly over them.
    """

    hosts: int = 1
    ranks_per_host: int | None = None
    flops_per_second: float = 1e11
    memory_bytes_per_second: float = 1e10
    link_bytes_per_second: float = 1e9
    link_latency: float = 1e-5
    message_seconds: float = 2e-6
    """What it takes a rank to post one message."""

    def __post_init__(self) -> None:
        counts = self.hosts, 1 if self.ranks_per_host is None else self.ranks_per_host
        if not all(isinstance(count, int) and count > 0 for count in counts):
            raise ArgumentError(f"hosts and ranks_per_host must be whole numbers of at least 1, not {counts}")
        if not all(isinstance(rate, int | float) and 0 < rate < math.inf for rate in astuple(self)[2:]):
            raise ArgumentError(f"the rates and times of a machine must be positive numbers: {self}")

    def hosts_of(self, ranks: int) -> np.ndarray:
        """The host of each of this many ranks."""
        each = self.ranks_per_host or -(-ranks // self.hosts)
        if ranks > self.hosts * each:
            raise ArgumentError(f"{ranks} ranks do not fit {self.hosts} hosts of {each}; give the machine more hosts")
        return np.arange(ranks) // each

    @cached_property
    def largest_direct_group(self) -> int:
        """Up to this size, messages to and from all other members beat the log2 steps of a collective."""
        sizes = itertools.count(2)
        return next(n for n in sizes if 2 * (n - 1) * self.message_seconds > math.log2(n) * self.link_latency) - 1

    def compute_seconds(self, flops: int, memory_bytes: int) -> float:
        """The time of a kernel that does this much arithmetic, and reads and writes this many bytes."""
        return flops / self.flops_per_second + memory_bytes / self.memory_bytes_per_second

    def transfer_seconds(self, received_bytes: int) -> float:
        """The time of a collective in which a rank receives this many bytes."""
        return self.link_latency + received_bytes / self.link_bytes_per_second


DEFAULT_MACHINE = Machine()
