"""Aligned arrays, the arenas that plans lease, and arrays over memory that somebody else owns."""

import ctypes
import math
import weakref
from contextlib import suppress
from typing import Any

import numpy as np

from mpipar._compiler.memory import ALIGNMENT
from mpipar._compiler.program import View
from mpipar._sharding.layout import Shape


def address_of(array: np.ndarray) -> int:
    """Where an array's first element is."""
    return array.ctypes.data


def allocate(shape: Shape, dtype: np.dtype) -> tuple[np.ndarray, int]:
    """An array that starts on a cache line, and its address."""
    raw = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(raw.data))
    skip = -address % ALIGNMENT
    return np.ndarray(shape, dtype, raw, skip), address + skip


class Arena:
    """Memory for the temporaries of one run."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.array, self.address = allocate((nbytes,), np.dtype(np.uint8))


class ArenaPool:
    """Lends arenas to runs. Plans that run one after another use the same one; nested or concurrent ones do not.

    No idle arena is larger than the largest plan that is alive needs.
    """

    def __init__(self) -> None:
        self._idle: list[Arena] = []
        self._needs: dict[int, int] = {}

    def register(self, plan: object, nbytes: int) -> None:
        """Note what `plan` will ask for, for as long as it lives."""
        self._needs[id(plan)] = nbytes
        weakref.finalize(plan, self._forget, id(plan)).atexit = False

    def lease(self, nbytes: int) -> Arena:
        """An arena of at least this size, which nobody else gets until it is released."""
        with suppress(IndexError):
            if (arena := self._idle.pop()).nbytes >= nbytes:
                return arena
            del arena  # before its successor is allocated
        return Arena(nbytes)

    def release(self, arena: Arena) -> None:
        """Take a leased arena back."""
        self._idle.append(arena)

    def _forget(self, plan: int) -> None:
        del self._needs[plan]
        largest = max(self._needs.copy().values(), default=-1)
        for arena in self._idle.copy():
            with suppress(ValueError):  # another thread has leased it
                if arena.nbytes > largest:
                    self._idle.remove(arena)


ARENAS = ArenaPool()


def borrowed(view: View, slots: list[int]) -> np.ndarray:
    """`view` as an array. It holds no reference to the memory, so that reference counts show who else does."""
    buffer, size = view.buffer, view.dtype.itemsize
    assert buffer.slot is not None
    if not view.size:
        return np.empty(view.shape, view.dtype)
    memory: Any = (ctypes.c_char * buffer.nbytes).from_address(slots[buffer.slot] + buffer.offset)
    return np.ndarray(view.shape, view.dtype, memory, view.offset * size, tuple(step * size for step in view.strides))
