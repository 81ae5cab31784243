"""Reads each rank's block of an array that is stored elsewhere, such as an HDF5, Zarr or netCDF dataset."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from numbers import Integral
from typing import Any

import numpy as np

from mpipar._base import dtypes
from mpipar._base.digest import array_digest, text_digest
from mpipar._base.errors import Error, FileError, MismatchError, ShapeError
from mpipar._base.location import user_line
from mpipar._ir.context import now
from mpipar._ir.graph import Value
from mpipar._runtime.consensus import agree, from_all_ranks, raising_together
from mpipar._sharding.layout import Box, TensorType
from mpipar._sharding.placements import Placements
from mpipar._tensor.host import as_array, holding
from mpipar._tensor.mesh import ProcessMesh, layout_from
from mpipar._tensor.operands import as_shape

_IN_MEMORY = "__array_interface__", "__dlpack__", "iloc"
"""The arrays of NumPy, PyTorch, JAX and pandas have one of these. They are converted and compared whole."""


@contextmanager
def as_dataset_error(doing: str) -> Iterator[None]:
    """Turn whatever a dataset's library raises into an Error, which can be sent to the other ranks."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise FileError(f"rank {now.engine.rank} cannot {doing}: {type(error).__name__}: {error}") from error


def is_dataset(value: Any) -> bool:
    """Whether `value` has a shape, a NumPy dtype and slicing, and is not known to be in memory."""
    if not hasattr(type(value), "__getitem__") or any(hasattr(type(value), name) for name in _IN_MEMORY):
        return False
    try:
        shape, dtype = getattr(value, "shape", None), getattr(value, "dtype", None)
    except Exception:  # such as a closed file, which `read_blocks` reports on all ranks
        return True
    is_shape = isinstance(shape, tuple | list) and all(isinstance(size, Integral) for size in shape)
    return is_shape and isinstance(dtype, np.dtype) and not dtype.shape


def read_box(dataset: Any, box: Box) -> Any:
    """A part of a dataset, in whatever type its library returns."""
    return dataset[box.slices[0] if len(box.shape) == 1 else box.slices]


def read_blocks(dataset: Any, mesh: ProcessMesh, placements: Placements, check: bool) -> Value:
    """The value of which each rank has read its own block. Of a pending sum, one addend has it all.

    Its dtype is that of what is read, which for a packed netCDF variable is not the declared one.
    """
    engine, doing = now.engine, "read the dataset"
    with raising_together(doing), as_dataset_error(doing):
        shape = as_shape(tuple(dataset.shape))
        type = TensorType(shape, dtypes.as_dtype(dataset.dtype), layout_from(mesh, placements, len(shape)))
    agree(type.digest, f"the shape, dtype or layout of a {type} dataset", "pass the same dataset on every rank")
    layout, box, block = type.layout, type.box(engine.rank), None
    if engine.records:
        with suppress(Exception):  # not every library takes an empty slice
            nothing = _read(dataset, Box((0,) * len(shape), (0,) * len(shape)))
            type = TensorType(shape, nothing.dtype, layout)
        return holding(type, np.empty(0), 0)

    coordinate = layout.grid.coordinate(engine.rank) or ()
    with raising_together(doing), as_dataset_error(doing):
        if box is not None and all(box.shape) and not any(coordinate[axis] for axis in layout.pending):
            block = _read(dataset, box)
    has_replicas = layout.grid.count(tuple(layout.cut_axes.union(layout.pending))) < layout.grid.size
    own = None if block is None else (box, block.dtype.name, array_digest(block) if check and has_replicas else 0)
    told = {rank: found for rank, found in enumerate(from_all_ranks(own, doing)) if found is not None}
    _compare(told)
    type = TensorType(shape, next((np.dtype(name) for _, name, _ in told.values()), type.dtype), layout)
    zeros = np.broadcast_to(np.zeros((), type.dtype), type.local_shape(engine.rank))
    return holding(type, zeros if block is None else block, text_digest(repr(told)))


def _read(dataset: Any, box: Box) -> np.ndarray:
    """A box, in native byte order."""
    try:
        part = read_box(dataset, box)
    except (TypeError, LookupError, NotImplementedError):  # its brackets take something other than slices
        if not hasattr(dataset, "__array__") or not all(box.shape):
            raise
        part = as_array(dataset)[box.slices]
    block = as_array(part, dataset.dtype)
    if block.shape != box.shape:
        raise ShapeError(
            f"rank {now.engine.rank} asked a {type(dataset).__name__} for a block of shape {box.shape} and got "
            f"{block.shape}; if it does not slice as NumPy does, pass np.asarray of it"
        )
    return block.astype(dtypes.as_dtype(block.dtype), copy=False)


def _compare(told: dict[int, tuple[Box, str, int]]) -> None:
    """Raise unless, by rank, all blocks have one dtype, and those of one box have one hash."""
    first_of_box: dict[Box, int] = {}
    first = next(iter(told), 0)
    for rank, (box, dtype, digest) in told.items():
        replica = first_of_box.setdefault(box, rank)
        if dtype != told[first][1]:
            found = f"ranks {first} and {rank} read {told[first][1]} and {dtype} from"
        elif digest != told[replica][2]:
            found = f"ranks {replica} and {rank} read different values from the same block of"
        else:
            continue
        raise MismatchError(
            f"{found} the dataset at {user_line()}; open the same file on every rank, after it has been written, "
            "or use src= or mp.from_local"
        )
