"""Host memory, and programs that run on NumPy."""

import ctypes
from collections.abc import Container, Sequence
from functools import partial
from typing import Any

import numpy as np

from mpipar._backends.interface import Action, Backend, Claim, Frame, Kernels, Storage
from mpipar._backends.numpy.interpret import evaluate, interpret
from mpipar._compiler.program import ALIGNMENT, Call, Program, View, aligned
from mpipar._sharding.layout import Shape


class NumpyBackend(Backend):
    """Its arrays are NumPy's. It fuses nothing."""

    evaluate = staticmethod(evaluate)

    def to_host(self, array: np.ndarray) -> np.ndarray:
        """The array itself."""
        return array

    def allocate(self, nbytes: int) -> Storage:
        """New memory, aligned to a cache line."""
        raw = np.empty(nbytes + ALIGNMENT, np.uint8)
        return Storage(aligned(ctypes.addressof(ctypes.c_char.from_buffer(raw.data))), nbytes, raw)

    def copy(self, target: Storage | np.ndarray, source: Storage | np.ndarray) -> None:
        """Copy all of `source`."""
        ctypes.memmove(_address(target), _address(source), source.nbytes)

    def array_of(self, storage: Storage, shape: Shape, dtype: np.dtype) -> np.ndarray:
        """Every view of the array refers to one buffer object, which holds the claim."""
        memory = _memory(storage.address, storage.nbytes)
        memory.claim = Claim(storage)
        return np.ndarray(shape, dtype, memory)

    def storage_of(self, array: np.ndarray) -> Storage:
        """The array's own memory, unless it is strided."""
        if not (array.flags.c_contiguous and array.flags.aligned):
            array = array.copy()
        return Storage(array.ctypes.data, array.nbytes, array)

    def host_array(self, storage: Storage, shape: Shape, dtype: np.dtype) -> np.ndarray:
        """The storage itself."""
        return np.ndarray(shape, dtype, _memory(storage.address, storage.nbytes))

    def load(self, program: Program, threads: int) -> Kernels:
        """There is nothing to prepare."""
        return Kernels(lambda _: NumpyFrame(program.rank))


class NumpyFrame(Frame):
    """Keeps arrays over the memory of each call that it has an action for."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._addresses: list[int] = []
        self._slots: dict[Call, set[int | None]] = {}
        self._arrays: dict[Call, tuple[list[np.ndarray], list[np.ndarray]]] = {}

    def place(self, storages: Sequence[Storage], moved: Container[int]) -> None:
        """Drop the arrays over slots that have moved."""
        self._addresses = [storage.address for storage in storages]
        for call in [call for call in self._arrays if any(slot in moved for slot in self._slots[call])]:
            del self._arrays[call]

    def action(self, calls: Sequence[Call]) -> Action:
        """Interprets one call."""
        (call,) = calls
        self._slots[call] = {buffer.slot for buffer in call.buffers()}
        return partial(self._interpret, call)

    def _interpret(self, call: Call) -> None:
        if call not in self._arrays:
            self._arrays[call] = [*map(self._array, call.inputs)], [*map(self._array, call.outputs)]
        interpret(call, self._rank, *self._arrays[call])

    def _array(self, view: View) -> np.ndarray:
        buffer, size = view.buffer, view.dtype.itemsize
        assert buffer.slot is not None
        if not view.size:
            return np.empty(view.shape, view.dtype)
        memory = _memory(self._addresses[buffer.slot] + buffer.offset, buffer.nbytes)
        return np.ndarray(view.shape, view.dtype, memory, view.offset * size, [step * size for step in view.strides])


def _memory(address: int, nbytes: int) -> Any:
    return (ctypes.c_char * nbytes).from_address(address)


def _address(memory: Storage | np.ndarray) -> int:
    return memory.address if isinstance(memory, Storage) else memory.ctypes.data
