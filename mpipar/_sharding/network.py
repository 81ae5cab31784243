"""Where the ranks are, and how they reach each other. It is the same on all ranks."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Network:
    """The hosts of the ranks, and the choice between point-to-point messages and MPI's collectives."""

    hosts: np.ndarray | None = None
    """For each rank a number that it shares with the others on its host. None if there is one host."""
    largest_direct_group: float = math.inf
    """Larger groups call MPI's collectives."""

    def hosts_of(self, ranks: np.ndarray) -> np.ndarray:
        """The hosts of some ranks."""
        return np.zeros_like(ranks) if self.hosts is None else self.hosts[ranks]
