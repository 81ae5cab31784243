"""Element-wise operators, with NumPy's names and broadcasting."""

from collections.abc import Callable
from functools import cache, partial
from math import hypot
from typing import Any

import numpy as np

from mpipar._base import dtypes
from mpipar._base.dtypes import COMPLEX, FLOATS, INEXACT, INTEGERS, SUPPORTED
from mpipar._base.errors import DTypeError
from mpipar._ir.graph import Value
from mpipar._ir.primitive import Primitive
from mpipar._ops.operator import Operator, operator
from mpipar._ops.widening import widening
from mpipar._partition.calls import apply
from mpipar._partition.layouts import settled
from mpipar._primitives import elementwise as e
from mpipar._tensor.operands import (
    Operand,
    all_converted,
    as_integer,
    as_tensor,
    as_value,
    check_device,
    common_dtype,
    converted,
    for_comparison,
    is_scalar,
    promoted,
    would_round,
)
from mpipar._tensor.registry import OPERATORS
from mpipar._tensor.tensor import Tensor, read, wrap
from mpipar._tensor.varying import Varying

_NUMBERS = SUPPORTED - {dtypes.bool_}
_REALS = _NUMBERS - COMPLEX
_BITS = SUPPORTED - INEXACT
_COMPARISONS = e.equal, e.less, e.less_equal
_LARGEST_PENDING_FACTOR = 2**24
"""Loss scales stay within this, so a training step reduces no sum early."""
DTypes = frozenset[np.dtype]


def applied(primitive: Primitive, allowed: DTypes, *operands: Operand) -> Tensor:
    """An element-wise primitive on any operands. If no integers are `allowed`, they become the default float."""
    if primitive in _COMPARISONS:
        return wrap(_compare(primitive, *for_comparison(*operands)))
    items, dtype = common_dtype(operands, floating=allowed is FLOATS or allowed is INEXACT)
    if dtype not in allowed:
        raise DTypeError(f"{primitive.name} does not take {dtype}; convert the operands with .astype")
    if would_round(items, dtype):
        return _in_float32(primitive)(*(wrap(x) if isinstance(x, Value) else x for x in items))
    values = all_converted(items, dtype)
    if primitive in (e.multiply, e.divide) and any(_may_overflow(primitive, *pair) for pair in zip(values, items)):
        values = [x if x.is_constant else settled(x, f"operand of {primitive.name}") for x in values]
    return wrap(apply(primitive, values))


@cache
def _in_float32(primitive: Primitive) -> Callable[..., Tensor]:
    """The primitive for half precision beside a scalar or an integer tensor, which must not be rounded to it."""
    return widening(None, name=primitive.name)(partial(applied, primitive, FLOATS))


def _may_overflow(primitive: Primitive, factor: Value, given: Any) -> bool:
    """Whether `factor` is a number that could make the addends of a pending sum overflow where their sum does not."""
    if isinstance(given, Varying):
        return True
    if not factor.is_constant or factor.data is None or factor.dtype not in INEXACT:
        return False
    number = factor.data.item()
    size, limit = hypot(number.real, number.imag), 1 if factor.dtype == dtypes.float16 else _LARGEST_PENDING_FACTOR
    return not (size * limit >= 1 if primitive is e.divide else size <= limit)


def _compare(primitive: Primitive, x: Value, y: Value) -> Value:
    if x.dtype == y.dtype:
        return primitive(x, y)
    signed = x if x.dtype.kind == "i" else y  # and the other is uint64
    as_unsigned = primitive(converted(x, dtypes.uint64), converted(y, dtypes.uint64))
    return e.where(e.less(signed, 0), signed is x and primitive is not e.equal, as_unsigned)


def _declare(function: Callable[..., Tensor], name: str, doc: str) -> Operator[..., Tensor]:
    function.__name__, function.__qualname__, function.__doc__ = name, name, doc
    return operator(function)


def _unary(primitive: Primitive, doc: str, allowed: DTypes = INEXACT, name: str = "") -> Operator[..., Tensor]:
    return _declare(lambda x: applied(primitive, allowed, x), name or primitive.name, doc)


