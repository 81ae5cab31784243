"""Activations, softmax and dropout."""

import math
from functools import partial
from typing import Any

from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError
from mpipar._ops import draws, reductions
from mpipar._ops.operator import operator
from mpipar._ops.pointwise import absolute, erf, exp, log, log1p, sigmoid, where
from mpipar._ops.widening import widening
from mpipar._partition.layouts import settled
from mpipar._tensor.operands import Axis, Operand, as_tensor, promoted
from mpipar._tensor.tensor import Tensor, read, wrap
from mpipar._transforms.gradients import with_rule

_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


@operator
def relu(x: Operand) -> Tensor:
    """`max(x, 0)`, with gradient 0 at 0."""
    # The gradient reads the result, so `x` need not be kept.
    return with_rule(lambda x: where(x <= 0, x.dtype.type(0), x), lambda g, y, _: [where(y <= 0, 0, g)], as_tensor(x))


@operator
@widening(real=True)
def leaky_relu(x: Operand, negative_slope: float = 0.01) -> Tensor:
    """`x` where it is positive, else `negative_slope * x`."""
    return where(x > 0, x, x * negative_slope)


@operator
@widening(real=True)
def silu(x: Operand) -> Tensor:
    """`x * sigmoid(x)`."""
    return x * sigmoid(x)


@operator
@widening(real=True)
def softplus(x: Operand) -> Tensor:
    """`log(1 + exp(x))`, without its overflow."""
    return with_rule(lambda x: relu(x) + log1p(exp(-absolute(x))), lambda g, _, x: [g * sigmoid(x)], x)


def _gelu_gate(x: Tensor) -> Tensor:
    return sigmoid(x * (_GELU_LINEAR + _GELU_CUBIC * (x * x)))  # (1 + tanh(u)) / 2 is sigmoid(2u)


def _gelu_gradient(g: Tensor, result: Tensor, x: Tensor) -> list[Tensor]:
    gate = _gelu_gate(x)
    return [g * (gate + (gate * (1 - gate)) * x * (_GELU_LINEAR + 3 * _GELU_CUBIC * (x * x)))]


@operator
@widening(real=True)
def gelu(x: Operand, approximate: Any = "tanh") -> Tensor:
    """GELU in its tanh form, or exactly with `approximate="none"`."""
    if approximate not in ("tanh", "none", True, False):
        raise ArgumentError(f"approximate must be 'tanh' or 'none', not {approximate!r}")
    if approximate in ("none", False):
        return x * (0.5 + 0.5 * erf(x * math.sqrt(0.5)))
    return with_rule(lambda x: x * _gelu_gate(x), _gelu_gradient, x)


def shifted(x: Tensor, axis: Axis) -> Tensor:
    """`x` less its maximum, so that its exponential cannot overflow."""
    x = wrap(settled(read(x), "the operand of a softmax"))  # or else it and its detached copy would each be reduced
    return x - reductions.max(x.detach(), axis, keepdims=True) if reductions.count(x, axis) else x


@operator
@widening(real=True)
def softmax(x: Operand, axis: Axis = -1) -> Tensor:
    """Exponentials that sum to 1 along `axis`, which may be cut."""

    def compute(x: Tensor) -> Tensor:
        powers = exp(shifted(x, axis))
        return powers * (1 / powers.sum(axis, keepdims=True))

    return with_rule(compute, partial(_softmax_gradient, axis), x)


def masked_softmax(scores: Tensor) -> Tensor:
    """`softmax` along the last dim, except that a row which is all -inf gives zeros and not NaN."""

    def compute(x: Tensor) -> Tensor:
        peak = reductions.max(x, -1, keepdims=True)
        is_masked = peak == -math.inf
        powers = exp(x - where(is_masked, 0, peak))
        return powers * (1 / where(is_masked, 1, powers.sum(-1, keepdims=True)))

    return with_rule(compute, partial(_softmax_gradient, -1), scores) if scores.shape[-1] else scores


def _softmax_gradient(axis: Axis, g: Tensor, weights: Tensor, x: Tensor) -> list[Tensor]:
    return [weights * (g - (g * weights).sum(axis, keepdims=True))]


@operator
@widening(real=True)
def log_softmax(x: Operand, axis: Axis = -1) -> Tensor:
    """The logarithm of `softmax`, without its underflow."""
    x = shifted(x, axis)
    return x - log(exp(x).sum(axis, keepdims=True))


@operator
def dropout(x: Operand, p: float = 0.5, training: bool = True) -> Tensor:
    """Each element zeroed with probability `p`, and the others scaled by `1 / (1 - p)`. The mask ignores the layout."""
    check_dropout(p)
    if not p or not training:
        return wrap(promoted(x, floating=True)[0])
    return dropped(x, p, draws.next_key())


def check_dropout(p: float) -> None:
    """Refuse what is no probability."""
    if not 0 <= p <= 1:
        raise ArgumentError(f"a dropout probability lies between 0 and 1, not {p!r}")


@widening(name="dropout")
def dropped(x: Tensor, p: float, key: Tensor) -> Tensor:
    """`dropout` with the mask that `key` gives."""
    chance = draws.uniform(key, read(x), dtypes.float32)
    return where(wrap(chance) >= p, x * (1 / (1 - p) if p < 1 else 0), 0)
