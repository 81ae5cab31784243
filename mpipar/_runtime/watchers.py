"""Who is told about collectives, before they start."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from mpipar._sharding.collective import Collective

Watcher = Callable[[Collective, bool], None]
"""Gets each collective of the world, and whether this rank has a part in it. It may raise to stop it."""

watchers: list[Watcher] = []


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
