"""The operators of which layers are made, declared as in `_operators`."""

from typing import Any

import mpipar as mp
from mpipar.compat._foreign import require
from mpipar.compat.mindspore._primitive import Primitive, primitive, register


@primitive
def Dropout(x: Any, *, keep_prob: float = 0.5) -> tuple[mp.Tensor, mp.Tensor]:
    """The result, and a mask of its shape."""
    factors = mp.dropout(mp.ones_like(x), 1 - keep_prob)
    return mp.multiply(x, factors), factors != 0


@primitive
def LayerNorm(
    x: Any, gamma: Any, beta: Any, *, begin_norm_axis: int = 1, begin_params_axis: int = 1, epsilon: float = 1e-7
) -> tuple[mp.Tensor, ...]:
    """The normalised tensor, the mean and the variance."""
    if not gamma.shape == beta.shape == x.shape[begin_params_axis:]:
        raise mp.ShapeError(
            f"LayerNorm needs gamma and beta of shape {x.shape[begin_params_axis:]}, not {gamma.shape} and {beta.shape}"
        )
    axes = tuple(range(x.ndim))[begin_norm_axis:]
    wide = mp.astype(x, mp.float64 if x.dtype == mp.float64 else mp.float32)
    mean, variance = mp.mean(wide, axes, keepdims=True), mp.var(wide, axes, keepdims=True)
    result = (wide - mean) * mp.rsqrt(variance + epsilon) * gamma + beta
    return tuple(mp.astype(member, x.dtype) for member in (result, mean, variance))


@primitive
def SoftmaxCrossEntropyWithLogits(logits: Any, labels: Any) -> tuple[mp.Tensor, mp.Tensor]:
    """Each row's loss against a distribution, and its gradient."""
    logarithms = mp.log_softmax(logits)
    return -mp.sum(logarithms * labels, -1), mp.exp(logarithms) - labels


def spatial(numbers: Any) -> Any:
    """One number, or those for the height and the width, which may come after those for the batch and channels."""
    return tuple(numbers[-2:]) if isinstance(numbers, tuple | list) else (numbers, numbers)


def _padding(pad_mode: str, pad: Any = 0) -> Any:
    require("pad_mode", pad_mode.lower(), "same", "valid", "pad")
    sides = (pad,) * 4 if isinstance(pad, int) else tuple(pad)
    if pad_mode.lower() != "pad" and any(sides):
        raise mp.ArgumentError(f"pad={pad} needs pad_mode='pad', not {pad_mode!r}")
    return (sides[:2], sides[2:]) if pad_mode.lower() == "pad" else pad_mode.lower()


@register
class Conv2D(Primitive):
    """The channels of the images are cut as dim 1 of the filters is, whatever the groups."""

    factors = "nchw,ocij->nohw"

    @staticmethod
    def compute(
        x: Any,
        weight: Any,
        *,
        out_channel: int,
        kernel_size: Any,
        mode: int = 1,
        pad_mode: str = "valid",
        pad: Any = 0,
        stride: Any = 1,
        dilation: Any = 1,
        group: int = 1,
        data_format: str = "NCHW",
    ) -> mp.Tensor:
        """The cross-correlation."""
        require("mode", mode, 1)
        require("data_format", data_format, "NCHW")
        if (*weight.shape[:1], *weight.shape[2:]) != (out_channel, *spatial(kernel_size)):
            raise mp.ShapeError(f"filters of shape {weight.shape} do not have {out_channel=} and {kernel_size=}")
        return mp.conv2d(x, weight, None, spatial(stride), _padding(pad_mode, pad), spatial(dilation), group)


@primitive
def MaxPool(x: Any, *, kernel_size: Any = 1, strides: Any = 1, pad_mode: str = "valid") -> mp.Tensor:
    """The maximum of each window."""
    return mp.max_pool2d(x, spatial(kernel_size), spatial(strides), _padding(pad_mode))


@primitive
def AvgPool(x: Any, *, kernel_size: Any = 1, strides: Any = 1, pad_mode: str = "valid") -> mp.Tensor:
    """The mean of each window, without the padding."""
    return mp.avg_pool2d(x, spatial(kernel_size), spatial(strides), _padding(pad_mode), count_include_pad=False)
