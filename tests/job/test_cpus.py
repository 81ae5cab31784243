"""Affinity masks, and the quotas of containers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from jobs import job_environment

from mpipar._job.cpus import Allowance, cpu_allowance, cpu_share, is_crowded
from mpipar._job.limits import memory_limit

CORES = frozenset(range(64))


def described(folder, version, cgroup, quotas, root="/"):
    """A process on 64 cores in `cgroup`. The tree below `root` is mounted, and has `quotas` in CPUs."""
    mount = folder / "cgroup fs"
    for path, cpus in quotas.items():
        (level := mount / path).mkdir(parents=True, exist_ok=True)
        if version == 2:
            (level / "cpu.max").write_text(f"{int(cpus * 50000) if cpus else 'max'} 50000\n")
        else:
            (level / "cpu.cfs_quota_us").write_text(f"{int(cpus * 50000) if cpus else -1}\n")
            (level / "cpu.cfs_period_us").write_text("50000\n")
    kind = "cgroup2 cgroup2 rw,nsdelegate" if version == 2 else "cgroup cgroup rw,cpu,cpuacct"
    escaped = str(mount).replace(" ", r"\040")
    (folder / "cgroup").write_text(f"0::{cgroup}\n" if version == 2 else f"4:cpu,cpuacct:{cgroup}\n3:cpuset:/x\n0::/\n")
    (folder / "mountinfo").write_text(
        f"20 1 8:1 / / rw - ext4 /dev/sda1 rw\n30 20 0:26 {root} {escaped} rw,nosuid shared:9 - {kind}\n"
    )
    return cpu_allowance(folder)._replace(cores=CORES)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("cgroup", "root", "quotas", "share"),
    [
        ("/", "/", {".": None}, 64),
        ("/", "/", {".": 2.5}, 2.5),
        ("/", "/", {".": 100}, 64),
        ("/pod/a:b", "/", {"pod": 3, "pod/a:b": None, "other": 1}, 3),
        ("/pod/box", "/", {"pod": 8, "pod/box": 5}, 5),
        ("/docker/id/inner", "/docker/id", {".": 6, "inner": 4}, 4),
        ("/elsewhere", "/docker/id", {".": 6}, 64),
        ("/../sibling", "/", {".": 6}, 64),
    ],
)
def test_the_tightest_quota_above_a_process_holds(tmp_path, version, cgroup, root, quotas, share):
    mine = described(tmp_path, version, cgroup, quotas, root)
    assert cpu_share(mine, [mine]) == share


def test_the_tightest_limit_on_memory_holds(tmp_path):
    described(tmp_path, 2, "/pod/box/task", dict.fromkeys(["pod", "pod/box", "pod/box/task"]))
    assert memory_limit(tmp_path) == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for path, limit in {"pod": 3 << 20, "pod/box": 5 << 20, "pod/box/task": "max"}.items():
        (tmp_path / "cgroup fs" / path / "memory.max").write_text(f"{limit}\n")
    assert memory_limit(tmp_path) == 3 << 20


@pytest.mark.parametrize("version", [1, 2])
def test_each_quota_is_shared_by_the_ranks_below_it(tmp_path, version):
    quotas = {"pod": 12, "pod/a": 5, "pod/b": 5, "free": None}
    host = [described(tmp_path, version, path, quotas) for path in ("/pod/a", "/pod/a", "/pod/b", "/free")]
    assert [cpu_share(rank, host) for rank in host] == [2.5, 2.5, 4, 16]
    assert not is_crowded(host) and is_crowded(host[:1] * 6)


def test_a_system_without_cgroups(tmp_path):
    assert cpu_allowance(tmp_path).quotas == {}


def test_cores_are_shared_by_the_ranks_that_may_run_on_them():
    host = [Allowance(frozenset(cores), {}) for cores in ({0, 1, 2}, {0, 1, 2}, {3, 4})]
    assert [cpu_share(rank, host) for rank in host] == [1.5, 1.5, 2]
    assert not is_crowded(host) and is_crowded(host * 2)


@pytest.fixture
def one_cpu():
    """A real cgroup with a quota of one CPU, below the one that the tests run in."""
    lines = Path("/proc/self/cgroup").read_text().splitlines() if sys.platform == "linux" else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        name = "cpu.cfs_quota_us" if "cpu" in controllers.split(",") else "cpu.max"
        parent = Path(f"/sys/fs/cgroup/{controllers}{path}")
        if (parent / name).exists() and os.access(parent, os.W_OK):
            (folder := parent / f"mpipar-{os.getpid()}").mkdir()
            try:
                if (folder / name).exists():
                    (folder / name).write_text("100000")
                    yield folder
                    return
            finally:
                folder.rmdir()
    pytest.skip("cannot make a cgroup with a CPU quota")


def test_a_real_quota_limits_the_threads(one_cpu):
    source = """import os; os.sched_getaffinity = lambda _: set(range(64))
from mpipar._runtime.session import session
from mpipar._report.installation import _threads
print(session().threads, next(_threads()).text)"""
    environment = {name: value for name, value in job_environment().items() if not name.endswith("_NUM_THREADS")}
    command = ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', one_cpu, sys.executable, "-c", source]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=180)
    assert done.stdout.startswith("1 a cgroup quota of 1 cores"), done.stdout + done.stderr
