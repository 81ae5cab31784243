"""Turns launches into the tables that the driver runs."""

import ctypes
from collections.abc import Container, Sequence
from functools import partial
from typing import Any

from mpipar._backends.c.launch import Launch
from mpipar._backends.c.library import Library, driver
from mpipar._backends.interface import Action, Loop, Storage, Walk
from mpipar._backends.numpy.backend import NumpyFrame
from mpipar._compiler.program import ARENA, Call, Program


class CFrame(NumpyFrame):
    """C kernels find their arrays through a table of the slots' addresses."""

    def __init__(self, program: Program, launches: dict[Call, Launch], library: Library) -> None:
        super().__init__(program.rank)
        self._launches, self._library, self._scratch_offset = launches, library, program.arena_bytes
        self._table: Any = (ctypes.c_void_p * program.slots)()

    def place(self, storages: Sequence[Storage], moved: Container[int]) -> None:
        """Write the addresses into the table."""
        super().place(storages, moved)
        self._table[:] = self._addresses

    def action(self, calls: Sequence[Call]) -> Action:
        """One call of the driver, or else of NumPy."""
        if calls[0] not in self._launches:
            return super().action(calls)
        return partial(driver().run, *self._entries(calls), self._table)

    def loop(self, calls: Sequence[Call]) -> Loop:
        """The driver works out each turn's addresses itself."""
        entries, count = self._entries(calls)

        def repeat(walks: Sequence[Walk], turns: range) -> None:
            moves = [number for walk in walks for number in (walk.even.address, walk.odd.address, walk.stride)]
            numbers = _array([count, len(walks), turns.start, turns.stop, *moves])
            driver().repeat(entries, numbers)

        return repeat

    def _entries(self, calls: Sequence[Call]) -> tuple[Any, int]:
        launches = [launch for call in calls for launch in self._launches[call].in_order()]
        return _array([number for launch in launches for number in self._entry(launch)]), len(launches)

    def _entry(self, launch: Launch) -> list[int]:
        """A call as `run` in driver.c reads it."""
        places = [ARENA, self._scratch_offset]
        for view in launch.views:
            places += [view.buffer.slot or ARENA, view.buffer.offset + view.offset * view.dtype.itemsize]
        kernel, flags = self._library.address(launch.body), launch.combines + 2 * launch.is_fallback
        return [kernel, launch.parts, flags, len(places) // 2, len(launch.numbers), *places, *launch.numbers]


def _array(numbers: Sequence[int]) -> Any:
    return (ctypes.c_int64 * len(numbers))(*numbers)
