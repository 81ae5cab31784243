"""The operators that work element by element. Keyword-only parameters are attributes."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

import mpipar as mp
from mpipar.compat._arithmetic import is_integer, truncated_quotient
from mpipar.compat.mindspore._primitive import primitives


def _truncated(x: Any) -> mp.Tensor:
    return mp.where(x < 0, mp.ceil(x), mp.floor(x))


def real_div(x: Any, y: Any) -> mp.Tensor:
    """The quotient, which for integers is rounded towards 0."""
    return truncated_quotient(x, y) if is_integer(x) and is_integer(y) else mp.divide(x, y)


def _truncate_div(x: Any, y: Any) -> mp.Tensor:
    return truncated_quotient(x, y) if is_integer(x) and is_integer(y) else _truncated(mp.divide(x, y))


def _truncate_mod(x: Any, y: Any) -> mp.Tensor:
    """The remainder with the sign of `x`."""
    size = mp.remainder(abs(x), abs(y))
    return mp.where(mp.less(x, 0), -size, size)


def _unless_zero(function: Callable[..., mp.Tensor], position: int) -> Callable[..., mp.Tensor]:
    """`function`, but 0 where the operand at `position` is, with no NaN in the result or the gradients."""

    def guarded(x: Any, y: Any) -> mp.Tensor:
        is_zero = mp.equal((x, y)[position], 0)
        return mp.where(is_zero, 0, function(*(_or_one(is_zero, operand) for operand in (x, y))))

    return guarded


def _guarded_product(x: Any, y: Any) -> mp.Tensor:
    """`x * y`, but 0 where `y` is, even if `x` is not finite."""
    return mp.where(mp.equal(y, 0) & ~mp.isfinite(x), 0, x) * y


def _xlogy(x: Any, y: Any) -> mp.Tensor:
    return x * mp.log(_or_one(mp.equal(x, 0) & ~(mp.greater(y, 0) & mp.isfinite(y)), y))


def _or_one(condition: mp.Tensor, x: Any) -> Any:
    return mp.where(condition, 1, x) if isinstance(x, mp.Tensor | np.ndarray) else x or 1


def _elu(x: Any, *, alpha: float = 1.0) -> mp.Tensor:
    return mp.where(x > 0, x, alpha * mp.expm1(mp.where(x > 0, 0, x)))


def _along_channels(vector: Any, x: Any) -> mp.Tensor:
    """A number for each channel, ready to broadcast against `x`."""
    return mp.reshape(vector, (-1, *[1] * (x.ndim - 2)))


def _bias_add(x: Any, bias: Any, *, data_format: str = "NCHW") -> mp.Tensor:
    return mp.add(x, bias if data_format == "NHWC" else _along_channels(bias, x))


primitives(
    {
        "Add TensorAdd": mp.add,
        "Sub": mp.subtract,
        "Mul": mp.multiply,
        "Div": mp.divide,
        "RealDiv": real_div,
        "FloorDiv": mp.floor_divide,
        "FloorMod": mp.remainder,
        "TruncateDiv": _truncate_div,
        "Mod TruncateMod": _truncate_mod,
        "DivNoNan": _unless_zero(mp.divide, 1),
        "MulNoNan": _guarded_product,
        "Xdivy": _unless_zero(mp.divide, 0),
        "Xlogy": _xlogy,
        "SquaredDifference": lambda x, y: mp.square(x - y),
        "Pow": mp.power,
        "Maximum": mp.maximum,
        "Minimum": mp.minimum,
        "AddN": lambda tensors: reduce(mp.add, tensors),
        "Lerp": lambda start, end, weight: start + weight * (end - start),
        "BiasAdd": _bias_add,
        "Neg": mp.negative,
        "Abs": mp.absolute,
        "Sign": mp.sign,
        "Floor": mp.floor,
        "Ceil": mp.ceil,
        "Round Rint": mp.round,
        "Trunc": _truncated,
        "Reciprocal Inv": lambda x: mp.divide(1, x),
        "Square": mp.square,
        "Sqrt": mp.sqrt,
        "Rsqrt": mp.rsqrt,
        "Exp": mp.exp,
        "Expm1": mp.expm1,
        "Log": mp.log,
        "Log1p": mp.log1p,
        "Sin": mp.sin,
        "Cos": mp.cos,
        "Tan": mp.tan,
        "Asin": mp.arcsin,
        "ACos": mp.arccos,
        "Atan": mp.arctan,
        "Atan2": mp.arctan2,
        "Sinh": mp.sinh,
        "Cosh": mp.cosh,
        "Tanh": mp.tanh,
        "Asinh": mp.arcsinh,
        "Acosh": mp.arccosh,
        "Atanh": mp.arctanh,
        "Erf": mp.erf,
        "Erfc": lambda x: (1 - mp.erf(mp.astype(x, mp.float64))).astype(x.dtype),
        "Sigmoid": mp.sigmoid,
        "Softplus": mp.softplus,
        "Softsign": lambda x: x / (1 + abs(x)),
        "ReLU": mp.relu,
        "ReLU6": lambda x: mp.clip(mp.relu(x), None, 6),  # slope 0 at 0, and 1 at 6
        "ReLUV2": lambda x: (mp.relu(x), x > 0),
        "PReLU": lambda x, slopes: mp.where(x > 0, x, x * _along_channels(slopes, x)),
        "GeLU Gelu": mp.gelu,
        "FastGeLU FastGelu": lambda x: x * mp.sigmoid(1.702 * x),
        "Elu": _elu,
        "SeLU": lambda x: 1.0507009873554805 * _elu(x, alpha=1.6732632423543772),
        "Mish": lambda x: x * mp.tanh(mp.softplus(x)),
        "HSigmoid": lambda x: mp.where(x >= 3, 1, mp.relu(x / 6 + 0.5)),  # slope 0 at both corners
        "HSwish": lambda x: x * mp.clip(x / 6 + 0.5, 0, 1),
        "HShrink": lambda x, *, lambd=0.5: mp.where(abs(x) <= lambd, 0, x),
        "SoftShrink": lambda x, *, lambd=0.5: x - mp.clip(x, -lambd, lambd),
        "Equal": mp.equal,
        "NotEqual": mp.not_equal,
        "ApproximateEqual": lambda x, y, *, tolerance=1e-5: abs(x - y) < tolerance,
        "Less": mp.less,
        "LessEqual": mp.less_equal,
        "Greater": mp.greater,
        "GreaterEqual": mp.greater_equal,
        "LogicalAnd": mp.logical_and,
        "LogicalOr": mp.logical_or,
        "LogicalNot": mp.logical_not,
        "BitwiseAnd": mp.bitwise_and,
        "BitwiseOr": mp.bitwise_or,
        "BitwiseXor": mp.bitwise_xor,
        "Invert": mp.invert,
        "IsFinite": mp.isfinite,
        "IsNan": mp.isnan,
        "IsInf": mp.isinf,
        "Select": mp.where,
        "MaskedFill": lambda x, mask, value: mp.where(mask, value, x),
    }
)
