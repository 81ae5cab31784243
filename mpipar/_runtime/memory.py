"""Aligned arrays, the arena that all plans share, and arrays over memory that somebody else owns."""

import ctypes
import math
import weakref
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
    """Memory for temporaries. Plans run one at a time, so they all use the largest one alive."""

    _largest: "weakref.ref[Arena] | None" = None

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.array, self.address = allocate((nbytes,), np.dtype(np.uint8))

    @classmethod
    def of_at_least(cls, nbytes: int) -> "Arena":
        """The shared arena, replaced by a larger one if need be."""
        arena = cls._largest() if cls._largest else None
        if arena is None or arena.nbytes < nbytes:
            arena = cls(nbytes)
            cls._largest = weakref.ref(arena)
        return arena


def borrowed(view: View, slots: list[int]) -> np.ndarray:
    """`view` as an array. It holds no reference to the memory, so that reference counts show who else does."""
    buffer, size = view.buffer, view.dtype.itemsize
    assert buffer.slot is not None
    if not view.size:
        return np.empty(view.shape, view.dtype)
    memory: Any = (ctypes.c_char * buffer.nbytes).from_address(slots[buffer.slot] + buffer.offset)
    return np.ndarray(view.shape, view.dtype, memory, view.offset * size, tuple(step * size for step in view.strides))
