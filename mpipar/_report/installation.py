"""What this host offers a job: compiler, BLAS, cores and shared memory. `mpipar doctor` prints it."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import threadpoolctl

from mpipar._backends.c import blas, cache, processor
from mpipar._backends.c.library import driver
from mpipar._job.cpus import cpu_allowance, cpu_share
from mpipar._job.launcher import ALONE, OF_A_JOB
from mpipar._report.text import byte_size
from mpipar._runtime.session import THREAD_VARIABLES, session

_SECONDS = 120
_LITTLE_SHARED_MEMORY = 256 << 20
_OPEN_MPI_ANYWHERE = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


class Finding(NamedTuple):
    """One line of the report."""

    subject: str
    text: str
    verdict: str = "ok"
    """`ok`, `warn` if jobs run but could run better, or `FAIL`."""
    cure: str = ""


def host_findings() -> Iterator[Finding]:
    """All that can be checked without starting MPI."""
    for check in _compiler, _blas, _threads, _shared_memory:
        yield from check()


def usable_cores() -> int:
    """As many as ranks can each have to themselves."""
    allowance = cpu_allowance()
    return max(1, int(cpu_share(allowance, [allowance])))


def default_machine_file() -> Path:
    """Beside the kernels, if they have a folder."""
    try:
        return cache.directory() / "machine.json"
    except cache.BuildError:
        return Path("machine.json")


def mpi_library() -> str:
    """The name and version of the MPI library, which this starts."""
    return session().world.MPI.Get_library_version().replace("\0", "").splitlines()[0]


def run_outside_job(*command: str) -> tuple[bool, str]:
    """Run a command without a launcher's variables. Give whether it succeeded, and what it printed."""
    environment = _OPEN_MPI_ANYWHERE | {k: v for k, v in os.environ.items() if not k.startswith((*OF_A_JOB, ALONE))}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    try:
        child = subprocess.Popen(command, env=environment, text=True, errors="replace", **pipes)  # type: ignore[call-overload]
    except OSError as error:
        return False, str(error)
    try:
        text = child.communicate(timeout=_SECONDS)[0]
    except subprocess.TimeoutExpired:
        child.terminate()  # unlike a kill, this lets a launcher take its ranks with it
        return False, f"no answer in {_SECONDS} s; check that this host's name resolves, and the firewall"
    return child.returncode == 0, text


def _compiler() -> Iterator[Finding]:
    cache.warn_if_distrusted()
    try:
        driver()
        version = run_outside_job(*cache.compiler(), "--version")[1].partition("\n")[0]
        yield Finding("compiler", f"{version}; kernels are kept in {cache.directory()}")
    except (cache.BuildError, OSError) as error:
        text = f"{str(error).splitlines()[0]}; jit will run on NumPy, several times slower"
        cure = "install gcc or clang, or set CC; MPIPAR_CACHE must name a folder that you can write and execute in"
        yield Finding("compiler", text, "warn", cure)


def _blas() -> Iterator[Finding]:
    found = [x for x in threadpoolctl.threadpool_info() if x["user_api"] == "blas"]
    text = f"NumPy has {found[0]['internal_api']} {found[0]['version']}" if found else "NumPy's is of no known kind"
    library = blas.library_for_large_products(1)
    text += f"; jit multiplies large matrices with {library.name if library else 'its own kernel'}"
    cure = "pip install mkl may be faster here" if processor.is_intel() and not blas.mkl() else ""
    yield Finding("BLAS", text, cure=cure)


def _threads() -> Iterator[Finding]:
    allowance = cpu_allowance()
    cores = cpu_share(allowance, [allowance])
    have = f"{cores:g} cores" if cores == len(allowance.cores) else f"a cgroup quota of {cores:g} cores"
    asked = {name: int(os.environ[name]) for name in THREAD_VARIABLES if os.environ.get(name, "").isdecimal()}
    if not asked:
        yield Finding("threads", f"{have}, which the ranks of this host will share out")
        return
    name = min(asked, key=asked.__getitem__)
    text = f"{have}, and {name} gives every rank {asked[name]} threads"
    if 2 * asked[name] > max(cores, 2):
        yield Finding("threads", f"{text}, so two ranks would fight over them", "warn", f"unset {name}")
    else:
        yield Finding("threads", text)


def _shared_memory() -> Iterator[Finding]:
    if not sys.platform.startswith("linux"):
        return
    cure = "MPI passes messages within a host through it; in Docker, run with --shm-size=1g"
    if not os.access("/dev/shm", os.W_OK):
        yield Finding("shared memory", "/dev/shm cannot be written", "warn", cure)
        return
    free = shutil.disk_usage("/dev/shm").free
    text = f"{byte_size(free)} free in /dev/shm"
    yield Finding("shared memory", text, *(("warn", cure) if free < _LITTLE_SHARED_MEMORY else ()))
