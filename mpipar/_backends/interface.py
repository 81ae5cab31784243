"""What a back end provides: memory, eager evaluation, and kernels for a rank's program.

Above this folder memory is opaque. An eager value holds an array of the back end or a NumPy array, a plan works on
Storages, and the host sees either only through `copy`, `to_host` or `host_array`.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mpipar._base.errors import Error
from mpipar._compiler.program import Call, Program
from mpipar._compiler.target import Target
from mpipar._sharding.layout import Shape

Action = Callable[[], object]


class BuildError(Exception):
    """A back end cannot make kernels: there is no compiler, or nowhere to put what it makes."""


class RejectedSourceError(BuildError, Error, RuntimeError):
    """A compiler that works has rejected mpipar's own code. That is a bug, which falling back would hide."""


class Storage:
    """A run of a back end's memory."""

    __slots__ = "address", "nbytes", "owner", "sharers"

    def __init__(self, address: int, nbytes: int, owner: Any) -> None:
        self.address, self.nbytes = address, nbytes
        """The address only tells places apart. Nobody but the back end may follow it."""
        self.owner = owner
        """Whatever keeps the memory alive."""
        self.sharers: set[int] = set()
        """An entry for each live Claim. Memory that has sharers must not be overwritten."""

    def part(self, offset: int, nbytes: int) -> "Storage":
        """Some of its bytes."""
        return Storage(self.address + offset, nbytes, self.owner)


class Claim:
    """Counts as a sharer of a storage while it lives. An array of a storage holds one, and so do views of the array."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        storage.sharers.add(id(self))

    def __del__(self) -> None:
        self.storage.sharers.discard(id(self))


class Walk(NamedTuple):
    """Where a slot of a loop's body lies: `stride` bytes further on for each turn, from `even` or `odd` by turns."""

    even: Storage
    odd: Storage
    stride: int = 0

    @staticmethod
    def still(storage: Storage) -> "Walk":
        """The same place on every turn."""
        return Walk(storage, storage)

    def at(self, turn: int) -> Storage:
        """Its place on one turn."""
        origin = self.odd if turn % 2 else self.even
        return origin.part(turn * self.stride, origin.nbytes) if self.stride else origin


Loop = Callable[[Sequence[Walk], range], None]
"""Runs some turns of a loop, given a Walk for each slot of its body."""


class Frame:
    """A program's kernels, with the places of one run at a time. It keeps no memory alive."""

    def place(self, storages: Sequence[Storage], moved: Container[int]) -> None:
        """Take a storage for each of the program's slots, of which those in `moved` are not where they were."""
        raise NotImplementedError

    def action(self, calls: Sequence[Call]) -> Action:
        """A function that carries out one call, or several that are all `chained`."""
        raise NotImplementedError

    def loop(self, calls: Sequence[Call]) -> Loop | None:
        """A function that repeats calls which are all `chained` without returning to Python, if the back end can."""
        return None


@dataclass
class Kernels:
    """What a back end has prepared for a program and its bodies."""

    new_frame: Callable[[Program], Frame]
    chained: Container[Call] = ()
    """The calls that can follow each other without a return to Python."""
    scratch_bytes: Mapping[Program, int] = field(default_factory=dict)
    """The memory that kernels need after the end of each program's arena, if any."""


class Backend(Target):
    """Memory and kernels of one kind. `evaluate` and `to_host`, which a Target has too, serve eager calls."""

    fallback: "Backend | None" = None
    """What runs the same programs on the same memory, if `load` fails on some rank."""

    def allocate(self, nbytes: int) -> Storage:
        """New memory, aligned to a cache line."""
        raise NotImplementedError

    def copy(self, target: Storage | np.ndarray, source: Storage | np.ndarray) -> None:
        """Copy all of `source`. Either may be a contiguous NumPy array."""
        raise NotImplementedError

    def array_of(self, storage: Storage, shape: Shape, dtype: np.dtype) -> Any:
        """An array for eager calls, which shares the storage and holds a Claim on it."""
        raise NotImplementedError

    def storage_of(self, array: Any) -> Storage:
        """The elements of an array of the back end, or of NumPy, in row-major order. It must not be written to."""
        raise NotImplementedError

    def host_array(self, storage: Storage, shape: Shape, dtype: np.dtype) -> np.ndarray | None:
        """The storage itself as a NumPy array that does not keep it alive, if the host can address it."""
        return None

    def load(self, program: Program, threads: int) -> Kernels:
        """Prepare the kernels of a program and of its bodies. May raise BuildError."""
        raise NotImplementedError

    def source(self, call: Call, rank: int, name: str) -> str | None:
        """The code that is generated for a call, as a function called `name`. Needs no compiler."""
        return None