def widened(primitive: Primitive, doc: str) -> Operator[..., Tensor]:
    """Declare the operator of a function whose gradient takes several steps, which half precision would each round."""
    return _declare(widening(name=primitive.name)(lambda x: wrap(primitive(read(x)))), primitive.name, doc)


def binary(primitive: Primitive, doc: str, allowed: DTypes = SUPPORTED) -> Operator[..., Tensor]:
    """Declare the operator of an element-wise primitive that has two operands."""

    def function(x: Operand, y: Operand) -> Tensor:
        if isinstance(x, Tensor) and isinstance(y, Tensor):  # the common case, in which nothing is converted
            values = read(x), read(y)
            if values[0].type.dtype is values[1].type.dtype and values[0].type.dtype in allowed:
                return wrap(apply(primitive, values))
        return applied(primitive, allowed, x, y)

    return _declare(function, primitive.name, doc)


add = binary(e.add, "`x + y`.")
subtract = binary(e.subtract, "`x - y`.", _NUMBERS)
multiply = binary(e.multiply, "`x * y`.")
divide = binary(e.divide, "`x / y`, as floats.", INEXACT)
floor_divide = binary(e.floor_divide, "`x // y`.", _REALS)
remainder = binary(e.remainder, "`x % y`, with the sign of `y`.", _REALS)
maximum = binary(e.maximum, "The larger of `x` and `y`; NaN if either is. A tie shares the gradient.")
minimum = binary(e.minimum, "The smaller of `x` and `y`; NaN if either is. A tie shares the gradient.")
equal = binary(e.equal, "`x == y`.")
less = binary(e.less, "`x < y`.")
less_equal = binary(e.less_equal, "`x <= y`.")
bitwise_and = binary(e.bitwise_and, "`x & y`.", _BITS)
bitwise_or = binary(e.bitwise_or, "`x | y`.", _BITS)
bitwise_xor = binary(e.bitwise_xor, "`x ^ y`.", _BITS)
left_shift = binary(e.left_shift, "`x << y`.", INTEGERS)
right_shift = binary(e.right_shift, "`x >> y`, which keeps the sign.", INTEGERS)

negative = _unary(e.negative, "`-x`.", _NUMBERS)
exp = _unary(e.exp, "e to the power of `x`.")
expm1 = _unary(e.expm1, "`exp(x) - 1`, exact for small `x`.")
log = _unary(e.log, "The natural logarithm.")
log1p = _unary(e.log1p, "`log(1 + x)`, exact for small `x`.")
sqrt = _unary(e.sqrt, "The square root.")
tanh = _unary(e.tanh, "The hyperbolic tangent.")
sigmoid = _unary(e.logistic, "`1 / (1 + exp(-x))`.", name="sigmoid")
sin = _unary(e.sin, "The sine.")
cos = _unary(e.cos, "The cosine.")
erf = _unary(e.erf, "The error function.", FLOATS)
log2 = _unary(e.log2, "The logarithm to base 2.")
log10 = _unary(e.log10, "The logarithm to base 10.")


# These vectorise, and pow does not.
_SIMPLE_POWERS: dict[complex, Callable[[Value], Value]] = {
    -1: lambda x: e.divide(1, x),
    0.5: e.sqrt,
    1: lambda x: x,
    2: lambda x: e.multiply(x, x),
    3: lambda x: e.multiply(x, e.multiply(x, x)),
}


@operator
def astype(x: Operand, dtype: Any, *, copy: bool = True, device: Any = None) -> Tensor:
    """`x` converted to `dtype`. Tensors do not change, so `copy` makes no difference."""
    check_device(device)
    return wrap(as_value(x, dtypes.as_dtype(dtype)))


@operator
def power(x: Operand, y: Operand) -> Tensor:
    """`x ** y`."""
    return _power(x, y, number=y if is_scalar(y) and not isinstance(y, Varying) else None)


