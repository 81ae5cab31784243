"""Starts MPI when it is first needed, and shares a node's cores among its ranks."""

import os
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
import threadpoolctl

from mpipar._base.errors import ArgumentError, CommunicationError
from mpipar._job.exits import Exits
from mpipar._job.launcher import running_mpi
from mpipar._job.shared_memory import unlink_segments
from mpipar._machine.networks import network_of, way_of_collectives
from mpipar._transport.world import World

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_TIMEOUT_SECONDS = 600


class Session:
    """The world, its network, and the number of threads that each rank computes with."""

    def __init__(
        self, comm: Any = None, timeout: float | None = None, threads: int | None = None, collectives: str | None = None
    ) -> None:
        if threads is not None and (not isinstance(threads, int) or threads < 1):
            raise ArgumentError(f"threads must be a whole number of at least 1, or None, not {threads!r}")
        if comm is not None and not ((MPI := running_mpi()) and isinstance(comm, MPI.Intracomm) and comm):
            raise ArgumentError(f"comm must be an mpi4py intracommunicator that this process is in, not {comm!r}")
        way = way_of_collectives(collectives)
        self.world = World(comm, _timeout(timeout))
        if comm is None:
            unlink_segments()
            if self.world.size > 1:
                Exits(self.world)
        # The order of a threaded sum depends on the count, so replicas stay bit-identical only if all use the same.
        mine = threads or _fair_share(self.world), self.world.host, way
        counts, hosts, ways = zip(*self.world.share(mine, "the start of mpipar"))
        self.threads: int = min(counts)
        threadpoolctl.threadpool_limits(self.threads)
        self.network = network_of(np.array(hosts), ways[0])  # a launcher may not pass variables on


def _timeout(given: float | None) -> float:
    text = os.environ.get("MPIPAR_TIMEOUT") or _TIMEOUT_SECONDS
    with suppress(ValueError):
        seconds = float(text) if given is None else given
        if isinstance(seconds, Real) and seconds > 0:
            return float(seconds)
    name, value = ("MPIPAR_TIMEOUT", text) if given is None else ("timeout", given)
    raise ArgumentError(f"{name} must be a number of seconds above 0, or inf for no limit, not {value!r}")


def _fair_share(world: World) -> int:
    """What the environment asks for, else one thread for each whole CPU of this rank's share."""
    asked = [int(value) for value in map(os.environ.get, THREAD_VARIABLES) if value and value.isdecimal()]
    return max(1, min(asked) if asked else int(world.cpu_share))


_session: Session | None = None


def start(
    comm: Any = None, timeout: float | None = None, threads: int | None = None, collectives: str | None = None
) -> None:
    """Start with these settings."""
    global _session
    if _session is not None:
        raise CommunicationError("mpipar has already started; call mp.init() once, before any other mpipar call")
    _session = Session(comm, timeout, threads, collectives)


def session() -> Session:
    """The running session, started with the defaults if there is none."""
    if _session is None:
        start()
    assert _session is not None
    return _session


def running() -> Session | None:
    """The session, if one has started."""
    return _session
