"""Convolutions, pooling and resizing. Keyword-only parameters are attributes."""

from typing import Any

import numpy as np

import mpipar as mp
from mpipar.compat._foreign import require
from mpipar.compat.mindspore._primitive import AttributeValueError, Primitive, primitive, register


def spatial(numbers: Any, count: int = 2) -> Any:
    """One number, or one for each of `count` lengths, which may come after those for the batch and channels."""
    if not isinstance(numbers, tuple | list):
        return (numbers,) * count
    if tuple(numbers[:-count]) not in ((), (1, 1)):
        raise AttributeValueError(f"a window needs {count} numbers, which only (1, 1) may precede, not {numbers}")
    return tuple(numbers[-count:])


def _padding(pad_mode: str, pad: Any = 0, count: int = 2) -> Any:
    require("pad_mode", pad_mode.lower(), "same", "valid", "pad")
    sides = (pad,) * 2 * count if isinstance(pad, int) else tuple(pad)
    if pad_mode.lower() != "pad" and any(sides):
        raise mp.ArgumentError(f"pad={pad} needs pad_mode='pad', not {pad_mode!r}")
    return tuple(zip(sides[::2], sides[1::2])) if pad_mode.lower() == "pad" else pad_mode.lower()


def _check_filters(weight: Any, out_channel: int, kernel_size: Any, mode: int, data_format: str) -> None:
    require("mode", mode, 1)
    require("data_format", data_format, "NCHW", "NCDHW")
    if (*weight.shape[:1], *weight.shape[2:]) != (out_channel, *spatial(kernel_size, weight.ndim - 2)):
        raise mp.ShapeError(f"filters of shape {weight.shape} do not have {out_channel=} and {kernel_size=}")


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
        _check_filters(weight, out_channel, kernel_size, mode, data_format)
        count = 3 if data_format == "NCDHW" else 2
        strides, padding, gaps = spatial(stride, count), _padding(pad_mode, pad, count), spatial(dilation, count)
        return (mp.conv3d if count == 3 else mp.conv2d)(x, weight, None, strides, padding, gaps, group)


@register
class Conv3D(Conv2D):
    """`Conv2D` for volumes."""

    factors = "ncdhw,ocijk->nodhw"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{"data_format": "NCDHW"} | kwargs)


@register
class Conv2DTranspose(Primitive):
    """The gradient of `Conv2D` for images of the shape `input_size`."""

    factors = "nohw,ocij->nchw"

    @staticmethod
    def compute(
        x: Any,
        weight: Any,
        input_size: Any,
        *,
        out_channel: int,
        kernel_size: Any,
        pad_mode: str = "valid",
        pad: Any = 0,
        pad_list: Any = None,
        mode: int = 1,
        stride: Any = 1,
        dilation: Any = 1,
        group: int = 1,
        data_format: str = "NCHW",
    ) -> mp.Tensor:
        """The images."""
        _check_filters(weight, out_channel, kernel_size, mode, data_format)
        whole = mp.conv_transpose2d(x, weight, None, spatial(stride), 0, 0, group, spatial(dilation))
        padding = _padding("pad", pad_list) if pad_list else _padding(pad_mode, pad)
        surplus = [have - wanted for have, wanted in zip(whole.shape[2:], input_size[2:])]
        if isinstance(padding, str):
            padding = [(max(count, 0) // 2 if padding == "same" else 0, 0) for count in surplus]
        missing = [(0, max(before - count, 0)) for (before, _), count in zip(padding, surplus)]
        kept = [slice(before, before + size) for (before, _), size in zip(padding, input_size[2:])]
        return mp.pad(whole, [(0, 0), (0, 0), *missing])[(..., *kept)]


@primitive
def MaxPool(x: Any, *, kernel_size: Any = 1, strides: Any = 1, pad_mode: str = "valid") -> mp.Tensor:
    """The maximum of each window."""
    return mp.max_pool2d(x, spatial(kernel_size), spatial(strides), _padding(pad_mode))


@primitive
def AvgPool(x: Any, *, kernel_size: Any = 1, strides: Any = 1, pad_mode: str = "valid") -> mp.Tensor:
    """The mean of each window, without the padding."""
    return mp.avg_pool2d(x, spatial(kernel_size), spatial(strides), _padding(pad_mode), count_include_pad=False)


@primitive
def MaxPool3D(
    x: Any,
    *,
    kernel_size: Any = 1,
    strides: Any = 1,
    pad_mode: str = "valid",
    pad_list: Any = 0,
    ceil_mode: bool | None = None,
    data_format: str = "NCDHW",
) -> mp.Tensor:
    """`MaxPool` for volumes."""
    require("data_format", data_format, "NCDHW")
    padding = _padding(pad_mode, pad_list, 3)
    return mp.max_pool3d(x, spatial(kernel_size, 3), spatial(strides, 3), padding, ceil_mode=bool(ceil_mode))


@primitive
def AvgPool3D(
    x: Any,
    *,
    kernel_size: Any = 1,
    strides: Any = 1,
    pad_mode: str = "valid",
    pad: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int = 0,
    data_format: str = "NCDHW",
) -> mp.Tensor:
    """The mean of each window of a volume."""
    require("data_format", data_format, "NCDHW")
    window = spatial(kernel_size, 3), spatial(strides, 3), _padding(pad_mode, pad, 3)
    return mp.avg_pool3d(x, *window, count_include_pad, ceil_mode=ceil_mode, divisor_override=divisor_override or None)


def _sources(old: int, new: int, align_corners: bool) -> np.ndarray:
    """Where each new pixel lies among the old ones. The first lies on the first."""
    return np.arange(new) * (old - 1) / max(new - 1, 1) if align_corners else np.arange(new) * old / new


@register
class ResizeNearestNeighbor(Primitive):
    """Each new pixel is the old one before it or, with `align_corners`, the nearest."""

    factors = "nchw->nchw"

    @staticmethod
    def compute(x: Any, *, size: Any, align_corners: bool = False) -> mp.Tensor:
        """The images."""
        if not align_corners:
            return mp.interpolate(x, size)
        for dim, length in enumerate(size, 2):
            x = mp.take(x, (_sources(x.shape[dim], length, True) + 0.5).astype(int), dim)
        return x


@primitive
def ResizeBilinearV2(x: Any, size: Any, *, align_corners: bool = False, half_pixel_centers: bool = False) -> mp.Tensor:
    """`ResizeBilinear` with the size as an input."""
    return ResizeBilinear.compute(x, size=size, align_corners=align_corners, half_pixel_centers=half_pixel_centers)


@register
class ResizeBilinear(Primitive):
    """Without `half_pixel_centers` the first pixels coincide, which is not so in PyTorch."""

    factors = "nchw->nchw"

    @staticmethod
    def compute(x: Any, *, size: Any, align_corners: bool = False, half_pixel_centers: bool = False) -> mp.Tensor:
        """The images."""
        if align_corners or half_pixel_centers:
            return mp.interpolate(x, size, mode="bilinear", align_corners=align_corners)
        for dim, length in enumerate(size, 2):
            share, before = np.modf(_sources(x.shape[dim], length, False))
            first, second = (mp.take(x, np.minimum(before + i, x.shape[dim] - 1).astype(int), dim) for i in (0, 1))
            x = first + (second - first) * share.astype(x.dtype).reshape(-1, *[1] * (3 - dim))
        return x