@widening(2, floating=False)
def _power(x: Tensor, y: Tensor, number: float | None) -> Tensor:
    """`number` is the exponent, if that was given as a scalar."""
    if x.dtype not in INEXACT and (x.dtype == dtypes.bool_ or (number is not None and number < 0)):
        raise DTypeError(f"{x.dtype} cannot be raised to this power; convert it with .astype(mp.float32)")
    if x.dtype in INEXACT and number is not None and complex(number) in _SIMPLE_POWERS:
        return wrap(_SIMPLE_POWERS[complex(number)](read(x)))
    return wrap(e.power(read(x), read(y)))


@operator
def square(x: Operand) -> Tensor:
    """`x * x`."""
    x = as_tensor(x)
    return x * x


@operator
@widening()
def rsqrt(x: Operand) -> Tensor:
    """`1 / sqrt(x)`."""
    return 1 / sqrt(x)


@operator
def positive(x: Operand) -> Tensor:
    """`+x`."""
    return wrap(as_value(x))


@operator
def reciprocal(x: Operand) -> Tensor:
    """`1 / x`, as floats."""
    return divide(1, x)


@operator
def sign(x: Operand) -> Tensor:
    """-1, 0 or 1; of a complex number, `x / abs(x)`."""
    x = as_tensor(x)
    return where(x == 0, 0, x / where(x == 0, 1, absolute(x))) if x.dtype in COMPLEX else applied(e.sign, _NUMBERS, x)


@operator
def absolute(x: Operand) -> Tensor:
    """`abs(x)`."""
    value = as_value(x)
    if value.dtype in COMPLEX:
        return wrap(e.hypot(e.real(value), e.imag(value)))
    if value.dtype.kind == "i":
        return wrap(e.maximum(value, e.negative(value)))
    return wrap(e.absolute(value) if value.dtype in FLOATS else value)


@operator
def floor(x: Operand) -> Tensor:
    """The largest whole number that is not above `x`."""
    value = as_value(x)
    return applied(e.floor, FLOATS, wrap(value)) if value.dtype in INEXACT else wrap(value)


@operator
def ceil(x: Operand) -> Tensor:
    """The smallest whole number that is not below `x`."""
    x = as_tensor(x)
    return -floor(-x) if x.dtype in INEXACT else x


@operator
def trunc(x: Operand) -> Tensor:
    """The nearest whole number on the way to 0."""
    x = as_tensor(x)
    return where(x < 0, ceil(x), floor(x))


@operator
def round(x: Operand, decimals: int = 0) -> Tensor:
    """`x` rounded to `decimals` places, which may be negative. Halves go to the even neighbour."""
    x, decimals = as_tensor(x), as_integer(decimals, "decimals")
    if x.dtype in COMPLEX:
        return wrap(e.from_parts(*(read(_round(part, decimals)) for part in (x.real, x.imag))))
    if x.dtype in FLOATS:
        return _round(x, decimals)
    return x if decimals >= 0 else _round(x.astype(dtypes.float64), decimals).astype(x.dtype)


@widening()
def _round(x: Tensor, decimals: int) -> Tensor:
    scale = float(f"1e{abs(decimals)}")
    whole = wrap(e.rint(read(x * scale if decimals >= 0 else x / scale)))
    return whole / scale if decimals >= 0 else whole * scale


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
    return bitwise_xor(x, 0 if x.dtype in INEXACT else ~np.zeros((), x.dtype))


@operator
def where(condition: Operand, x: Operand = None, y: Operand = None) -> Tensor:
    """`x` where `condition` holds, else `y`. Without the two, `nonzero(condition)`."""
    if x is None and y is None:
        return OPERATORS["nonzero"](condition)
    return wrap(apply(e.where, [converted(as_value(condition), dtypes.bool_), *promoted(x, y)]))


@operator
def clip(x: Operand, min: Operand = None, max: Operand = None) -> Tensor:
    """`x` held within the bounds, either of which may be None. At a bound, the gradient goes to `x`."""
    x = as_tensor(x)
    if min is not None:
        x = where((x >= min) | (x != x), x, min)
    return x if max is None else where((x <= max) | (x != x), x, max)
