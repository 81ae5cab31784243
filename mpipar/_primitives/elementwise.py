"""Primitives that work element by element, with NumPy's broadcasting. Operands arrive with equal dtypes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import ShapeError
from mpipar._ir.graph import Value
from mpipar._ir.primitive import Kind, Op, Primitive
from mpipar._ir.structural import if_same_type, unchanged
from mpipar._sharding.layout import TensorType
from mpipar._sharding.rule import Rule, broadcast_factors

Linear = tuple[tuple[int, ...], ...]
Gradient = Callable[..., Value | None]


def pointwise_rule(name: str, types: tuple[TensorType, ...], dtype: np.dtype, linear: Linear = ()) -> Rule:
    """Every dim of the broadcast result is a factor."""
    try:
        shape = np.broadcast_shapes(*(t.shape for t in types))
    except ValueError:
        shapes = " and ".join(str(t.shape) for t in types)
        raise ShapeError(f"{name} cannot broadcast shapes {shapes}: trailing dims must be equal or 1") from None
    return Rule(shape, dtype, tuple(broadcast_factors(t.shape, shape) for t in types), tuple(range(len(shape))), linear)


_DIVISION, _POLYNOMIAL, _CALL = 4, 24, 100
"""The `operations` of a quotient or a root, of our own vectorised functions, and of the C library's."""


def elementwise(
    name: str,
    function: Callable[..., Any],
    floats: str | None,
    *gradients: Gradient,
    integers: str | None = None,
    complexes: str | None = None,
    linear: Linear = (),
    dtype: np.dtype | None = None,
    **fields: Any,
) -> Primitive:
    """Declare an element-wise primitive. This is all that eager calls, gradients and fused loops need of it.

    Args:
        name: For plans and errors.
        function: Its NumPy evaluation.
        floats: One element for float operands, as a C expression in `{0}`, `{1}`, ...; None if it has none.
        gradients: For each operand, `(cotangent, result, *operands)` in primitives. Complex results and operands
            arrive conjugated, so that the formula of a real function serves for them too.
        integers: The expression for integers and bools.
        complexes: The expression for complex numbers.
        linear: The groups of operands in which it is linear, through which a pending sum passes.
        dtype: Of the result, if that is not the last operand's.
        fields: Further fields of the Primitive.
    """
    expressions = dict.fromkeys(dtypes.FLOATS, floats) | dict.fromkeys(dtypes.COMPLEX, complexes)

    def gradient(index: int, g: Value, *values: Value) -> Value | None:
        return g if gradients[index] is _same else gradients[index](g, *map(conjugated, values))

    return Primitive(
        name,
        lambda *types: pointwise_rule(name, types, dtype or types[-1].dtype, linear),
        lambda block, *arrays: function(*arrays),
        gradient if gradients else None,
        Kind.ELEMENTWISE,
        expression=lambda op: expressions.get(op.operands[-1].dtype, integers),
        function=function,
        **fields,
    )


def _exact(name: str, function: Any, expression: str, *gradients: Gradient, **more: Any) -> Primitive:
    """A primitive whose expression is the same for floats and integers and, by default, complex numbers."""
    more.setdefault("complexes", expression)
    return elementwise(name, function, expression, *gradients, integers=expression, **more)


def _ordered(name: str, function: Any, expression: str, *gradients: Gradient, **more: Any) -> Primitive:
    """The same for real numbers alone."""
    return _exact(name, function, expression, *gradients, takes_complex=False, **more)


def _libm(name: str, function: Any, *gradients: Gradient, operations: int = _CALL, **more: Any) -> Primitive:
    """A function of the C library. It is not vectorised, so loops store its result and do not compute it again."""
    c_name = {"absolute": "fabs"}.get(name, name.replace("arc", "a"))
    expression = f"LIBM({c_name}, {{0}})" if function.nin == 1 else f"LIBM2({c_name}, {{0}}, {{1}})"
    more.update(operations=operations, is_expensive_to_recompute=True)
    return elementwise(name, function, expression, *gradients, **more)


def _analytic(name: str, gradient: Callable[..., Value], **more: Any) -> Primitive:
    """A function of NumPy's that the C library has for complex numbers too."""
    return _libm(name, getattr(np, name), gradient, complexes=f"CLIBM({name.replace('arc', 'a')}, {{0}})", **more)


