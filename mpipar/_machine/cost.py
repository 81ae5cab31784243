"""The cost model. It is the same on all ranks, since it decides where a plan polls and what `simulate` predicts."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Machine:
    """The rates of one rank and its network link."""

    flops_per_second: float = 1e11
    memory_bytes_per_second: float = 1e10
    link_bytes_per_second: float = 1e9
    link_latency: float = 1e-5

    def compute_seconds(self, flops: int, memory_bytes: int) -> float:
        """The time of a kernel that does this much arithmetic, and reads and writes this many bytes."""
        return flops / self.flops_per_second + memory_bytes / self.memory_bytes_per_second

    def transfer_seconds(self, received_bytes: int) -> float:
        """The time of a collective in which a rank receives this many bytes."""
        return self.link_latency + received_bytes / self.link_bytes_per_second


DEFAULT_MACHINE = Machine()
