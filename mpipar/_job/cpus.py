"""How much processor time the ranks of a host may use: their affinity masks, and the CPU quotas of their cgroups."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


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
        for folder, files in _cgroups(process):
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


def _cgroups(process: Path) -> Iterator[tuple[Path, list[str]]]:
    """The folders of the process's cgroup and its visible ancestors, with the files that hold quota and period."""
    paths = {}
    for line in os.fsdecode((process / "cgroup").read_bytes()).splitlines():
        _, controllers, path = line.split(":", 2)
        paths.update(dict.fromkeys(controllers.split(","), Path(path)))  # version 2 names no controller
    for line in os.fsdecode((process / "mountinfo").read_bytes()).split("\n")[:-1]:
        fields = line.split(" ")
        kind, options = fields[-3], fields[-1].split(",")
        if kind == "cgroup2":
            cgroup, files = paths.get(""), ["cpu.max"]
        elif kind == "cgroup" and "cpu" in options:
            cgroup, files = paths.get("cpu"), ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        root, mount_point = map(_unescaped, fields[3:5])  # a container mounts only its own part of the tree
        if cgroup and cgroup.is_relative_to(root) and ".." not in (inside := cgroup.relative_to(root)).parts:
            yield from ((mount_point / level, files) for level in [inside, *inside.parents])


def _unescaped(field: str) -> Path:
    """mountinfo writes blanks and backslashes in octal."""
    return Path(re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field))
