"""What a transfer is made of: places in its arrays, and the messages, copies and sums between them.

Sums are done here and not by MPI, whose MAX drops NaN, which has no half precision, and whose non-blocking
reductions advance too little while a kernel runs. Every replica adds in the same order, so all get the same bits.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mpipar._base import dtypes
from mpipar._base.quiet import quiet_runner
from mpipar._sharding.hops import Hop
from mpipar._sharding.layout import Box, Shape

MESSAGE_BYTES = 1 << 30
"""Longer runs are cut into several messages, since some MPIs count in 32 bits."""

_COMBINE = {"sum": np.add, "max": np.maximum, "min": np.minimum}

Region = Callable[[list[np.ndarray]], np.ndarray]
"""Finds part of a block among a transfer's arrays: its scratch, then its sources, then its targets."""
Job = tuple[Any, ...]
"""A function, and a Region for each of its arguments."""


class Message(NamedTuple):
    """Bytes of one of the arrays."""

    peer: int
    array: int
    span: slice


class Round:
    """Copies `before` sending, the messages and collectives, copies `during` their flight and the work `after` it."""

    def __init__(self) -> None:
        self.before: list[Job] = []
        self.receives: list[Message] = []
        self.sends: list[Message] = []
        self.collectives: list[tuple[Hop, Place, Place]] = []
        """Each with its source and its target."""
        self.during: list[Job] = []
        self.after: list[Job] = []


def copy(target: np.ndarray, source: np.ndarray) -> None:
    """A job that copies."""
    target[...] = source


def zero(target: np.ndarray) -> None:
    """A job that clears."""
    target[...] = 0


def combiner(reduction: str) -> Callable[..., None]:
    """A function that writes the sum, maximum or minimum of its later arguments to its first."""
    return partial(_combine, _COMBINE[reduction])


def _combine(function: np.ufunc, target: np.ndarray, first: np.ndarray, *others: np.ndarray) -> None:
    total = np.empty(target.shape, np.float32) if target.dtype in dtypes.HALVES and others else target
    quietly = quiet_runner()
    for other in others:
        first = quietly(function, first, other, out=total, dtype=total.dtype)
    if first is not target:
        quietly(copy, target, first)


class Place(NamedTuple):
    """A contiguous block: one of the arrays, or a run of one."""

    array: int
    offset: int
    shape: Shape
    dtype: np.dtype
    is_run: bool = True
    """False if it is all of its array, in that array's shape."""

    def region(self, box: Box | None = None) -> Region:
        """The block, or a part of it."""
        array, offset, shape, dtype, is_run = self
        whole = box is None or box.shape == shape
        index: Any = (*box.slices, ...) if box else ...
        if not is_run:
            return (lambda arrays: arrays[array]) if whole else lambda arrays: arrays[array][index]
        if whole:
            return lambda arrays: np.ndarray(shape, dtype, arrays[array], offset)
        return lambda arrays: np.ndarray(shape, dtype, arrays[array], offset)[index]

    def run(self, start: int, shape: Shape) -> "Place":
        """A block of another shape that lies inside this one, from element `start` on."""
        return Place(self.array, self.offset + start * self.dtype.itemsize, shape, self.dtype)

    def messages(self, peer: int, box: Box) -> list[Message]:
        """Those that carry a contiguous part."""
        first = self.offset + self.dtype.itemsize * int(
            np.ravel_multi_index(box.start, self.shape) if self.shape else 0
        )
        return cut_into_messages(peer, self.array, first, first + self.dtype.itemsize * math.prod(box.shape))


def cut_into_messages(peer: int, array: int, start: int, stop: int) -> list[Message]:
    """Those that carry a run of bytes."""
    return [Message(peer, array, slice(at, min(at + MESSAGE_BYTES, stop))) for at in range(start, stop, MESSAGE_BYTES)]


class Scratch:
    """Hands out runs of the scratch array."""

    def __init__(self) -> None:
        self.used = 0

    def align(self) -> int:
        """Move on to the next cache line, and give its offset."""
        self.used = -(-self.used // 64) * 64
        return self.used

    def take(self, shape: Shape, dtype: np.dtype) -> Place:
        """The next run."""
        place = Place(0, self.used, shape, dtype)
        self.used += math.prod(shape) * dtype.itemsize
        return place
