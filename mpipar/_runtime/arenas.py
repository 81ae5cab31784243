"""The memory for temporaries that runs lease."""

import weakref
from contextlib import suppress
from functools import cache

from mpipar._backends.interface import Backend, Storage


class ArenaPool:
    """Lends arenas to runs. Plans that run one after another use the same one; nested or concurrent ones do not.

    No idle arena is larger than the largest plan that is alive needs.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._idle: list[Storage] = []
        self._needs: dict[int, int] = {}

    def register(self, plan: object, nbytes: int) -> None:
        """Note what `plan` will ask for, for as long as it lives."""
        self._needs[id(plan)] = nbytes
        weakref.finalize(plan, self._forget, id(plan)).atexit = False

    def lease(self, nbytes: int) -> Storage:
        """An arena of at least this size, which nobody else gets until it is released."""
        try:
            if (arena := self._idle.pop()).nbytes >= nbytes:
                return arena
            del arena  # before its successor is allocated
        except IndexError:
            pass
        return self._backend.allocate(nbytes)

    def release(self, arena: Storage) -> None:
        """Take a leased arena back."""
        self._idle.append(arena)

    def _forget(self, plan: int) -> None:
        del self._needs[plan]
        largest = max(self._needs.copy().values(), default=-1)
        for arena in self._idle.copy():
            with suppress(ValueError):  # another thread has leased it
                if arena.nbytes > largest:
                    self._idle.remove(arena)


@cache
def pool_of(backend: Backend) -> ArenaPool:
    """The one pool for a back end's memory."""
    return ArenaPool(backend)
