"""Element-wise operators, with NumPy's names and broadcasting."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mpipar._base import dtypes
from mpipar._base.dtypes import FLOATS, SUPPORTED
from mpipar._base.errors import DTypeError
from mpipar._graph import elementwise as e
from mpipar._graph.logarithm import logarithm
from mpipar._graph.primitive import Primitive, apply, move
from mpipar._tensor.operands import Operand, as_integer, as_tensor, as_value, converted, is_scalar, promoted, widened
from mpipar._tensor.operator import Operator, operator
from mpipar._tensor.tensor import Tensor, read, wrap

_NUMBERS = SUPPORTED - {dtypes.bool_}
_BITS = SUPPORTED - FLOATS
_COMPARISONS = e.equal, e.less, e.less_equal
DTypes = frozenset[np.dtype]


def _apply(primitive: Primitive, allowed: DTypes, *operands: Operand) -> Tensor:
    """If only floats are `allowed`, other operands become float32."""
    values = promoted(*operands, floating=allowed is FLOATS)
    if primitive in _COMPARISONS and values[0].dtype in FLOATS and any(map(_has_integers, operands)):
        values = [as_value(x, dtypes.float64) for x in operands]  # a narrower float would round them
    if any(value.type.layout.pending for value in values) and any(map(_is_extreme, operands)):
        values = [move(x, x.type.layout.settled, f"operand of {primitive.name}") for x in values]
    if values[0].type.dtype not in allowed:
        raise DTypeError(f"{primitive.name} does not take {values[0].dtype}; convert the operands with .astype")
    return wrap(apply(primitive, values))


def _has_integers(x: Operand) -> bool:
    return isinstance(x, Tensor | np.ndarray) and not is_scalar(x) and x.dtype in dtypes.INTEGERS


def _is_extreme(x: Operand) -> bool:
    """Times infinity, or over zero, the addends of a pending sum would give NaN where their sum does not."""
    return is_scalar(x) and (x == 0 or not np.isfinite(float(x)))


def _declare(function: Callable[..., Tensor], name: str, doc: str) -> Operator[..., Tensor]:
    function.__name__, function.__qualname__, function.__doc__ = name, name, doc
    return operator(function)


def _unary(primitive: Primitive, doc: str, allowed: DTypes = FLOATS, name: str = "") -> Operator[..., Tensor]:
    return _declare(lambda x: _apply(primitive, allowed, x), name or primitive.name, doc)


def _binary(primitive: Primitive, doc: str, allowed: DTypes = SUPPORTED) -> Operator[..., Tensor]:
    def function(x: Operand, y: Operand) -> Tensor:
        if isinstance(x, Tensor) and isinstance(y, Tensor):  # the common case, in which nothing is converted
            values = read(x), read(y)
            if values[0].type.dtype is values[1].type.dtype and values[0].type.dtype in allowed:
                return wrap(apply(primitive, values))
        return _apply(primitive, allowed, x, y)

    return _declare(function, primitive.name, doc)


add = _binary(e.add, "`x + y`.")
subtract = _binary(e.subtract, "`x - y`.", _NUMBERS)
multiply = _binary(e.multiply, "`x * y`.")
divide = _binary(e.divide, "`x / y`, as floats.", FLOATS)
floor_divide = _binary(e.floor_divide, "`x // y`.", _NUMBERS)
remainder = _binary(e.remainder, "`x % y`, with the sign of `y`.", _NUMBERS)
maximum = _binary(e.maximum, "The larger of `x` and `y`; NaN if either is. A tie shares the gradient.")
minimum = _binary(e.minimum, "The smaller of `x` and `y`; NaN if either is. A tie shares the gradient.")
equal = _binary(e.equal, "`x == y`.")
less = _binary(e.less, "`x < y`.")
less_equal = _binary(e.less_equal, "`x <= y`.")
bitwise_and = _binary(e.bitwise_and, "`x & y`.", _BITS)
bitwise_or = _binary(e.bitwise_or, "`x | y`.", _BITS)
bitwise_xor = _binary(e.bitwise_xor, "`x ^ y`.", _BITS)

negative = _unary(e.negative, "`-x`.", _NUMBERS)
sign = _unary(e.sign, "-1, 0 or 1.", _NUMBERS)
exp = _unary(e.exp, "e to the power of `x`.")
expm1 = _unary(e.expm1, "`exp(x) - 1`, exact for small `x`.")
log = _unary(e.log, "The natural logarithm.")
log1p = _unary(e.log1p, "`log(1 + x)`, exact for small `x`.")
sqrt = _unary(e.sqrt, "The square root.")
tanh = _unary(e.tanh, "The hyperbolic tangent.")
sigmoid = _unary(e.logistic, "`1 / (1 + exp(-x))`.", name="sigmoid")
sin = _unary(e.sin, "The sine.")
cos = _unary(e.cos, "The cosine.")
erf = _unary(e.erf, "The error function.")


@operator
def astype(x: Operand, dtype: Any) -> Tensor:
    """`x` converted to `dtype`."""
    return wrap(as_value(x, dtypes.as_dtype(dtype)))


@operator
def power(x: Operand, y: Operand) -> Tensor:
    """`x ** y`."""
    base, exponent = promoted(x, y)
    if base.dtype in FLOATS and is_scalar(y) and y in (1, 2, 3, 0.5, -1):  # these vectorise, and pow does not
        if y in (0.5, -1):
            return wrap(e.sqrt(base) if y == 0.5 else e.divide(1, base))
        if y == 3:
            wide, dtype = widened(wrap(base))
            return (wide * (wide * wide)).astype(dtype)
        return wrap(base if y == 1 else e.multiply(base, base))
    if base.dtype not in FLOATS and (base.dtype == dtypes.bool_ or (is_scalar(y) and y < 0)):
        raise DTypeError(f"{base.dtype} cannot be raised to this power; convert it with .astype(mp.float32)")
    return wrap(e.power(base, exponent))


@operator
def square(x: Operand) -> Tensor:
    """`x * x`."""
    x = as_tensor(x)
    return x * x


@operator
def rsqrt(x: Operand) -> Tensor:
    """`1 / sqrt(x)`."""
    x, dtype = widened(x)
    return (1 / sqrt(x)).astype(dtype)


@operator
def tan(x: Operand) -> Tensor:
    """The tangent."""
    x, dtype = widened(x)
    return (sin(x) / cos(x)).astype(dtype)


@operator
def log2(x: Operand) -> Tensor:
    """The logarithm to base 2."""
    return wrap(logarithm(*promoted(x, floating=True), base=2))


@operator
def log10(x: Operand) -> Tensor:
    """The logarithm to base 10."""
    return wrap(logarithm(*promoted(x, floating=True), base=10))


@operator
def absolute(x: Operand) -> Tensor:
    """`abs(x)`."""
    value = as_value(x)
    if value.dtype.kind == "i":
        return wrap(e.maximum(value, e.negative(value)))
    return wrap(e.absolute(value) if value.dtype in FLOATS else value)


@operator
def floor(x: Operand) -> Tensor:
    """The largest whole number that is not above `x`."""
    value = as_value(x)
    return wrap(e.floor(value) if value.dtype in FLOATS else value)


@operator
def ceil(x: Operand) -> Tensor:
    """The smallest whole number that is not below `x`."""
    x = as_tensor(x)
    return -floor(-x) if x.dtype in FLOATS else x


@operator
def round(x: Operand, decimals: int = 0) -> Tensor:
    """`x` rounded to `decimals` places, which may be negative. Halves go to the even neighbour."""
    x, decimals = as_tensor(x), as_integer(decimals, "decimals")
    if x.dtype not in FLOATS and decimals >= 0:
        return x
    wide, scale = (
        x.astype(dtypes.computing(x.dtype) if x.dtype in FLOATS else dtypes.float64),
        float(f"1e{abs(decimals)}"),
    )
    whole = wrap(e.rint(as_value(wide * scale if decimals >= 0 else wide / scale)))
    return (whole / scale if decimals >= 0 else whole * scale).astype(x.dtype)


@operator
def not_equal(x: Operand, y: Operand) -> Tensor:
    """`x != y`."""
    return invert(equal(x, y))


@operator
def greater(x: Operand, y: Operand) -> Tensor:
    """`x > y`."""
    return less(y, x)


@operator
def greater_equal(x: Operand, y: Operand) -> Tensor:
    """`x >= y`."""
    return less_equal(y, x)


@operator
def invert(x: Operand) -> Tensor:
    """`~x`."""
    x = as_tensor(x)
    return bitwise_xor(x, 0 if x.dtype in FLOATS else ~np.zeros((), x.dtype))


@operator
def where(condition: Operand, x: Operand, y: Operand) -> Tensor:
    """`x` where `condition` holds, else `y`."""
    return wrap(apply(e.where, [converted(as_value(condition), dtypes.bool_), *promoted(x, y)]))


@operator
def clip(x: Operand, min: Operand = None, max: Operand = None) -> Tensor:
    """`x` held within the bounds, either of which may be None. At a bound, the gradient goes to `x`."""
    x = as_tensor(x)
    if min is not None:
        x = where((x >= min) | (x != x), x, min)
    return x if max is None else where((x <= max) | (x != x), x, max)
