"""The host's access to a plan's memory, for the transport and for small results."""

from collections.abc import Sequence

import numpy as np

from mpipar._backends.interface import Backend, Storage
from mpipar._base import dtypes
from mpipar._compiler.program import ARENA, Call, View
from mpipar._transport.transfer import Transfer
from mpipar._transport.world import World


def storage_of_view(view: View, storages: Sequence[Storage]) -> Storage:
    """The bytes of a contiguous view, in a run with these storages in its slots."""
    start = view.buffer.offset + view.offset * view.dtype.itemsize
    return storages[view.buffer.slot or ARENA].part(start, view.size * view.dtype.itemsize)


class Mirror:
    """A contiguous view as a NumPy `array`: the memory itself if the host can address it, or else a copy."""

    def __init__(self, backend: Backend, view: View, storages: Sequence[Storage]) -> None:
        self._backend, self._view = backend, view
        shared = backend.host_array(storage_of_view(view, storages), view.shape, view.dtype) if view.size else None
        self.array = np.empty(view.shape, view.dtype) if shared is None else shared
        self.is_copy = shared is None and view.size > 0

    def download(self, storages: Sequence[Storage]) -> np.ndarray:
        """The array, brought up to date."""
        if self.is_copy:
            self._backend.copy(self.array, storage_of_view(self._view, storages))
        return self.array

    def upload(self, storages: Sequence[Storage]) -> None:
        """Make what has been written to the array the view's contents."""
        if self.is_copy:
            self._backend.copy(storage_of_view(self._view, storages), self.array)


class BoundTransfer:
    """The transfer of a `start` call, bound to the places of its views."""

    def __init__(self, world: World, backend: Backend, call: Call, storages: Sequence[Storage]) -> None:
        assert call.bucket is not None and call.scratch is not None
        scratch = Mirror(backend, View(call.scratch, dtypes.uint8, (call.scratch.nbytes,), (1,)), storages)
        sources, targets = ([Mirror(backend, view, storages) for view in side] for side in (call.inputs, call.outputs))
        self.transfer = Transfer(
            world, call.bucket, scratch.array, [x.array for x in sources], [x.array for x in targets]
        )
        self._world = world
        self._downloads, self._uploads = ([x for x in side if x.is_copy] for side in (sources, targets))

    def start(self, tag: int, storages: Sequence[Storage]) -> None:
        """Post the messages."""
        for mirror in self._downloads:
            mirror.download(storages)
        self.transfer.start(tag)
        self._world.in_flight[self.transfer] = None

    def wait(self, storages: Sequence[Storage]) -> None:
        """Block until the results are in their views."""
        self._world.wait(self.transfer)
        for mirror in self._uploads:
            mirror.upload(storages)
