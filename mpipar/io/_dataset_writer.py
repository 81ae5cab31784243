"""Writes each rank's block into an HDF5 or Zarr dataset. Their libraries are known only by their attributes."""

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from mpipar._base.digest import text_digest
from mpipar._base.errors import ArgumentError, DTypeError, MismatchError, ShapeError
from mpipar._ir.context import now, setting
from mpipar._ir.graph import Value
from mpipar._partition.calls import move
from mpipar._runtime.consensus import agree, from_all_ranks, from_one_rank, raising_together
from mpipar._runtime.state import host_block
from mpipar._sharding.layout import Box, Shape, TensorType, edges
from mpipar._sharding.ragged import Ragged
from mpipar._tensor.datasets import as_dataset_error, read_box
from mpipar._tensor.operands import Operand, as_tensor
from mpipar._tensor.tensor import read

_SLAB_BYTES = 1 << 26
_DOING = "write the dataset"
_PRIVATE_STORES = "MemoryStore", "KVStore", "ZipStore"
"""Zarr's stores that processes cannot have open together."""
_OPEN_IT = "pass a function that opens the file, as in write_dataset(x, lambda: h5py.File(path, 'r+'), 'name')"


class _Storage(NamedTuple):
    """How a dataset is stored."""

    kind: str
    """`"zarr"`, `"mpio"` or `"other"`."""
    unit: Shape
    """The shape of what is written as a whole: a shard, a chunk or an element."""


class _Sample(NamedTuple):
    """An element as the rank that wrote it reads it back. Another rank that has the same dataset finds it too."""

    rank: int
    box: Box
    data: bytes


def write_dataset(x: Operand, dataset: Any, name: str | None = None) -> None:
    """Fill an existing HDF5 or Zarr dataset with `x`. Each rank writes its own block, and none gathers the tensor.

    It is not atomic: after a failure, which every rank raises, a part may have been written.

    Args:
        x: A tensor under any layout, of the dataset's shape and dtype.
        dataset: A Zarr array, or a dataset that h5py has open with the mpio driver: all ranks write at once. Or a
            function that opens a dataset, or returns a context manager for one: ranks then call it, write and close
            in turn, as an ordinary HDF5 file requires.
        name: Write to `dataset[name]`, where `dataset` is or opens a file or a group.
    """
    x, engine, in_turn = as_tensor(x), now.engine, callable(dataset)
    type = x._value.type
    agree(
        hash((type.digest, in_turn, text_digest(repr(name)))),
        f"the {type} tensor to write, or its dataset",
        "pass the same arguments on every rank",
    )
    if engine.records:
        return

    @as_dataset_error(_DOING)
    def inspect() -> _Storage:
        with _opened(dataset, name) as found:
            return _checked(found, type, is_shared=False)

    if in_turn:
        storage = from_one_rank(0, inspect, _DOING)
    else:
        with raising_together(_DOING), as_dataset_error(_DOING):
            dataset = dataset if name is None else dataset[name]
            storage = _checked(dataset, type, is_shared=engine.grid.size > 1)
        agree(text_digest(repr(storage)), f"the dataset's chunks, {storage.unit}", "open one dataset on every rank")
    with setting(taping=False, stage=None):
        value = move(read(x), type.layout.settled, "a pending sum is saved")
        if storage.kind == "zarr":
            value = _on_whole_chunks(value, storage.unit)
    first_of_box = {value.type.box(rank): rank for rank in reversed(value.type.layout.grid.ranks)}
    writers = sorted(rank for box, rank in first_of_box.items() if box and all(box.shape))

    def write(earlier: list[_Sample]) -> Iterator[_Sample | None]:
        with _opened(dataset, name) if in_turn else nullcontext(dataset) as found:
            if in_turn:
                _checked(found, type, is_shared=False)
                _find(found, earlier)
            sample = yield from _write_block(found, value, storage.unit)
        yield sample

    samples: list[_Sample] = []
    for turn in [[rank] for rank in writers] if in_turn else [writers]:
        samples = _in_step(write(samples) if engine.rank in turn else iter(()))
    if not in_turn and storage.kind == "zarr":
        with raising_together(_DOING), as_dataset_error(_DOING):
            _find(dataset, [sample for sample in samples if sample.rank < engine.rank][-1:])


@contextmanager
def _opened(opener: Callable[[], Any], name: str | None) -> Iterator[Any]:
    """The dataset that a function opens. Its file is closed afterwards."""
    with ExitStack() as stack:
        found = opener()
        if isinstance(found, AbstractContextManager):
            found = stack.enter_context(found)
        elif hasattr(found, "file"):
            stack.callback(found.file.close)
        yield found if name is None else found[name]


