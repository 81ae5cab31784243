"""Normalisations. They are compositions, so the dims that they reduce may be cut."""

from collections.abc import Callable
from itertools import compress
from typing import Any

from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError, ShapeError
from mpipar._ops import reductions
from mpipar._ops.operator import operator
from mpipar._ops.pointwise import maximum, rsqrt
from mpipar._ops.shapes import broadcast_to, reshaped
from mpipar._ops.widening import widening
from mpipar._partition.layouts import settled, settled_together
from mpipar._tensor.operands import Axis, Operand, as_integer, as_tensor
from mpipar._tensor.state import assign_all
from mpipar._tensor.tensor import Tensor, read, wrap
from mpipar._transforms.gradients import with_rule

Average = Callable[[Tensor], Tensor]
"""Gives the means of the sets of elements that are normalised together, shaped to broadcast against them."""


def _along(axis: Axis) -> Average:
    return lambda x: x.mean(axis, keepdims=True)


def _two_pass_moments(x: Tensor, average: Average) -> tuple[Tensor, Tensor]:
    mean = average(x)
    centred = x - mean
    return mean, wrap(settled(read(average(centred * centred)), "a variance"))


def _standardized(x: Tensor, average: Average, eps: float) -> Tensor:
    """`x` with mean 0 and variance 1."""

    def compute(x: Tensor) -> Tensor:
        centred = x - average(x)
        return centred * rsqrt(average(centred * centred) + eps)

    def gradient(g: Tensor, result: Tensor, x: Tensor) -> list[Tensor]:
        scale = rsqrt(_two_pass_moments(x, average)[1] + eps)  # under jit, this is found to be the forward pass's
        return [(g - average(g) - result * average(g * result)) * scale]

    return with_rule(compute, gradient, x)


def _sums(axis: Axis, *terms: Tensor) -> list[Tensor]:
    """The sum of each tensor along `axis`. Under jit they take one loop and, if that is cut, one collective."""
    return [*map(wrap, settled_together([read(x.sum(axis, keepdims=True)) for x in terms], "statistics of a batch"))]


def _batch_moments(x: Tensor, axis: Axis) -> tuple[Tensor, Tensor]:
    """The mean and variance. Squares of float32 are exact in float64, where their sum has digits to cancel."""
    if x.dtype == dtypes.float64:
        return _two_pass_moments(x, _along(axis))
    wide = wrap(settled(read(x), "the input of a batch norm")).astype(dtypes.float64)
    mean, square = (total / reductions.count(x, axis) for total in _sums(axis, wide, wide * wide))
    return mean.astype(x.dtype), maximum(square - mean * mean, 0).astype(x.dtype)


def _batch_normalized(
    x: Tensor, scale: Tensor | None, shift: Tensor | None, axis: Axis, eps: float, observe: Callable[..., None]
) -> Tensor:
    """`x` standardised, scaled and shifted. `observe` is shown the mean and variance that it had.

    The two sums that the gradient of `x` needs are also the gradients of the scale and the shift.
    """
    count, is_given = reductions.count(x, axis), (True, scale is not None, shift is not None)

    def compute(x: Tensor, *_: Tensor) -> Tensor:
        mean, variance = _batch_moments(x, axis)
        observe(mean, variance)
        return _affine((x - mean) * rsqrt(variance + eps), scale, shift)

    def gradient(g: Tensor, result: Tensor, x: Tensor, *affine: Tensor) -> list[Tensor]:
        mean, variance = _batch_moments(x, axis)  # under jit, these are found to be the forward pass's
        factor = rsqrt(variance + eps)
        standard = (x - mean) * factor
        total, moment = _sums(axis, g, g * standard)
        gain = factor * affine[0] if is_given[1] else factor
        return [*compress([(g - total / count - standard * (moment / count)) * gain, moment, total], is_given)]

    return with_rule(compute, gradient, *(operand for operand in (x, scale, shift) if operand is not None))


