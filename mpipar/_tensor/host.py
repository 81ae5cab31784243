"""Turns NumPy arrays and Python numbers into values."""

from array import ArrayType
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mpipar._base import dtypes
from mpipar._base.digest import array_digest
from mpipar._base.errors import DTypeError, ShapeError
from mpipar._base.limits import MAX_DIMS
from mpipar._ir.context import now
from mpipar._ir.graph import Value
from mpipar._runtime.consensus import agree
from mpipar._sharding.layout import Layout, TensorType, replicated
from mpipar._tensor.foreign import is_torch_tensor, torch_values


def as_array(data: Any, dtype: Any = None) -> np.ndarray:
    """`data` as an array, not copied if it is one. What has a dtype keeps it; Python's floats get the default one."""
    if hasattr(data, "__array__") or hasattr(data, "__dlpack__"):
        array = _plain_array(data)
    else:
        try:
            parts = list(_parts_with_dtypes(data))
            found = {_plain_array(part).dtype for part in parts if type(part) is not complex}
            if dtype is not None and any(np.iscomplexobj(part) for part in parts):
                dtypes.check_cast(dtypes.complex128, dtypes.as_dtype(dtype))
            array = np.asarray(data, None if dtype is None else dtypes.as_dtype(dtype))
        except (ValueError, OverflowError) as error:
            raise DTypeError(f"cannot make a tensor of this {type(data).__name__}: {error}") from None
        if array.dtype.kind in "OUS":
            raise DTypeError(f"expected a tensor, an array or a number, not {type(data).__name__}")
        if (
            array.dtype in dtypes.DOUBLES
            and dtype is None
            and dtypes.DOUBLES.isdisjoint(x.newbyteorder("=") for x in found)
        ):
            default = dtypes.get_default_dtype()
            array = array.astype(default if array.dtype == dtypes.float64 else dtypes.complex_of(default), copy=False)
    if array.ndim > MAX_DIMS:
        raise ShapeError(f"a tensor may have {MAX_DIMS} dims, not {array.ndim}; merge some with reshape")
    return array


def is_masked(array: Any) -> bool:
    """Whether this is a masked array that hides some of its elements."""
    return type(array) is not np.ndarray and isinstance(array, np.ndarray) and bool(np.ma.is_masked(array))


def _plain_array(data: Any) -> np.ndarray:
    """A plain array of `data`, unless that would drop a mask."""
    if is_torch_tensor(data):
        data = torch_values(data)
    array = (
        np.from_dlpack(data) if hasattr(data, "__dlpack__") and not hasattr(data, "__array__") else np.asanyarray(data)
    )
    if is_masked(array):
        raise DTypeError("a tensor has no mask; pass array.filled(value), and the mask as a tensor of its own")
    return np.asarray(array)


def _parts_with_dtypes(data: Any, depth: int = 0) -> Iterator[Any]:
    """What nested sequences hold other than Python's real numbers."""
    if isinstance(data, Sequence) and not isinstance(data, str | bytes | memoryview | ArrayType):
        if depth > MAX_DIMS:
            raise ValueError(f"it is nested deeper than the {MAX_DIMS} dims that a tensor may have")
        if not {float, int, bool}.issuperset(map(type, data)):
            for item in data:
                yield from _parts_with_dtypes(item, depth + 1)
    elif isinstance(data, np.generic) or not isinstance(data, int | float):
        yield data


def holding(type: TensorType, block: np.ndarray, digest: int) -> Value:
    """The value whose block on this rank is a copy of `block`. In a dry run it keeps no data."""
    engine = now.engine
    value = Value(type)
    value.digest = hash((digest, type.digest))
    if engine.records and engine.root is engine:
        value.trace = engine
    else:
        value.data = np.array(block, type.dtype, order="C")
    return value


def from_whole(array: np.ndarray, layout: Layout | None = None, dtype: Any = None, check: bool = True) -> Value:
    """The value of an array that every rank has. Only this rank's block is copied."""
    engine, array = now.engine, _plain_array(array)
    layout = layout or replicated(engine.grid, array.ndim)
    type = TensorType(array.shape, dtypes.as_dtype(array.dtype if dtype is None else dtype), layout)
    dtypes.check_cast(array.dtype, type.dtype)
    digest = array_digest(array) if check and engine.grid.size > 1 and not engine.root.records else 0
    if check and not engine.records:  # under jit, ranks compare the plan's fingerprint, which includes the digest
        agree(
            hash((digest, type.digest)),
            f"the values or the layout of a {type} array",
            "pass the same array on every rank (seed NumPy alike), or use src= or mp.from_local",
        )
    box = type.box(engine.rank)
    coordinate = layout.grid.coordinate(engine.rank) or ()
    if box is None or any(coordinate[axis] for axis in layout.pending):
        return holding(type, np.zeros(type.local_shape(engine.rank), type.dtype), digest)
    return holding(type, array[box.slices], digest)