def _checked(dataset: Any, type: TensorType, is_shared: bool) -> _Storage:
    """Raise unless the dataset fits the tensor and, if all ranks have it open, lets them write at once."""
    title = dataset.__class__.__name__
    driver = getattr(getattr(dataset, "file", None), "driver", None)  # collective under mpio, so before any error
    if not all(hasattr(dataset, name) for name in ("shape", "dtype", "__setitem__")):
        raise DTypeError(f"expected a dataset, not a {title}; name the dataset of a file or a group, or {_OPEN_IT}")
    if dataset.shape is None or tuple(dataset.shape) != type.shape:
        raise ShapeError(f"cannot write {type} to a dataset of shape {dataset.shape}; create it with shape=x.shape")
    if np.dtype(dataset.dtype).newbyteorder("=") != type.dtype:
        raise DTypeError(
            f"cannot write {type} to a dataset of {dataset.dtype}; create it with dtype=x.dtype, or use x.astype"
        )
    if getattr(dataset, "scaleoffset", None) is not None and type.dtype.kind == "f" and now.engine.grid.size > 1:
        raise ArgumentError("scaleoffset would round a chunk again for each rank that writes to it; use another filter")
    chunks = getattr(dataset, "shards", None) or getattr(dataset, "chunks", None)
    if hasattr(dataset, "store") and chunks is not None:
        kind, store = "zarr", dataset.store.__class__.__name__
        if is_shared and store in _PRIVATE_STORES:
            raise ArgumentError(f"ranks cannot share a Zarr array in a {store}; keep it in a folder that all can see")
    else:
        kind = "mpio" if driver == "mpio" else "other"
        if is_shared and kind == "other":
            raise ArgumentError(f"several ranks cannot have this {title} open for writing; close it, and {_OPEN_IT}")
        if is_shared and dataset.id.get_create_plist().get_nfilters():  # after a failed write, closing would hang
            raise ArgumentError(
                f"ranks cannot write at once to a dataset with compression or another filter; close it and, without "
                f"the mpio driver, {_OPEN_IT}"
            )
    return _Storage(kind, tuple(max(int(size), 1) for size in chunks or (1,) * type.ndim))


def _on_whole_chunks(value: Value, unit: Shape) -> Value:
    """`value` with each cut moved to the nearest edge of a chunk. Of two ranks that write one chunk, one would lose."""
    layout = value.type.layout
    cuts = [edges(size, tuple(layout.grid.shape[a] for a in axes)) for size, axes in zip(value.shape, layout.dims)]
    moved = [
        np.where(ends == size, size, np.minimum((ends + step // 2) // step * step, size))
        for ends, size, step in zip(cuts, value.shape, unit)
    ]
    if all(map(np.array_equal, cuts, moved)):
        return value
    aligned = Ragged(layout.grid, layout.dims, (), tuple(tuple(ends.tolist()) for ends in moved))
    return move(value, aligned, "write_dataset, to whole chunks")


def _write_block(dataset: Any, value: Value, unit: Shape) -> Generator[None, None, _Sample]:
    """Write this rank's block in slabs of whole chunks, and yield after each."""
    rank, block = now.engine.rank, host_block(value)
    box = value.type.box(rank)
    assert box is not None
    if not block.ndim:
        dataset[()] = block
    else:
        dim = int(np.argmax(np.divide(box.shape, unit)))
        start, size = box.start[dim], box.shape[dim]
        step = unit[dim] * math.ceil(_SLAB_BYTES * size / (block.nbytes * unit[dim]))
        for edge in range(start - start % step, start + size, step):
            low, high = max(edge, start), min(edge + step, start + size)
            slab = block[(slice(None),) * dim + (slice(low - start, high - start),)]
            dataset[(*box.slices[:dim], slice(low, high), *box.slices[dim + 1 :])] = slab
            yield
    index = np.unravel_index(np.argmax(block != 0), block.shape)  # a zero is also found where nothing was written
    element = Box(tuple(int(first + offset) for first, offset in zip(box.start, index)), (1,) * block.ndim)
    return _Sample(rank, element, np.asarray(read_box(dataset, element)).tobytes())


def _find(dataset: Any, samples: list[_Sample]) -> None:
    """Raise if this rank does not see what others have written."""
    for sample in samples:
        if np.asarray(read_box(dataset, sample.box)).tobytes() != sample.data:
            raise MismatchError(
                f"rank {now.engine.rank} does not find what rank {sample.rank} has written, so the dataset is "
                "incomplete; open one dataset on a file system that all ranks share, in a mode that keeps its contents"
            )


def _in_step(work: Iterator[_Sample | None]) -> list[_Sample]:
    """Run every rank's `work`, and return the samples that it yields.

    Ranks meet after each slab, so the limit on a wait applies to a slab and not to a whole turn.
    """
    samples: list[_Sample] = []
    while True:
        with raising_together(_DOING), as_dataset_error(_DOING):
            own = list(islice(work, 1))
        told = [item for items in from_all_ranks(own, _DOING) for item in items]
        samples += filter(None, told)
        if None not in told:
            return sorted(samples)
