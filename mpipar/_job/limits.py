"""The cgroups that limit a process, and the memory that it may use."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def memory_limit(process: Path = Path("/proc/self")) -> int:
    """The host's bytes, or those of the tightest cgroup, as a container or a Slurm job has."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError):  # no cgroups
        for folder, version in cgroups(process, "memory"):
            with suppress(OSError, ValueError):  # no memory controller at this level, or the limit `max`
                limits.append(int((folder / ("memory.max" if version == 2 else "memory.limit_in_bytes")).read_text()))
    return min(limits)


def cgroups(process: Path, controller: str) -> Iterator[tuple[Path, int]]:
    """The folders of the process's cgroup and its visible ancestors, each with its version of cgroups."""
    paths = {}
    for line in os.fsdecode((process / "cgroup").read_bytes()).splitlines():
        _, controllers, path = line.split(":", 2)
        paths.update(dict.fromkeys(controllers.split(","), Path(path)))  # version 2 names no controller
    for line in os.fsdecode((process / "mountinfo").read_bytes()).split("\n")[:-1]:
        fields = line.split(" ")
        kind, options = fields[-3], fields[-1].split(",")
        if kind == "cgroup2":
            cgroup, version = paths.get(""), 2
        elif kind == "cgroup" and controller in options:
            cgroup, version = paths.get(controller), 1
        else:
            continue
        root, mount_point = map(_unescaped, fields[3:5])  # a container mounts only its own part of the tree
        if cgroup and cgroup.is_relative_to(root) and ".." not in (inside := cgroup.relative_to(root)).parts:
            yield from ((mount_point / level, version) for level in [inside, *inside.parents])


def _unescaped(field: str) -> Path:
    """mountinfo writes blanks and backslashes in octal."""
    return Path(re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field))
