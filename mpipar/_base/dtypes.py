"""The supported dtypes and how they combine."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from mpipar._base.errors import DTypeError

float64, float32, float16 = np.dtype("float64"), np.dtype("float32"), np.dtype("float16")
bfloat16 = np.dtype(ml_dtypes.bfloat16)
int8, int16, int32, int64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
bool_ = np.dtype("bool")

HALVES: frozenset[np.dtype] = frozenset({float16, bfloat16})
FLOATS: frozenset[np.dtype] = HALVES | {float32, float64}
INTEGERS: frozenset[np.dtype] = frozenset({int8, int16, int32, int64, uint8, uint16, uint32, uint64})
SUPPORTED: frozenset[np.dtype] = FLOATS | INTEGERS | {bool_}


def as_dtype(spelling: Any) -> np.dtype:
    """The supported dtype, in native byte order, that `spelling` names."""
    try:
        dtype = np.dtype(spelling)
    except TypeError:
        raise DTypeError(f"{spelling!r} is not a dtype; use one such as mp.float32 or 'int64'") from None
    if not dtype.isnative:
        dtype = dtype.newbyteorder("=")
    if dtype not in SUPPORTED:
        raise DTypeError(f"dtype {dtype} is not supported; use float64, float32, float16, bfloat16, an integer or bool")
    return dtype


def short_name(dtype: np.dtype) -> str:
    """`f32`, `bf16`, `i64` or `bool`, as types are printed."""
    if dtype == bfloat16:
        return "bf16"
    return dtype.name if dtype.kind in "bO" else f"{dtype.kind}{8 * dtype.itemsize}"


def computing(dtype: np.dtype) -> np.dtype:
    """The dtype in which arithmetic on `dtype` is done: half precision computes in float32."""
    return float32 if dtype in HALVES else dtype


def promote(dtypes: Iterable[np.dtype]) -> np.dtype:
    """The dtype of a result. Integers never widen a float, and a float made of integers is float32."""
    return _promote(frozenset(dtypes))


@cache
def _promote(dtypes: frozenset[np.dtype]) -> np.dtype:
    floats = dtypes & FLOATS
    if floats:
        return float32 if floats == HALVES else max(floats, key=lambda dtype: dtype.itemsize)
    result = np.result_type(*dtypes)
    return float32 if result in FLOATS else result


def extreme(dtype: np.dtype, *, highest: bool) -> Any:
    """The highest or lowest value of a dtype: where a minimum or a maximum starts."""
    if dtype in FLOATS:
        return np.inf if highest else -np.inf
    if dtype == bool_:
        return highest
    return np.iinfo(dtype).max if highest else np.iinfo(dtype).min
