"""The world of ranks, as programs see it."""

import builtins
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mpipar._base.errors import ArgumentError, CommunicationError
from mpipar._ir.context import now
from mpipar._runtime.hooks import hooked, watchers
from mpipar._runtime.session import session, start
from mpipar._sharding.collective import Collective
from mpipar._sharding.leg import KINDS


def init(
    comm: Any = None, timeout: float | None = None, threads: int | None = None, collectives: str | None = None
) -> None:
    """Start mpipar with other settings than the defaults. Optional; it must come before any other call.

    Args:
        comm: An mpi4py communicator to use as the world. It is duplicated, and its owner keeps the handling of exit.
        timeout: Seconds that a rank waits for others before it ends the job. By default `MPIPAR_TIMEOUT`, or 600.
        threads: Threads for each rank. By default a node's cores are shared out among its ranks.
        collectives: `"mpi"` for MPI's own collectives, `"messages"` for point-to-point messages, or `"auto"` to choose
            by the size of each group. By default `MPIPAR_COLLECTIVES`, or `"auto"`. Rank 0's setting holds for all.
    """
    start(comm, timeout, threads, collectives)


def rank() -> int:
    """This process's number, from 0."""
    return now.engine.rank


def world_size() -> int:
    """The number of ranks. It is 1 without `mpirun`."""
    return now.engine.grid.size


def barrier() -> None:
    """Wait until every rank has arrived."""
    if not now.engine.records:
        session().world.extremes([], "barrier")


def print(*values: Any, **options: Any) -> None:
    """Python's `print`, on rank 0 alone, flushed."""
    if rank() == 0:
        builtins.print(*values, **{"flush": True, **options})


@contextmanager
def record_collectives() -> Iterator[list[Collective]]:
    """Give a list that fills with what this rank communicates, hash comparisons aside."""
    log: list[Collective] = []
    with hooked(watchers, lambda collective, involved: log.append(collective) if involved else None):
        yield log


@contextmanager
def forbid_collectives(*kinds: str) -> Iterator[None]:
    """Make a collective of these kinds, or of any if none is given, a CommunicationError on every rank."""
    for kind in kinds:
        if kind not in KINDS:
            raise ArgumentError(f"there is no collective {kind!r}; the kinds are {', '.join(KINDS)}")

    def check(collective: Collective, involved: bool) -> None:
        if not kinds or collective.kind in kinds:
            raise CommunicationError(
                f"{collective.kind} is forbidden here, but {collective.where} needs one ({collective.what}) "
                f"for: {collective.why}; lay the operands out so that their cuts agree"
            )

    with hooked(watchers, check):
        yield
