"""How much processor time the ranks of a host may use: their affinity masks, and the CPU quotas of their cgroups."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mpipar._job.limits import cgroups


class Allowance(NamedTuple):
    """The limits on one process."""

    cores: frozenset[int]
    quotas: dict[tuple[int, int], float]
    """In CPUs, for each limited cgroup that it is in. The key is device and inode, which no namespace changes."""


def cpu_allowance(process: Path = Path("/proc/self")) -> Allowance:
    """The limits on this process, whose cgroups and mounts are listed in the folder `process`."""
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    quotas = {}
    with suppress(OSError):  # no cgroups
        for folder, version in cgroups(process, "cpu"):
            files = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            with suppress(OSError, ValueError):  # no CPU controller at this level, or the quota `max`
                quota, period = (int(word) for name in files for word in (folder / name).read_text().split())
                if quota > 0:
                    quotas[folder.stat().st_dev, folder.stat().st_ino] = quota / period
    return Allowance(frozenset(cores), quotas)


def cpu_share(mine: Allowance, host: Sequence[Allowance]) -> float:
    """The CPUs of one of the ranks `host`: the least of its limits, each divided among the ranks that it binds."""
    return min([len(mine.cores) / sum(bool(other.cores & mine.cores) for other in host), *_quota_shares(mine, host)])


def is_crowded(host: Sequence[Allowance]) -> bool:
    """Whether a rank that spins takes processor time from another."""
    cores = frozenset().union(*(rank.cores for rank in host))
    return len(host) > len(cores) or any(share < 1 for rank in host for share in _quota_shares(rank, host))


def _quota_shares(mine: Allowance, host: Sequence[Allowance]) -> list[float]:
    return [cpus / sum(cgroup in other.quotas for other in host) for cgroup, cpus in mine.quotas.items()]