def conjugated(x: Value) -> Value:
    """`x` itself, unless it is complex."""
    return conj(x) if x.dtype in dtypes.COMPLEX else x


def _without_one(op: Op, x: Value, y: Value) -> Value | None:
    """A product with the constant 1 is its other operand."""
    for one, other, type in (x, y, op.operands[1]), (y, x, op.operands[0]):
        if one.is_constant and one.data == 1 and type is op.type:
            return other
    return None


def _same(g: Value, *_: Value) -> Value:
    return g


add = _exact("add", np.add, "{0} + {1}", _same, _same, linear=((0, 1),))
subtract = _exact("subtract", np.subtract, "{0} - {1}", _same, lambda g, *_: negative(g), linear=((0, 1),))
negative = _exact("negative", np.negative, "-{0}", lambda g, *_: negative(g), linear=((0,),))
multiply = _exact(
    "multiply",
    np.multiply,
    "{0} * {1}",
    lambda g, out, x, y: multiply(g, y),
    lambda g, out, x, y: multiply(g, x),
    complexes="COMPLEX(times, {0}, {1})",
    linear=((0,), (1,)),
    simplify=_without_one,
)
divide = elementwise(
    "divide",
    np.divide,
    "{0} / {1}",
    lambda g, out, x, y: divide(g, y),
    lambda g, out, x, y: multiply(g, negative(divide(out, y))),
    complexes="COMPLEX(over, {0}, {1})",
    linear=((0,),),
    operations=_DIVISION,
)
power = elementwise(
    "power",
    np.power,
    "LIBM2(pow, {0}, {1})",
    lambda g, out, x, y: multiply(g, multiply(y, power(x, where(equal(y, 0), 1, subtract(y, 1))))),
    lambda g, out, x, y: multiply(g, multiply(out, log(where(equal(x, 0), 1, x)))),
    operations=_CALL,
    is_expensive_to_recompute=True,
)
floor_divide = elementwise("floor_divide", np.floor_divide, None)
remainder = elementwise(
    "remainder", np.remainder, None, _same, lambda g, _, x, y: multiply(g, negative(floor_divide(x, y)))
)


def _share(g: Value, out: Value, mine: Value, other: Value) -> Value:
    """The gradient of a maximum or minimum goes to the operand that won, and is halved at a tie."""
    return where(equal(mine, out), where(equal(other, out), multiply(g, 0.5), g), 0)


def _other_share(g: Value, out: Value, x: Value, y: Value) -> Value:
    return _share(g, out, y, x)


maximum = _ordered("maximum", np.maximum, "MAX({0}, {1})", _share, _other_share)
minimum = _ordered("minimum", np.minimum, "MIN({0}, {1})", _share, _other_share)


def _erf(x: np.ndarray) -> np.ndarray:
    from scipy.special import erf  # importing SciPy takes as long as starting mpipar

    return erf(x)


exp = elementwise(
    "exp", np.exp, "EXP({0})", lambda g, out, x: multiply(g, out), complexes="CLIBM(exp, {0})", operations=_POLYNOMIAL
)
expm1 = _libm("expm1", np.expm1, lambda g, out, x: multiply(g, add(out, 1)))
log = elementwise(
    "log", np.log, "LOG({0})", lambda g, out, x: divide(g, x), complexes="CLIBM(log, {0})", operations=_POLYNOMIAL
)
# A quotient of natural logarithms would miss the whole numbers at the powers of the base.
log2 = _libm("log2", np.log2, lambda g, out, x: divide(g, multiply(x, math.log(2))))
log10 = _libm("log10", np.log10, lambda g, out, x: divide(g, multiply(x, math.log(10))))
log1p = _libm("log1p", np.log1p, lambda g, out, x: divide(g, add(x, 1)))
sqrt = _analytic("sqrt", lambda g, out, x: multiply(g, divide(0.5, out)), operations=_DIVISION)
tanh = elementwise(
    "tanh",
    np.tanh,
    "TANH({0})",
    lambda g, out, x: multiply(g, subtract(1, multiply(out, out))),
    complexes="CLIBM(tanh, {0})",
    operations=_POLYNOMIAL,
)
logistic = elementwise(
    "logistic",
    lambda x: 1 / (np.exp(-x) + x.dtype.type(1)),
    "1 / (1 + EXP(-{0}))",
    lambda g, out, x: multiply(g, multiply(out, subtract(1, out))),
    operations=_POLYNOMIAL,
)
sin = _analytic("sin", lambda g, out, x: multiply(g, cos(x)))
cos = _analytic("cos", lambda g, out, x: multiply(g, negative(sin(x))))
tan = _analytic("tan", lambda g, out, x: multiply(g, add(multiply(out, out), 1)))
sinh = _analytic("sinh", lambda g, out, x: multiply(g, cosh(x)))
cosh = _analytic("cosh", lambda g, out, x: multiply(g, sinh(x)))
arcsin = _analytic("arcsin", lambda g, out, x: divide(g, sqrt(multiply(subtract(1, x), add(x, 1)))))
arccos = _analytic("arccos", lambda g, out, x: divide(g, negative(sqrt(multiply(subtract(1, x), add(x, 1))))))
arctan = _analytic("arctan", lambda g, out, x: divide(g, add(multiply(x, x), 1)))
arcsinh = _analytic("arcsinh", lambda g, out, x: divide(g, cosh(out)))
arccosh = _analytic("arccosh", lambda g, out, x: divide(g, multiply(sqrt(subtract(x, 1)), sqrt(add(x, 1)))))
arctanh = _analytic("arctanh", lambda g, out, x: divide(g, multiply(subtract(1, x), add(x, 1))))


