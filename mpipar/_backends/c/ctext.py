"""How dtypes, numbers and element-wise calls are written in C."""

import math
from collections.abc import Mapping

import numpy as np

from mpipar._base import dtypes
from mpipar._ir.graph import Value
from mpipar._ir.primitive import Op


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
    if dtype in dtypes.COMPLEX:
        return f"__builtin_complex({literal(array.real, array.real.dtype)}, {literal(array.imag, array.real.dtype)})"
    if dtype not in dtypes.FLOATS:
        return f"(({value_type(dtype)}){int(array) % 2**64}ull)"
    value = float(array)
    text = (
        value.hex() if math.isfinite(value) else "NOT_A_NUMBER" if math.isnan(value) else "INF" if value > 0 else "-INF"
    )
    return f"(({value_type(dtype)}){text})"


def has_expression(op: Op) -> bool:
    """Whether its primitive has one for these dtypes."""
    return op.primitive.expression is not None and op.primitive.expression(op) is not None


def operand(value: Value, names: Mapping[Value, str]) -> str:
    """A constant, or the variable that holds a value."""
    return literal(value.data, value.dtype) if value.is_constant else names[value]


def computed(value: Value, names: Mapping[Value, str], index: str = "") -> str:
    """The definition of the variable for one element of a value. `index` is its place, for one that has no operands."""
    expression = value.op.primitive.expression(value.op).format(*(operand(x, names) for x in value.inputs), index=index)
    return f"const {value_type(value.dtype)} {names[value]} = {converted('round', value.dtype, expression)};"
