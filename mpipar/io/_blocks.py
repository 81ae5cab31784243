"""Moves each rank's blocks between tensors and the arrays in a file."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from mpipar._base.digest import text_digest
from mpipar._graph.context import now, setting
from mpipar._graph.primitive import move
from mpipar._graph.value import Value
from mpipar._sharding.layout import Box, Shape, TensorType
from mpipar._tensor.host import holding
from mpipar._tensor.tensor import Tensor, read
from mpipar.io._atomic import replace_file
from mpipar.io._together import agree

_SLAB_BYTES = 1 << 24


class Stored(NamedTuple):
    """An array in a file. A tensor may be only a part of it, whose last dim starts at `column`."""

    offset: int
    dtype: np.dtype
    shape: Shape
    fortran: bool = False
    column: int = 0
    unknown_dtype: str | None = None
    """The file's name for a dtype that mpipar lacks. `dtype` and `shape` then describe the raw bytes."""

    @property
    def nbytes(self) -> int:
        """Its size in the file."""
        return math.prod(self.shape) * self.dtype.itemsize

    def row_major(self, box: Box, block: np.ndarray) -> tuple[Shape, Box, np.ndarray]:
        """The array's shape, a tensor's box in it, and a view of the box's block, with dims in the file's order."""
        if not self.shape:
            return (1,), Box((0,), (1,)), block.reshape(1)
        start = (*box.start[:-1], box.start[-1] + self.column)
        if self.fortran:
            return self.shape[::-1], Box(start[::-1], box.shape[::-1]), block.T
        return self.shape, Box(start, box.shape), block


def read_value(file: BinaryIO, stored: Stored, type: TensorType) -> Value:
    """A value of `type`, of which this rank reads its own block. Of a pending sum, one addend has it all."""
    rank, layout = now.engine.rank, type.layout
    value = holding(type, np.broadcast_to(np.zeros((), type.dtype), type.local_shape(rank)), text_digest(repr(stored)))
    box, coordinate = type.box(rank), layout.grid.coordinate(rank) or ()
    if box is None or value.data is None or not value.data.size or any(coordinate[axis] for axis in layout.pending):
        return value
    shape, box, block = stored.row_major(box, value.data)
    row_bytes = stored.nbytes // shape[0]
    step = max(1, _SLAB_BYTES // row_bytes)
    for first in range(0, len(block), step):  # a mapped page counts as memory, so map only a slab at a time
        rows, offset = block[first : first + step], stored.offset + (box.start[0] + first) * row_bytes
        rows[...] = np.memmap(file, stored.dtype, "r", offset, (len(rows), *shape[1:]))[(slice(None), *box.slices[1:])]
    return value


def write_tensors(path: Path, head: bytes, parts: Sequence[tuple[Stored, Tensor]]) -> None:
    """Replace `path` by `head` and the tensors, whose offsets count from its end. Each block is written by one rank."""
    described = repr([(stored, tensor._value.type.digest) for stored, tensor in parts])
    agree(text_digest(described), f"the tensors to write to {path}", "pass the same state on every rank")
    with setting(taping=False, stage=None):
        values = [move(read(x), x._value.type.layout.settled, "a pending sum is saved") for _, x in parts]

    def fill(descriptor: int, start: int) -> None:
        for (stored, _), value in zip(parts, values):
            box = value.type.box(now.engine.rank)
            if box is not None and value.data is not None and value.data.size and _is_first_replica(value.type):
                _write_block(descriptor, start + stored.offset, stored.dtype, *stored.row_major(box, value.data))

    replace_file(path, head, fill)


def _is_first_replica(type: TensorType) -> bool:
    coordinate = type.layout.grid.coordinate(now.engine.rank) or ()
    return not any(index for axis, index in enumerate(coordinate) if axis not in type.layout.cut_axes)


def _write_block(descriptor: int, offset: int, dtype: np.dtype, shape: Shape, box: Box, block: np.ndarray) -> None:
    """One write for each run of elements that lie together. Through a memory map, a full disk would be a crash."""
    last_cut = max((dim for dim in range(len(shape)) if box.shape[dim] != shape[dim]), default=0)
    strides = [math.prod(shape[dim + 1 :]) * dtype.itemsize for dim in range(len(shape))]
    starts = np.array(offset + sum(start * stride for start, stride in zip(box.start, strides)), np.int64)
    for size, stride in zip(box.shape[:last_cut], strides):
        starts = np.add.outer(starts, np.arange(size) * stride)
    runs = np.ascontiguousarray(block, dtype).reshape(starts.size, -1).view(np.uint8)
    for position, run in zip(starts.flat, runs):
        done = 0
        while done < len(run):
            done += os.pwrite(descriptor, run[done:].data, int(position) + done)
