"""State that plans overwrite where it lies."""

import math
import weakref
from collections.abc import Callable

import numpy as np

from mpipar._backends.interface import Storage
from mpipar._backends.selection import selected
from mpipar._ir.context import now
from mpipar._ir.graph import Value
from mpipar._sharding.layout import TensorType


class ResidentValue(Value):
    """A tensor's value in storage that a plan allocated for it. It is never an operand, so only its tensor has it.

    Eager calls get a snapshot, which counts as a sharer of the storage for as long as it or any view of it lives.
    """

    def __init__(self, like: Value, storage: Storage) -> None:
        super().__init__(like.type)
        self.storage = storage
        self.digest, self.role, self.tracked, self.owner = like.digest, like.role, like.tracked, like.owner
        self._snapshot: Callable[[], Value | None] = lambda: None

    def snapshot(self) -> Value:
        """An ordinary value that shares the storage. The tape sees one leaf, however often it is taken."""
        value = self._snapshot()
        if value is None:
            shape = self.type.local_shape(now.engine.rank)
            value = Value(self.type, selected.backend.array_of(self.storage, shape, self.dtype))
            value.digest, value.role, value.tracked, value.owner = self.digest, self.role, self.tracked, self.owner
            self._snapshot = weakref.ref(value)
        return value


def copy_on_write(value: Value) -> ResidentValue:
    """Copy state that others may see into private storage, which plans may overwrite."""
    storage = selected.backend.allocate(value.storage.nbytes)
    selected.backend.copy(storage, value.storage)
    return ResidentValue(value, storage)


def uninitialized(type: TensorType) -> ResidentValue:
    """State that holds anything until a plan writes to it. Pages that nothing touches take no time and no memory."""
    nbytes = math.prod(type.local_shape(now.engine.rank)) * type.dtype.itemsize
    return ResidentValue(Value(type), selected.backend.allocate(nbytes))


def host_block(value: Value) -> np.ndarray:
    """This rank's block of an eager value, as a NumPy array that must not be written to."""
    return selected.backend.to_host(value.data)