def _over(x: Value, radius: Value) -> Value:
    """`x / radius`, and 0 at the origin."""
    return divide(x, where(equal(radius, 0), math.inf, radius))


def _turn(g: Value, along: Value, across: Value) -> Value:
    """The gradient of an angle. The square of the radius could overflow."""
    radius = hypot(along, across)
    return multiply(g, _over(_over(across, radius), radius))


hypot = _libm(
    "hypot", np.hypot, lambda g, out, x, y: multiply(g, _over(x, out)), lambda g, out, x, y: multiply(g, _over(y, out))
)
arctan2 = _libm("arctan2", np.arctan2, lambda g, out, y, x: _turn(g, y, x), lambda g, _, y, x: negative(_turn(g, x, y)))
copysign = _libm(
    "copysign",
    np.copysign,
    lambda g, out, x, y: multiply(g, multiply(sign(x), sign(out))),
    lambda *_: None,
    operations=1,
)
nextafter = _libm("nextafter", np.nextafter, _same, lambda *_: None)
erf = elementwise(
    "erf",
    _erf,
    "ERF({0})",
    lambda g, out, x: multiply(g, multiply(exp(negative(multiply(x, x))), 2 / math.sqrt(math.pi))),
    operations=_POLYNOMIAL,
)
absolute = _libm("absolute", np.absolute, lambda g, out, x: multiply(g, sign(x)), operations=1)
sign = _ordered("sign", np.sign, "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}")
floor = _libm("floor", np.floor, operations=1)
rint = _libm("rint", np.rint, operations=1)

equal = _exact("equal", np.equal, "{0} == {1}", dtype=dtypes.bool_)
less = _ordered("less", np.less, "{0} < {1}", dtype=dtypes.bool_)
less_equal = _ordered("less_equal", np.less_equal, "{0} <= {1}", dtype=dtypes.bool_)
bitwise_and = _exact("bitwise_and", np.bitwise_and, "{0} & {1}")
bitwise_or = _exact("bitwise_or", np.bitwise_or, "{0} | {1}")
bitwise_xor = _exact("bitwise_xor", np.bitwise_xor, "{0} ^ {1}")
right_shift = _exact("right_shift", np.right_shift, "SHIFT({0}, {1})")
left_shift = _exact("left_shift", np.left_shift, "(u64)({1}) < 8 * sizeof({0}) ? (u64)({0}) << {1} : 0")

where = _exact(
    "where",
    np.where,
    "{0} ? {1} : {2}",
    _same,  # never asked for: the condition is a bool
    lambda g, out, test, x, y: where(test, g, 0),
    lambda g, out, test, x, y: where(test, 0, g),
    linear=((1, 2),),
)


def _between_parts(
    name: str,
    function: Callable[..., Any],
    expression: str,
    dtype: Callable[[np.dtype], np.dtype],
    gradient: Callable[[int, Value], Value],
) -> Primitive:
    """A linear map between complex numbers and their parts. `gradient` takes an operand's index and a cotangent."""
    return Primitive(
        name,
        lambda *types: pointwise_rule(name, types, dtype(types[0].dtype), (tuple(range(len(types))),)),
        lambda block, *arrays: function(*arrays),
        lambda index, g, *_: gradient(index, g),
        Kind.ELEMENTWISE,
        expression=lambda op: expression,
        function=function,
    )


