"""How dtypes and numbers are written in C."""

import math

import numpy as np

from mpipar._base import dtypes


def stored_type(dtype: np.dtype) -> str:
    """The type of an element in memory."""
    return "u16" if dtype in dtypes.HALVES else "u8" if dtype == dtypes.bool_ else value_type(dtype)


def value_type(dtype: np.dtype) -> str:
    """The type of an element in a variable."""
    if dtype in dtypes.FLOATS:
        return "double" if dtype == dtypes.float64 else "float"
    return "_Bool" if dtype == dtypes.bool_ else dtypes.short_name(dtype)


def converted(verb: str, dtype: np.dtype, expression: str) -> str:
    """Half precision read `from` memory, written `to` it, or made to `round` after arithmetic."""
    return f"{verb}_{dtype.name}({expression})" if dtype in dtypes.HALVES else expression


def literal(number: object, dtype: np.dtype) -> str:
    """An exact constant."""
    array = np.array(number, dtype)
    if dtype not in dtypes.FLOATS:
        return f"(({value_type(dtype)}){int(array) % 2**64}ull)"
    value = float(array)
    text = (
        value.hex() if math.isfinite(value) else "NOT_A_NUMBER" if math.isnan(value) else "INF" if value > 0 else "-INF"
    )
    return f"(({value_type(dtype)}){text})"
