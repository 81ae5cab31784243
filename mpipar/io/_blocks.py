"""Moves each rank's blocks between tensors and the arrays in a file."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from mpipar._base.digest import text_digest
from mpipar._ir.context import now, setting
from mpipar._ir.graph import Value
from mpipar._partition.calls import move
from mpipar._runtime.consensus import agree, from_all_ranks
from mpipar._runtime.state import host_block
from mpipar._sharding.layout import Box, Shape, TensorType, all_boxes
from mpipar._tensor.host import holding
from mpipar._tensor.tensor import Tensor, read
from mpipar.io._atomic import replace_file
from mpipar.io._checksums import MODULUS, block_checksum, totals
from mpipar.io._errors import FormatError, listed
from mpipar.io._stripes import Source, own_stripes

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
    checksum: int | None = None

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
    return _read(file, stored, type)[0]


def _read(file: BinaryIO, stored: Stored, type: TensorType) -> tuple[Value, int]:
    """The value and, if the array has a checksum, this rank's addend of it, taken before any conversion."""
    rank, layout = now.engine.rank, type.layout
    value = holding(type, np.broadcast_to(np.zeros((), type.dtype), type.local_shape(rank)), text_digest(repr(stored)))
    box, coordinate = type.box(rank), layout.grid.coordinate(rank) or ()
    if box is None or value.data is None or not value.data.size or any(coordinate[axis] for axis in layout.pending):
        return value, 0
    shape, box, block = stored.row_major(box, value.data)
    row_bytes, addend = stored.nbytes // shape[0], 0
    step = max(1, _SLAB_BYTES // row_bytes)
    for first in range(0, len(block), step):  # a mapped page counts as memory, so map only a slab at a time
        rows, offset = block[first : first + step], stored.offset + (box.start[0] + first) * row_bytes
        mapped = np.asarray(np.memmap(file, stored.dtype, "r", offset, (len(rows), *shape[1:])))
        rows[...] = mapped = mapped[(slice(None), *box.slices[1:])]
        if stored.checksum is not None:
            addend += block_checksum(mapped, (box.start[0] + first, *box.start[1:]))
    return value, addend % MODULUS


class CheckedReader:
    """Reads values, and then compares what all the ranks have read with the arrays' checksums."""

    def __init__(self) -> None:
        self._reads: list[tuple[str, Stored, TensorType, int]] = []

    def read(self, file: BinaryIO, key: str, stored: Stored, type: TensorType) -> Value:
        """As `read_value`, for the array `key`. It does not communicate."""
        value, addend = _read(file, stored, type)
        if stored.checksum is not None:
            self._reads.append((key, stored, type, addend))
        return value

    def verify(self, path: Path, cure: str) -> None:
        """Raise on every rank if an array that was read whole, in any replica, differs from what was saved."""
        if now.engine.records:
            return
        found = totals([addend for *_, addend in self._reads], [type for _, _, type, _ in self._reads])
        arrays: dict[tuple[str, Stored], dict[tuple[int, int], set[int]]] = {}
        for (key, stored, type, _), replicas in zip(self._reads, found):
            parts = arrays.setdefault((key, stored._replace(column=0)), {})
            parts.setdefault((stored.column, type.size), set()).update(replicas)
        damaged = [
            repr(key)
            for (key, stored), parts in arrays.items()
            if sum(size for _, size in parts) == math.prod(stored.shape)
            and (max(map(len, parts.values())) > 1 or sum(map(min, parts.values())) % MODULUS != stored.checksum)
        ]
        if damaged:
            raise FormatError(
                f"{path} is damaged: wrong checksum of {listed(damaged)}; nothing has been loaded. "
                f"Use another copy or, to take the data as it is, {cure}"
            )


def values_to_write(path: Path, parts: Sequence[tuple[Stored, Tensor]]) -> list[tuple[Stored, Value]]:
    """The tensors' values, with pending sums reduced. All ranks must have passed the same parts."""
    described = repr([(stored, tensor._value.type.digest) for stored, tensor in parts])
    agree(text_digest(described), f"the tensors to write to {path}", "pass the same state on every rank")
    with setting(taping=False, stage=None):
        return [(at, move(read(x), x._value.type.layout.settled, "a pending sum is saved")) for at, x in parts]


def checksums_of(parts: Sequence[tuple[Stored, Value]]) -> list[int]:
    """Each value's addend of its array's checksum. Collective."""
    if now.engine.records:
        return [0] * len(parts)
    addends = []
    for stored, value in parts:
        source = _source(stored, value, 0)
        mine = source.starts[source.ranks == now.engine.rank].tolist()
        addends.append(block_checksum(source.block, mine[0]) if mine else 0)
    return [replicas[0] for replicas in totals(addends, [value.type for _, value in parts])]


def write_values(path: Path, head: bytes, parts: Sequence[tuple[Stored, Value]]) -> None:
    """Replace `path` by rank 0's `head`, a multiple of 64 bytes, and the values, whose offsets count from its end."""
    size, array = from_all_ranks(len(head), f"write {path}")[0], np.frombuffer(head, np.uint8)
    first = Source(0, array.dtype, (size,), np.array([0]), np.array([[0]]), np.array([[size]]), array)
    replace_file(path, own_stripes([first, *(_source(stored, value, size) for stored, value in parts)]))


def _source(stored: Stored, value: Value, start: int) -> Source:
    """The blocks of the value's first replica, with dims in the file's order."""
    layout, block = value.type.layout, np.empty(0) if value.data is None else host_block(value)
    replica_axes = tuple(axis for axis in range(len(layout.grid.shape)) if axis not in layout.cut_axes)
    first = layout.grid.index_along(replica_axes) == 0
    if not stored.shape:
        starts, stops, shape, block = np.array([[0]]), np.array([[1]]), (1,), block.reshape(-1)
        return Source(start + stored.offset, stored.dtype, shape, layout.grid.array[first], starts, stops, block)
    shift = (*(0,) * (len(stored.shape) - 1), stored.column)
    starts, stops = (bounds[first] + shift for bounds in all_boxes(value.shape, layout))
    order = slice(None, None, -1 if stored.fortran else 1)
    return Source(
        start + stored.offset,
        stored.dtype,
        stored.shape[order],
        layout.grid.array[first],
        starts[:, order],
        stops[:, order],
        block.T if stored.fortran else block,
    )