def _joined(real: np.ndarray, imag: np.ndarray) -> np.ndarray:
    """`real + 1j * imag` would make NaN of an infinite part."""
    result = np.empty(np.broadcast_shapes(real.shape, imag.shape), dtypes.complex_of(real.dtype))
    result.real, result.imag = real, imag
    return result


real = _between_parts("real", np.real, "__real__ {0}", dtypes.real_of, lambda _, g: from_parts(g, 0))
imag = _between_parts("imag", np.imag, "__imag__ {0}", dtypes.real_of, lambda _, g: from_parts(0, g))
conj = _between_parts("conj", np.conj, "~{0}", dtypes.complex_of, lambda _, g: conj(g))
from_parts = _between_parts(
    "from_parts", _joined, "__builtin_complex({0}, {1})", dtypes.complex_of, lambda at, g: imag(g) if at else real(g)
)

_WIDE = dtypes.float64, dtypes.int32, dtypes.int64, dtypes.uint32, dtypes.uint64
"""On their way to half precision, these would be rounded to float32 first."""


def _cast_rule(x: TensorType, dtype: np.dtype) -> Rule:
    dtypes.check_cast(x.dtype, dtype)
    widens = x.dtype in dtypes.INEXACT and dtype in dtypes.INEXACT and dtypes.promote([x.dtype, dtype]) == dtype
    return pointwise_rule("cast", (x,), dtype, ((0,),) if widens or dtype == x.dtype else ())


def _is_made_by(x: Value, primitive: Primitive) -> bool:
    return x.op is not None and x.op.primitive is primitive


def _converted_back(op: Op, x: Value, first: Primitive) -> Value | None:
    """What `x` was made from by the conversion `first`, if `op` restores its type."""
    return x.inputs[0] if _is_made_by(x, first) and x.op.operands[0] is op.type else None


def _cast_gradient(index: int, g: Value, out: Value, x: Value, dtype: np.dtype) -> Value:
    if _is_made_by(x, narrow):
        return g
    return cast(real(g) if g.dtype in dtypes.COMPLEX and x.dtype in dtypes.FLOATS else g, dtype=x.dtype)


cast: Primitive = Primitive(
    "cast",
    _cast_rule,
    lambda block, x, dtype: x.astype(dtype),
    _cast_gradient,
    Kind.ELEMENTWISE,
    simplify=lambda op, x: _converted_back(op, x, narrow) or if_same_type(op, x),
    expression=lambda op: (
        "round_to_odd({0})" if op.type.dtype in dtypes.HALVES and op.operands[0].dtype in _WIDE else "{0}"
    ),
)

# A cast of float32 to the half precision that it was widened from. It loses nothing, so unlike `cast` it is linear,
# does not round the cotangent, and cancels against a cast before or after it.
narrow: Primitive = Primitive(
    "narrow",
    lambda x, dtype: pointwise_rule("narrow", (x,), dtype, ((0,),)),
    cast.evaluate,
    unchanged,
    Kind.ELEMENTWISE,
    simplify=lambda op, x: _converted_back(op, x, cast),
    expression=cast.expression,
)

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)


def _threefry(key: np.ndarray, counter: np.ndarray) -> np.ndarray:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011). The low half of each uint64 is its first word."""
    shape, half = np.broadcast_shapes(key.shape, counter.shape), np.uint64(32)
    key, counter = np.atleast_1d(key, counter)
    keys = [key.astype(np.uint32), (key >> half).astype(np.uint32)]
    keys.append(keys[0] ^ keys[1] ^ np.uint32(0x1BD11BDA))
    left, right = counter.astype(np.uint32) + keys[0], (counter >> half).astype(np.uint32) + keys[1]
    for injection in range(1, 6):
        for rotation in _ROTATIONS[(injection - 1) % 2]:
            left += right
            right = (right << np.uint32(rotation) | right >> np.uint32(32 - rotation)) ^ left
        left += keys[injection % 3]
        right += keys[(injection + 1) % 3] + np.uint32(injection)
    return (right.astype(np.uint64) << half | left).reshape(shape)


threefry = _exact("threefry", _threefry, "threefry({0}, {1})", operations=_CALL, is_expensive_to_recompute=True)
