"""Hooks for logs and profiles: collectives before they start, and calls when they are done."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from mpipar._compiler.program import Call
from mpipar._ir.primitive import Op
from mpipar._sharding.collective import Collective

Watcher = Callable[[Collective, bool], None]
"""Gets each collective of the world, and whether this rank has a part in it. It may raise to stop it."""

watchers: list[Watcher] = []

call_observers: list[Callable[[Call, float, float, float | None], None]] = []
"""Get each call of a plan, the `perf_counter` at its start and stop and, for a wait, when the transfer ended."""

eager_observers: list[Callable[[Op, float, float], None]] = []
"""Get each eager call, and the `perf_counter` at its start and stop."""

Hook = TypeVar("Hook")


@contextmanager
def hooked(hooks: list[Hook], hook: Hook) -> Iterator[None]:
    """Have `hook` in one of these lists for the length of a block."""
    hooks.append(hook)
    try:
        yield
    finally:
        hooks.remove(hook)


def announce(collectives: Iterable[tuple[Collective, bool]]) -> None:
    """Tell every watcher."""
    for collective, involved in collectives:
        for watcher in reversed(watchers):
            watcher(collective, involved)
