"""Who is told about collectives before they start, and about a plan's calls when they are done."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from mpipar._compiler.program import Call
from mpipar._sharding.collective import Collective

Watcher = Callable[[Collective, bool], None]
"""Gets each collective of the world, and whether this rank has a part in it. It may raise to stop it."""

watchers: list[Watcher] = []

Observer = Callable[[Call, float, float, float | None], None]
"""Gets each call of a plan, the `perf_counter` at its start and stop and, for a wait, when the transfer ended."""

observers: list[Observer] = []


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Tell `watcher` about the collectives of a block."""
    watchers.append(watcher)
    try:
        yield
    finally:
        watchers.remove(watcher)


def announce(collectives: Iterable[tuple[Collective, bool]]) -> None:
    """Tell every watcher."""
    for collective, involved in collectives:
        for watcher in reversed(watchers):
            watcher(collective, involved)
