"""Primitives that work element by element, with NumPy's broadcasting. Operands arrive with equal dtypes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import ShapeError
from mpipar._graph.primitive import Block, Primitive
from mpipar._graph.value import Value
from mpipar._sharding.layout import TensorType
from mpipar._sharding.rule import Rule, broadcast_factors

Linear = tuple[tuple[int, ...], ...]


def pointwise_rule(name: str, types: tuple[TensorType, ...], dtype: np.dtype, linear: Linear = ()) -> Rule:
    """Every dim of the broadcast result is a factor."""
    try:
        shape = np.broadcast_shapes(*(t.shape for t in types))
    except ValueError:
        shapes = " and ".join(str(t.shape) for t in types)
        raise ShapeError(f"{name} cannot broadcast shapes {shapes}: trailing dims must be equal or 1") from None
    return Rule(shape, dtype, tuple(broadcast_factors(t.shape, shape) for t in types), tuple(range(len(shape))), linear)


def _pointwise(
    name: str,
    function: Callable[..., Any],
    c: str | None,
    *gradients: Callable[..., Value],
    c_int: str | None = None,
    linear: Linear = (),
    dtype: np.dtype | None = None,
) -> Primitive:
    """`c` serves floats and `c_int` integers and bools; `gradients` has a `(g, out, *operands)` for each operand."""

    def evaluate(block: Block, *arrays: np.ndarray) -> Any:
        if arrays[-1].dtype in dtypes.HALVES:
            wide = (a.astype(np.float32) if a.dtype in dtypes.HALVES else a for a in arrays)
            return np.asarray(function(*wide)).astype(block.op.type.dtype, copy=False)
        return function(*arrays)

    def gradient(index: int, g: Value, out: Value, *operands: Value) -> Value:
        return gradients[index](g, out, *operands)

    return Primitive(
        name,
        lambda *types: pointwise_rule(name, types, dtype or types[-1].dtype, linear),
        evaluate,
        gradient if gradients else None,
        c=lambda op: c if op.operands[-1].dtype in dtypes.FLOATS else c_int,
    )


def _exact(name: str, function: Callable[..., Any], c: str, *gradients: Callable[..., Value], **more: Any) -> Primitive:
    """A primitive whose C is the same for floats and integers."""
    return _pointwise(name, function, c, *gradients, c_int=c, **more)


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
    linear=((0,), (1,)),
)
divide = _pointwise(
    "divide",
    np.divide,
    "{0} / {1}",
    lambda g, out, x, y: divide(g, y),
    lambda g, out, x, y: multiply(g, negative(divide(out, y))),
    linear=((0,),),
)
power = _pointwise(
    "power",
    np.power,
    "POW({0}, {1})",
    lambda g, out, x, y: multiply(g, multiply(y, power(x, where(equal(y, 0), 1, subtract(y, 1))))),
    lambda g, out, x, y: multiply(g, multiply(out, log(where(equal(x, 0), 1, x)))),
)
floor_divide = _pointwise("floor_divide", np.floor_divide, None)
remainder = _pointwise(
    "remainder", np.remainder, None, _same, lambda g, _, x, y: multiply(g, negative(floor_divide(x, y)))
)


def _share(g: Value, out: Value, mine: Value, other: Value) -> Value:
    """The gradient of a maximum or minimum goes to the operand that won, and is halved at a tie."""
    return where(equal(mine, out), where(equal(other, out), multiply(g, 0.5), g), 0)


def _other_share(g: Value, out: Value, x: Value, y: Value) -> Value:
    return _share(g, out, y, x)


maximum = _exact("maximum", np.maximum, "MAX({0}, {1})", _share, _other_share)
minimum = _exact("minimum", np.minimum, "MIN({0}, {1})", _share, _other_share)

exp = _pointwise("exp", np.exp, "EXP({0})", lambda g, out, x: multiply(g, out))
expm1 = _pointwise("expm1", np.expm1, "LIBM(expm1, {0})", lambda g, out, x: multiply(g, add(out, 1)))
log = _pointwise("log", np.log, "LOG({0})", lambda g, out, x: divide(g, x))
log1p = _pointwise("log1p", np.log1p, "LIBM(log1p, {0})", lambda g, out, x: divide(g, add(x, 1)))
sqrt = _pointwise("sqrt", np.sqrt, "LIBM(sqrt, {0})", lambda g, out, x: multiply(g, divide(0.5, out)))
tanh = _pointwise("tanh", np.tanh, "TANH({0})", lambda g, out, x: multiply(g, subtract(1, multiply(out, out))))
logistic = _pointwise(
    "logistic",
    lambda x: 1 / (np.exp(-x) + x.dtype.type(1)),
    "1 / (1 + EXP(-{0}))",
    lambda g, out, x: multiply(g, multiply(out, subtract(1, out))),
)
sin = _pointwise("sin", np.sin, "LIBM(sin, {0})", lambda g, out, x: multiply(g, cos(x)))
cos = _pointwise("cos", np.cos, "LIBM(cos, {0})", lambda g, out, x: multiply(g, negative(sin(x))))
erf = _pointwise(
    "erf",
    lambda x: np.vectorize(math.erf, otypes=[x.dtype])(x),
    "LIBM(erf, {0})",
    lambda g, out, x: multiply(g, multiply(exp(negative(multiply(x, x))), 2 / math.sqrt(math.pi))),
)
absolute = _pointwise("absolute", np.absolute, "LIBM(fabs, {0})", lambda g, out, x: multiply(g, sign(x)))
sign = _exact("sign", np.sign, "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}")
floor = _pointwise("floor", np.floor, "LIBM(floor, {0})")
rint = _pointwise("rint", np.rint, "LIBM(rint, {0})")

equal = _exact("equal", np.equal, "{0} == {1}", dtype=dtypes.bool_)
less = _exact("less", np.less, "{0} < {1}", dtype=dtypes.bool_)
less_equal = _exact("less_equal", np.less_equal, "{0} <= {1}", dtype=dtypes.bool_)
bitwise_and = _exact("bitwise_and", np.bitwise_and, "{0} & {1}")
bitwise_or = _exact("bitwise_or", np.bitwise_or, "{0} | {1}")
bitwise_xor = _exact("bitwise_xor", np.bitwise_xor, "{0} ^ {1}")
right_shift = _exact("right_shift", np.right_shift, "SHIFT({0}, {1})")

where = _exact(
    "where",
    np.where,
    "{0} ? {1} : {2}",
    _same,  # never asked for: the condition is a bool
    lambda g, out, test, x, y: where(test, g, 0),
    lambda g, out, test, x, y: where(test, 0, g),
    linear=((1, 2),),
)


_WIDE = dtypes.float64, dtypes.int32, dtypes.int64, dtypes.uint32, dtypes.uint64
"""On their way to half precision, these would be rounded to float32 first."""


def _cast_rule(x: TensorType, dtype: np.dtype) -> Rule:
    widens = x.dtype in dtypes.FLOATS and dtype in dtypes.FLOATS and dtype.itemsize > x.dtype.itemsize
    return pointwise_rule("cast", (x,), dtype, ((0,),) if widens else ())


cast = Primitive(
    "cast",
    _cast_rule,
    lambda block, x, dtype: x.astype(dtype),
    lambda index, g, out, x, dtype: cast(g, dtype=x.dtype),
    c=lambda op: "round_to_odd({0})" if op.type.dtype in dtypes.HALVES and op.operands[0].dtype in _WIDE else "{0}",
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


threefry = _exact("threefry", _threefry, "threefry({0}, {1})")
