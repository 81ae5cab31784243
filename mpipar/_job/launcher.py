"""What the environment says about the job that this process was launched in, if it was."""

import os
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from mpipar._base.errors import ArgumentError

ALONE = "MPIPAR_ALONE"
OF_A_JOB = (
    "PMI_",
    "PMIX_",
    "OMPI_COMM_WORLD_",
    "OMPI_MCA_ess",
    "OMPI_MCA_orte_",
    "PRTE_LAUNCHED",
    "SLURM_",
    "MPI_LOCAL",
)
_INSIDE_A_RANK = "MPIPAR_INSIDE_A_RANK"
_CONNECTION = "PMI_FD", "PMI_PORT", "PMIX_NAMESPACE", "PMIX_RANK", "PMIX_SERVER_URI"
"""How a process reaches its launcher. Only one process can do so for each rank."""
_LAUNCHERS = (
    ("Open MPI's mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MPICH's mpirun -pmi-port", "PMI_ID", None),
    ("MPICH's mpirun or srun", "PMI_RANK", "PMI_SIZE"),
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
"""Each with the variables for the rank and the size. An mpirun may run inside a step of srun, so it comes first."""
_CONNECT_SECONDS = 2.0


class Launch(NamedTuple):
    """This process's place in the job, as its launcher tells it."""

    launcher: str = ""
    rank: int = 0
    size: int | None = 1
    """None if the launcher tells it only to MPI."""

    @property
    def may_have_peers(self) -> bool:
        """Whether other ranks may be waiting for this one."""
        return self.size != 1


def running_mpi() -> Any:
    """mpi4py's MPI module if somebody has started MPI and not finalized it, else None."""
    MPI = sys.modules.get("mpi4py.MPI")
    return MPI if MPI is not None and MPI.Is_initialized() and not MPI.Is_finalized() else None


def launch() -> Launch:
    """This process's place. One that has only inherited a launcher's variables is rank 0 of 1."""
    if not is_alone():
        for launcher, rank, size in _LAUNCHERS:
            if (size or rank) in os.environ:
                return Launch(launcher, _number(rank, 0), _number(size, 1) if size else None)
    return Launch()


def is_alone() -> bool:
    """Whether this process is a world of one rank, whatever the launcher's variables say."""
    return is_asked_to_be_alone() or _is_child_of_rank() or _is_in_slurm_shell()


def is_asked_to_be_alone() -> bool:
    """Whether the user has set `MPIPAR_ALONE`."""
    value = os.environ.get(ALONE) or "0"
    if value not in ("0", "1"):
        raise ArgumentError(f"{ALONE} must be 1, to run as a world of one rank, or 0, not {value!r}")
    return value == "1"


def has_lost_connection() -> bool:
    """Whether `PMI_FD` names a descriptor that this process has not inherited."""
    if "OMPI_COMM_WORLD_SIZE" in os.environ:  # Open MPI's mpirun uses none, but passes on that of a step around it
        return False
    try:
        os.fstat(_number("PMI_FD", 2))
    except OSError:
        return "PMI_FD" in os.environ
    return False


def hide_connection_from_children() -> None:
    """Once MPI has started, mark the environment so that this rank's children know that they are no ranks."""
    if launch().may_have_peers or _has_connection():
        os.environ[_INSIDE_A_RANK] = str(os.getpid())
        _remove(_CONNECTION)


@contextmanager
def job_hidden() -> Iterator[None]:
    """MPI that starts inside this finds no job. Slurm's variables come back, for the program and its `srun`."""
    removed = _remove(OF_A_JOB)
    try:
        yield
    finally:
        os.environ.update({key: value for key, value in removed.items() if key.startswith("SLURM_")})


def can_ask_for_abort() -> bool:
    """Whether the launcher speaks PMI. MPICH's does, and lets a rank exit unnoticed before MPI has started."""
    return ("PMI_FD" in os.environ or "PMI_PORT" in os.environ) and not is_alone()


def ask_for_abort(code: int) -> None:
    """Without MPI, ask a launcher that speaks PMI to kill all ranks."""
    request = f"cmd=abort exitcode={code}\n".encode()
    with suppress(KeyError, ValueError, OSError):
        if "PMI_PORT" not in os.environ:
            os.write(int(os.environ["PMI_FD"]), request)
            return
        host, _, port = os.environ["PMI_PORT"].rpartition(":")
        connection = socket.create_connection((host, int(port)), _CONNECT_SECONDS)
        connection.sendall(f"cmd=initack pmiid={os.environ['PMI_ID']}\n".encode())
        connection.recv(1024)
        connection.sendall(request)
        connection.detach()  # closing it with replies unread could discard the request


def _is_child_of_rank() -> bool:
    """A rank hides its connection from its children. A descendant that has one belongs to a new job."""
    return os.environ.get(_INSIDE_A_RANK) not in (None, str(os.getpid())) and not _has_connection()


def _is_in_slurm_shell() -> bool:
    """Whether this process was started from the prompt of `srun --pty`, with no launcher in between.

    Only task 0 has the terminal; the shells of the other tasks have exited. A script that all tasks run does not count.
    An interactive shell is known by ignoring SIGTSTP, as POSIX requires for job control.
    """
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_PROCID") != "0":
        return False
    process, task = os.getpid(), _number("SLURM_TASK_PID", 0)
    with suppress(OSError):
        while process != task:
            process = int(_status(process)["PPid"])
            if int(_status(process)["SigIgn"], 16) >> (signal.SIGTSTP - 1) & 1:
                inherited = os.fsdecode(Path(f"/proc/{process}/environ").read_bytes()).split("\0")
                identity = *_CONNECTION, "MPI_LOCALRANKID", *(rank for _, rank, _ in _LAUNCHERS)
                return all(f"{key}={os.environ[key]}" in inherited for key in identity if key in os.environ)
    return False


def _status(process: int) -> dict[str, str]:
    lines = Path(f"/proc/{process}/status").read_text(errors="replace").splitlines()
    return dict(line.partition(":")[::2] for line in lines)


def _has_connection() -> bool:
    return any(key.startswith(_CONNECTION) for key in os.environ)


def _number(key: str, default: int) -> int:
    value = os.environ.get(key, "")
    return int(value) if value.isdecimal() else default


def _remove(prefixes: tuple[str, ...]) -> dict[str, str]:
    return {key: os.environ.pop(key) for key in list(os.environ) if key.startswith(prefixes)}
