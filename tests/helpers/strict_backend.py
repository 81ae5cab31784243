"""A back end whose memory the host cannot read except through `copy`, as a GPU's cannot.

Its addresses point nowhere, its arrays are no NumPy arrays, and new memory is full of NaNs.
"""

import itertools
import math
import weakref

import numpy as np

from mpipar._backends.interface import Backend, Claim, Frame, Kernels, Storage
from mpipar._backends.numpy.interpret import evaluate, interpret

SPACING = 1 << 40


class Allocation:
    def __init__(self, nbytes):
        self.bytes = np.full(nbytes, 0xFF, np.uint8)


class DeviceArray:
    def __init__(self, storage, shape, dtype):
        self._claim, self._form = Claim(storage), (shape, dtype)

    def __array__(self, *args, **kwargs):
        raise AssertionError("the host read a device array")


class StrictBackend(Backend):
    def __init__(self):
        self.copies = 0
        self._allocations, self._numbers = weakref.WeakValueDictionary(), itertools.count(1)

    def allocate(self, nbytes):
        number, allocation = next(self._numbers), Allocation(nbytes)
        self._allocations[number] = allocation
        return Storage(-number * SPACING, nbytes, allocation)

    def copy(self, target, source):
        self.copies += 1
        self._bytes(target)[: source.nbytes] = self._bytes(source)

    def array_of(self, storage, shape, dtype):
        return DeviceArray(storage, shape, dtype)

    def storage_of(self, array):
        if isinstance(array, DeviceArray):
            return array._claim.storage
        storage = self.allocate(array.nbytes)
        self.copy(storage, np.ascontiguousarray(array))
        return storage

    def to_host(self, array):
        if isinstance(array, np.ndarray):
            return array
        self.copy(host := np.empty(*array._form), array._claim.storage)
        return host

    def evaluate(self, block, arrays):
        results = evaluate(block, [*map(self.to_host, arrays)])
        return [DeviceArray(self.storage_of(x), x.shape, x.dtype) for x in results]

    def load(self, program, threads):
        return Kernels(lambda _: StrictFrame(self, program.rank))

    def memory_at(self, address, nbytes):
        """What a kernel on the device sees."""
        number, offset = divmod(address, SPACING)
        found = self._allocations[-number].bytes[offset : offset + nbytes]
        assert len(found) == nbytes, "an access beyond the end of an allocation"
        return found

    def _bytes(self, memory):
        if isinstance(memory, Storage):
            return self.memory_at(memory.address, memory.nbytes)
        assert memory.flags.c_contiguous
        return memory.reshape(-1).view(np.uint8)


class StrictFrame(Frame):
    def __init__(self, backend, rank):
        self._backend, self._rank = backend, rank

    def place(self, storages, moved):
        self._addresses = [storage.address for storage in storages]

    def action(self, calls):
        (call,) = calls
        return lambda: interpret(call, self._rank, [*map(self._array, call.inputs)], [*map(self._array, call.outputs)])

    def _array(self, view):
        if not math.prod(view.shape):
            return np.empty(view.shape, view.dtype)
        buffer, size = view.buffer, view.dtype.itemsize
        memory = self._backend.memory_at(self._addresses[buffer.slot] + buffer.offset, buffer.nbytes)
        return np.ndarray(view.shape, view.dtype, memory, view.offset * size, [n * size for n in view.strides])