def _affine(x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    """`x * scale + shift`, without those that are None."""
    if scale is not None:
        x = x * scale
    return x if shift is None else x + shift


def _last_dims(name: str, x: Tensor, *affine: Operand) -> tuple[tuple[int, ...], list[Tensor | None]]:
    """The dims that the scale and shift cover, which is at least the last, and those two as tensors."""
    tensors = [None if a is None else as_tensor(a) for a in affine]
    given = [a for a in tensors if a is not None]
    dims = max([1, *(a.ndim for a in given)])
    if x.ndim < dims or any(a.shape != x.shape[x.ndim - a.ndim :] for a in given):
        raise ShapeError(f"{name} needs a scale and shift shaped like the last dims of {x.shape}")
    return tuple(range(-dims, 0)), tensors


@operator
def layer_norm(x: Operand, scale: Operand = None, shift: Operand = None, eps: float = 1e-5) -> Tensor:
    """`x` standardised over its last dims, as many as `scale` has, then multiplied by `scale` and moved by `shift`."""
    x = as_tensor(x)
    axes, (scale, shift) = _last_dims("layer_norm", x, scale, shift)
    return _layer_norm(x, scale, shift, axes, eps)


@widening(promoting=2, stays_wide=True, real=True)
def _layer_norm(x: Tensor, scale: Tensor | None, shift: Tensor | None, axes: Axis, eps: float) -> Tensor:
    return _affine(_standardized(x, _along(axes), eps), scale, shift)


@operator
def rms_norm(x: Operand, scale: Operand = None, eps: float = 1e-6) -> Tensor:
    """`x / sqrt(mean(x * x) + eps) * scale`, over the last dims, as many as `scale` has."""
    x = as_tensor(x)
    axes, (scale,) = _last_dims("rms_norm", x, scale)
    return _rms_norm(x, scale, axes, eps)


@widening(promoting=1, stays_wide=True, real=True)
def _rms_norm(x: Tensor, scale: Tensor | None, axes: Axis, eps: float) -> Tensor:
    return _affine(x * rsqrt((x * x).mean(axes, keepdims=True) + eps), scale, None)


@operator
def group_norm(x: Operand, num_groups: int, weight: Operand = None, bias: Operand = None, eps: float = 1e-5) -> Tensor:
    """Each example standardised over each group of its channels, then multiplied by `weight` and moved by `bias`.

    Args:
        x: Of shape [batch, channels, ...]. Whichever dims are cut, only sums travel.
        num_groups: Into how many equal runs the channels are parted.
        weight: One number for each channel.
        bias: Likewise.
        eps: Added to the variance.
    """
    x, groups = as_tensor(x), as_integer(num_groups, "num_groups", least=1)
    if x.ndim < 2 or x.shape[1] % groups:
        raise ShapeError(f"group_norm needs [batch, channels, ...] with channels that {groups} divides, not {x.shape}")
    affine = [None if a is None else as_tensor(a) for a in (weight, bias)]
    if wrong := [a.shape for a in affine if a is not None and a.shape != x.shape[1:2]]:
        raise ShapeError(f"group_norm needs one number for each channel of {x.shape}, not shape {wrong[0]}")
    return _group_norm(x, affine[0], affine[1], groups, eps)


@widening(promoting=2, stays_wide=True, real=True)
def _group_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float) -> Tensor:
    batch, channels, *lengths = x.shape
    grouped, per_channel = (batch, groups, channels // groups), (channels, *(1 for _ in lengths))

    def average(x: Tensor) -> Tensor:
        """The means of channels are regrouped, and not `x`, which would move if a cut ran through a group."""
        means = reshaped(x.mean(tuple(range(2, x.ndim))), grouped).mean(2, keepdims=True)
        means = wrap(settled(read(means), "statistics of a group"))
        return reshaped(broadcast_to(means, grouped), (batch, *per_channel))

    scale, shift = (None if a is None else reshaped(a, per_channel) for a in (weight, bias))
    return _affine(_standardized(x, average, eps), scale, shift)


@operator
@widening(stays_wide=True, real=True)
def l2_normalize(x: Operand, axis: Axis = -1, eps: float = 1e-12) -> Tensor:
    """`x / sqrt(max(sum(x * x), eps))` along `axis`."""
    return x * rsqrt(maximum((x * x).sum(axis, keepdims=True), eps))


@operator
def batch_norm(
    x: Operand,
    scale: Operand = None,
    shift: Operand = None,
    eps: float = 1e-5,
    *,
    running_mean: Operand = None,
    running_var: Operand = None,
    training: bool = True,
    momentum: float = 0.1,
) -> Tensor:
    """Each channel of `x` standardised over the whole global batch, then multiplied by `scale` and moved by `shift`.

    Args:
        x: Of shape [batch, channels, ...]. The result has its dtype.
        scale: One number for each channel, as have `shift` and the running statistics.
        shift: Added last.
        eps: Added to the variance.
        running_mean: When training, a Tensor that is moved, in place, towards the batch's mean.
        running_var: Likewise for the batch's unbiased variance.
        training: Use the batch's statistics. If False, use the running ones and leave them as they are.
        momentum: The share of the batch in the new running statistics.
    """
    x = as_tensor(x)
    if x.ndim < 2:
        raise ShapeError(f"batch_norm needs a tensor of shape [batch, channels, ...], not {x.shape}")
    if (running_mean is None) != (running_var is None) or (running_mean is None and not training):
        raise ArgumentError("batch_norm takes running_mean and running_var together, and needs them unless training")
    running = [] if running_mean is None else [running_mean, running_var]
    result, *moved = _batch_norm(x, scale, shift, eps, [*map(as_tensor, running)], training, momentum)
    if moved:
        assign_all(running, moved, "running statistics")
    return result


@widening(stays_wide=True, real=True)
def _batch_norm(
    x: Tensor, scale: Operand, shift: Operand, eps: float, running: list[Tensor], training: bool, momentum: float
) -> tuple[Tensor, ...]:
    """The result and, when training, the new values of the `running` mean and variance."""
    axes, moved = (0, *range(2, x.ndim)), []
    count = reductions.count(x, axes)

    def per_channel(operand: Operand) -> Any:
        if operand is None:
            return None
        operand = as_tensor(operand)
        if operand.shape != x.shape[1:2]:
            raise ShapeError(f"batch_norm needs one number for each channel of {x.shape}, not shape {operand.shape}")
        return reshaped(operand.astype(x.dtype), (1, x.shape[1], *(1,) * (x.ndim - 2)))

    def update(batch_mean: Tensor, batch_variance: Tensor) -> None:
        for old, new in zip(running, (batch_mean, batch_variance * (count / (count - 1))) if running else ()):
            kept = old.astype(dtypes.computing(old.dtype)) * (1 - momentum)
            moved.append((kept + reshaped(new, x.shape[1:2]) * momentum).astype(old.dtype))

    scale, shift = per_channel(scale), per_channel(shift)
    statistics = list(map(per_channel, running))
    if not training:
        mean, variance = statistics
        return (_affine((x - mean) * rsqrt(variance + eps), scale, shift),)
    if running and count < 2:
        raise ShapeError(f"a running variance needs 2 values for each channel, which {x.shape} lacks; use eval mode")
    result = _batch_normalized(x, scale, shift, axes, eps, update)
    return result, *moved
