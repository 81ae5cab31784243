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
complex64, complex128 = np.dtype("complex64"), np.dtype("complex128")
bool_ = np.dtype("bool")

HALVES: frozenset[np.dtype] = frozenset({float16, bfloat16})
FLOATS: frozenset[np.dtype] = HALVES | {float32, float64}
INTEGERS: frozenset[np.dtype] = frozenset({int8, int16, int32, int64, uint8, uint16, uint32, uint64})
COMPLEX: frozenset[np.dtype] = frozenset({complex64, complex128})
DOUBLES: frozenset[np.dtype] = frozenset({float64, complex128})
INEXACT: frozenset[np.dtype] = FLOATS | COMPLEX
"""The dtypes that have gradients."""
SUPPORTED: frozenset[np.dtype] = INEXACT | INTEGERS | {bool_}

_default = float32


def as_dtype(spelling: Any) -> np.dtype:
    """The supported dtype, in native byte order, that `spelling` names."""
    try:
        dtype = np.dtype(spelling)
    except TypeError:
        raise DTypeError(f"{spelling!r} is not a dtype; use one such as mp.float32 or 'int64'") from None
    if not dtype.isnative:
        dtype = dtype.newbyteorder("=")
    if dtype not in SUPPORTED:
        raise DTypeError(f"dtype {dtype} is not supported; use a float up to float64, a complex, an integer or bool")
    return dtype


def set_default_dtype(dtype: Any) -> None:
    """Choose float32 or float64 for the floats that are made without a float operand, in all threads.

    Those are Python's floats, quotients of integers, and what `zeros`, `linspace`, `random` and the layers make.
    Python's complex numbers get the same precision. What has a dtype keeps it.
    """
    global _default
    if dtype is None or as_dtype(dtype) not in (float32, float64):
        raise DTypeError(f"the default dtype is mp.float32 or mp.float64, not {dtype}; for half precision see autocast")
    _default = as_dtype(dtype)


def get_default_dtype() -> np.dtype:
    """The dtype of floats that are made without a float operand: float32, until `set_default_dtype` is called."""
    return _default


def or_default(spelling: Any) -> np.dtype:
    """`as_dtype`, with None for the default float."""
    return _default if spelling is None else as_dtype(spelling)


def complex_of(dtype: np.dtype) -> np.dtype:
    """The narrowest complex dtype that holds a float or a complex one."""
    return complex128 if dtype in DOUBLES else complex64


def real_of(dtype: np.dtype) -> np.dtype:
    """The dtype of a real part."""
    return float64 if dtype == complex128 else float32 if dtype == complex64 else dtype


def check_cast(source: np.dtype, target: np.dtype) -> None:
    """Refuse a conversion that would drop imaginary parts."""
    if source.kind == "c" and target.kind not in "cb":
        raise DTypeError(f"complex numbers do not fit {target}; take .real or abs() of them, or use a complex dtype")


def check_real(name: str, dtype: np.dtype) -> None:
    """Refuse a complex operand of the function called `name`."""
    if dtype in COMPLEX:
        raise DTypeError(f"{name} does not take complex numbers; apply it to .real, .imag or abs() of them")


def short_name(dtype: np.dtype) -> str:
    """`f32`, `bf16`, `i64` or `bool`, as types are printed."""
    if dtype == bfloat16:
        return "bf16"
    return dtype.name if dtype.kind in "bO" else f"{dtype.kind}{8 * dtype.itemsize}"


def computing(dtype: np.dtype) -> np.dtype:
    """The dtype in which arithmetic on `dtype` is done: half precision computes in float32."""
    return float32 if dtype in HALVES else dtype


def promote(dtypes: Iterable[np.dtype]) -> np.dtype:
    """The dtype of a result. Integers never widen a float, and a float made of integers is the default one."""
    return _promote(frozenset(dtypes), _default)


@cache
def _promote(dtypes: frozenset[np.dtype], default: np.dtype) -> np.dtype:
    if dtypes & COMPLEX:
        return complex_of(_promote(frozenset(map(real_of, dtypes)), default))
    floats = dtypes & FLOATS
    if floats:
        return float32 if floats == HALVES else max(floats, key=lambda dtype: dtype.itemsize)
    result = np.result_type(*dtypes)
    return default if result in FLOATS else result


def extreme(dtype: np.dtype, *, highest: bool) -> Any:
    """The highest or lowest value of a dtype: where a minimum or a maximum starts."""
    if dtype in INEXACT:
        return np.inf if highest else -np.inf
    if dtype == bool_:
        return highest
    return np.iinfo(dtype).max if highest else np.iinfo(dtype).min
