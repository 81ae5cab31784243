"""Rules for arithmetic, logic and activations."""

from collections.abc import Callable
from typing import Any

from mpipar._base import dtypes
from mpipar._ops import activations as a
from mpipar._ops import floats, logic
from mpipar._ops import pointwise as p
from mpipar._ops import trigonometry as t
from mpipar._ops.shapes import broadcast_to
from mpipar._ops.widening import widening
from mpipar._tensor.creation import full_like
from mpipar._tensor.operands import as_value
from mpipar._tensor.tensor import Tensor, wrap
from mpipar._torch.kinds import Spec
from mpipar._torch.rules.table import rule, rules


def _scaled(x: Any, alpha: float) -> Any:
    return x if alpha == 1 else x * alpha


def in_dtype(x: Any, like: Spec) -> Tensor:
    """A number or a tensor in the dtype of the result."""
    return wrap(as_value(x, like.dtype))


@rule("div divide true_divide")
def _divide(x: Any, y: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode != "trunc":
        return p.divide(x, y) if rounding_mode is None else p.floor_divide(x, y)
    down = p.floor_divide(x, y)
    if down.dtype in dtypes.FLOATS:
        return p.trunc(p.divide(x, y))
    return down + ((down < 0) & (p.remainder(x, y) != 0))


@rule("fmod")
def _fmod(x: Tensor, y: Any) -> Tensor:
    return p.where(x < 0, -p.remainder(-x, abs(y)), p.remainder(x, abs(y)))


@rule("pow")
def _power(x: Any, exponent: Any, like: Spec) -> Tensor:
    x = x.astype(like.dtype) if isinstance(x, Tensor) and x.dtype not in dtypes.FLOATS else x
    return p.power(x, exponent)


@rule("copy")
def _copy(x: Tensor, source: Any, like: Spec) -> Tensor:
    source = in_dtype(source, like)
    return broadcast_to(source.reshape(source.shape[max(source.ndim - x.ndim, 0) :]), like.shape)


@rule("hardtanh")
def _hardtanh(x: Tensor, min_val: float = -1, max_val: float = 1) -> Tensor:
    """Unlike `clip`, it has no gradient at a bound."""
    return p.where(x <= min_val, min_val, p.where(x >= max_val, max_val, x))


@rule("elu")
def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    below = p.expm1(p.where(x > 0, 0, x) * input_scale) * alpha  # an overflow in the unused branch would give NaN
    return _scaled(p.where(x > 0, x, below), scale)


@rule("softplus")
def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return p.where(x * beta > threshold, x, _scaled(a.softplus(_scaled(x, beta)), 1 / beta))


@rule("prelu")
def _prelu(x: Tensor, weight: Tensor) -> Tensor:
    return p.where(x > 0, x, x * weight.reshape((-1,) * (x.ndim > 0) + (1,) * (x.ndim - 2)))


@rule("glu")
def _glu(x: Tensor, dim: int = -1) -> Tensor:
    before, half = (slice(None),) * (dim % x.ndim), x.shape[dim] // 2
    return x[(*before, slice(half))] * p.sigmoid(x[(*before, slice(half, None))])


@rule("xlogy")
def x_log_y(x: Any, y: Any) -> Tensor:
    """`x * log(y)`, which is 0 where `x` is."""
    return p.multiply(x, p.log(p.where(p.equal(x, 0) & p.less_equal(y, 0), 1, y)))


def _widened(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Half precision is rounded once, at the end."""
    wide = widening(name="an imported activation")(function)
    return lambda x: wide(x)


rules(
    {
        "add": lambda x, y, alpha=1: p.add(x, _scaled(y, alpha)),
        "sub subtract": lambda x, y, alpha=1: p.subtract(x, _scaled(y, alpha)),
        "rsub": lambda x, y, alpha=1: p.subtract(y, _scaled(x, alpha)),
        "mul multiply": p.multiply,
        "floor_divide": p.floor_divide,
        "remainder": p.remainder,
        "addcmul": lambda x, y, z, value=1: x + _scaled(y * z, value),
        "addcdiv": lambda x, y, z, value=1: x + _scaled(y / z, value),
        "lerp": lambda x, y, weight: x + weight * (y - x),
        "maximum max.other": p.maximum,
        "minimum min.other": p.minimum,
        "fmax": lambda x, y: p.where((x >= y) | (y != y), x, y),
        "fmin": lambda x, y: p.where((x <= y) | (y != y), x, y),
        "clamp clip": lambda x, min=None, max=None: p.clip(x, min, max),
        "clamp_min": lambda x, least: p.clip(x, least),
        "clamp_max": lambda x, most: p.clip(x, None, most),
        "where.self where.ScalarSelf where.ScalarOther where.Scalar": lambda mask, x, y, like: p.where(
            mask, in_dtype(x, like), in_dtype(y, like)
        ),
        "masked_fill": lambda x, mask, value, like: p.where(mask, in_dtype(value, like), x),
        "fill": lambda x, value: full_like(x, value),
        "zero": lambda x: full_like(x, 0),
        "eq": p.equal,
        "ne not_equal": p.not_equal,
        "lt less": p.less,
        "le less_equal": p.less_equal,
        "gt greater": p.greater,
        "ge greater_equal": p.greater_equal,
        "logical_and": logic.logical_and,
        "logical_or": logic.logical_or,
        "logical_xor": logic.logical_xor,
        "logical_not": logic.logical_not,
        "bitwise_and __and__": p.bitwise_and,
        "bitwise_or __or__": p.bitwise_or,
        "bitwise_xor __xor__": p.bitwise_xor,
        "bitwise_not": p.invert,
        "bitwise_left_shift __lshift__": lambda x, y, like: p.left_shift(in_dtype(x, like), in_dtype(y, like)),
        "bitwise_right_shift __rshift__": lambda x, y, like: p.right_shift(in_dtype(x, like), in_dtype(y, like)),
        "signbit": floats.signbit,
        "copysign": lambda x, y, like: floats.copysign(in_dtype(x, like), in_dtype(y, like)),
        "isnan": logic.isnan,
        "isinf": logic.isinf,
        "isfinite": logic.isfinite,
        "isposinf": logic.isposinf,
        "isneginf": logic.isneginf,
        "abs absolute": p.absolute,
        "neg negative": p.negative,
        "sign sgn": lambda x: p.where(x != x, 0, p.sign(x)),
        "floor": p.floor,
        "ceil": p.ceil,
        "round.default": lambda x: p.round(x),
        "round.decimals": p.round,
        "trunc fix": p.trunc,
        "frac": lambda x: x - p.trunc(x),
        "square": p.square,
        "reciprocal": lambda x: 1 / x,
        "sqrt": p.sqrt,
        "rsqrt": p.rsqrt,
        "exp": p.exp,
        "exp2": lambda x: p.power(2.0, x),
        "expm1": p.expm1,
        "log": p.log,
        "log1p": p.log1p,
        "log2": p.log2,
        "log10": p.log10,
        "sin": p.sin,
        "cos": p.cos,
        "tan": t.tan,
        "asin arcsin": t.arcsin,
        "acos arccos": t.arccos,
        "atan arctan": t.arctan,
        "atan2 arctan2": t.arctan2,
        "asinh arcsinh": t.arcsinh,
        "acosh arccosh": t.arccosh,
        "sinh": t.sinh,
        "cosh": t.cosh,
        "tanh": p.tanh,
        "atanh": t.arctanh,
        "erf": p.erf,
        "sigmoid": p.sigmoid,
        "relu": a.relu,
        "relu6": lambda x: _hardtanh(x, 0, 6),
        "leaky_relu": a.leaky_relu,
        "silu": a.silu,
        "gelu": a.gelu,
        "mish": _widened(lambda x: x * p.tanh(a.softplus(x))),
        "hardsigmoid": _widened(lambda x: _hardtanh(x + 3, 0, 6) / 6),
        "hardswish": _widened(lambda x: x * _hardtanh(x + 3, 0, 6) / 6),
        "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
        "log_sigmoid": lambda x: -a.softplus(-x),
        "threshold": lambda x, threshold, value: p.where(x <= threshold, value, x),
        "to type_as _to_copy prims::convert_element_type": lambda x, *_, like: x,
        "clone contiguous alias lift_fresh lift_fresh_copy positive resolve_conj resolve_neg": lambda x: x,
        "item _local_scalar_dense": lambda x: x.detach().reshape(()),
        "detach": lambda x: x.detach(),
    }
)
