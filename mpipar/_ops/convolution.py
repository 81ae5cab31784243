"""Convolutions and transposed convolutions of tensors [batch, channels, ...] with one to three further dims."""

from typing import Any

import numpy as np

from mpipar._base.errors import ArgumentError, ShapeError
from mpipar._ops.autocast import lowered
from mpipar._ops.operator import operator
from mpipar._ops.shapes import reshaped
from mpipar._ops.sliding import DIM_NAMES, Padding, Pair, as_margins, as_slides, per_dim, places_of
from mpipar._ops.widening import product_operand, shared_half_dtype, widening
from mpipar._primitives.convolution import convolve, convolve_transposed
from mpipar._tensor.operands import Operand, as_integer, as_tensor
from mpipar._tensor.tensor import Tensor, wrap


@operator
def conv1d(
    x: Operand,
    weight: Operand,
    bias: Operand = None,
    stride: Pair = 1,
    padding: Padding = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    """`conv2d` for signals of shape [batch, channels, length]."""
    return _convolution(1, x, weight, bias, stride, padding, dilation, groups)


@operator
def conv2d(
    x: Operand,
    weight: Operand,
    bias: Operand = None,
    stride: Pair = 1,
    padding: Padding = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    """The cross-correlation of images with filters. Cut input channels leave a pending sum.

    Args:
        x: Images of shape [batch, channels, height, width].
        weight: Filters of shape [out channels, channels / groups, kernel height, kernel width].
        bias: One number for each output channel.
        stride: The distance between windows.
        padding: Zeros around the images: a number, a pair, `((top, bottom), (left, right))`, `"valid"` for none, or
            `"same"` for a result of `ceil(size / stride)`, with any odd one at the end.
        dilation: The distance between the elements of a window.
        groups: The channels form this many groups, each with its own share of the filters.
    """
    return _convolution(2, x, weight, bias, stride, padding, dilation, groups)


@operator
def conv3d(
    x: Operand,
    weight: Operand,
    bias: Operand = None,
    stride: Pair = 1,
    padding: Padding = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    """`conv2d` for volumes of shape [batch, channels, depth, height, width]."""
    return _convolution(3, x, weight, bias, stride, padding, dilation, groups)


@operator
def conv_transpose1d(
    x: Operand,
    weight: Operand,
    bias: Operand = None,
    stride: Pair = 1,
    padding: Padding = 0,
    output_padding: Pair = 0,
    groups: int = 1,
    dilation: Pair = 1,
) -> Tensor:
    """`conv_transpose2d` for signals of shape [batch, channels, length]."""
    return _transposed_convolution(1, x, weight, bias, stride, padding, output_padding, groups, dilation)


@operator
def conv_transpose2d(
    x: Operand,
    weight: Operand,
    bias: Operand = None,
    stride: Pair = 1,
    padding: Padding = 0,
    output_padding: Pair = 0,
    groups: int = 1,
    dilation: Pair = 1,
) -> Tensor:
    """The transpose of `conv2d`: each pixel adds a scaled filter to the result. Cut input channels leave a pending sum.

    Args:
        x: Images of shape [batch, channels, height, width].
        weight: Filters of shape [channels, out channels / groups, kernel height, kernel width].
        bias: One number for each output channel.
        stride: The distance in the result between the filters of neighbouring pixels.
        padding: What is cropped from the result: a number, a pair, or `((top, bottom), (left, right))`.
        output_padding: Further rows and columns at the end, fewer than the stride or the dilation.
        groups: The channels form this many groups, each with its own share of the output channels.
        dilation: The distance between the elements of a filter.
    """
    return _transposed_convolution(2, x, weight, bias, stride, padding, output_padding, groups, dilation)


@operator
def conv_transpose3d(
    x: Operand,
    weight: Operand,
    bias: Operand = None,
    stride: Pair = 1,
    padding: Padding = 0,
    output_padding: Pair = 0,
    groups: int = 1,
    dilation: Pair = 1,
) -> Tensor:
    """`conv_transpose2d` for volumes of shape [batch, channels, depth, height, width]."""
    return _transposed_convolution(3, x, weight, bias, stride, padding, output_padding, groups, dilation)


def _convolution(
    dims: int, x: Operand, weight: Operand, bias: Operand, stride: Pair, padding: Padding, dilation: Pair, groups: int
) -> Tensor:
    x, weight, *shift = _operands(x, weight, bias)
    groups = as_integer(groups, "groups", least=1)
    if not x.ndim == weight.ndim == dims + 2 or x.shape[1] != weight.shape[1] * groups or len(weight) % groups:
        raise ShapeError(
            f"conv{dims}d needs images [batch, channels, {DIM_NAMES[dims]}] and filters [a multiple of groups, "
            f"channels / groups, {DIM_NAMES[dims]}], not {x.shape} and {weight.shape} with groups={groups}"
        )
    slides = as_slides(weight.shape[2:], stride, dilation, dims)
    margins = as_margins(x, slides, padding)
    shape = (len(x), len(weight), *places_of(x, slides, margins))
    params = {"slides": slides, "before": tuple(margin[0] for margin in margins), "groups": groups, "shape": shape}
    return _convolved(x, weight, *shift, transposed=False, half=shared_half_dtype(x, weight), **params)


def _transposed_convolution(
    dims: int,
    x: Operand,
    weight: Operand,
    bias: Operand,
    stride: Pair,
    padding: Padding,
    output_padding: Pair,
    groups: int,
    dilation: Pair,
) -> Tensor:
    x, weight, *shift = _operands(x, weight, bias)
    groups = as_integer(groups, "groups", least=1)
    if not x.ndim == weight.ndim == dims + 2 or x.shape[1] != len(weight) or len(weight) % groups:
        raise ShapeError(
            f"conv_transpose{dims}d needs images [batch, a multiple of groups, {DIM_NAMES[dims]}] and filters "
            f"[channels, out channels / groups, {DIM_NAMES[dims]}], not {x.shape} and {weight.shape} with {groups=}"
        )
    if isinstance(padding, str):
        raise ArgumentError(f"the padding of a transposed convolution is given in numbers, not as {padding!r}")
    slides = as_slides(weight.shape[2:], stride, dilation, dims)
    margins, extras = as_margins(x, slides, padding), per_dim(output_padding, dims, "output_padding", least=0)
    if any(extra >= max(slide.stride, slide.dilation) for extra, slide in zip(extras, slides)):
        raise ArgumentError(f"output_padding must be less than the stride or the dilation, not {output_padding}")
    sides = zip(x.shape[2:], slides, margins, extras)
    lengths = tuple(
        (size - 1) * slide.stride + slide.span - sum(margin) + extra for size, slide, margin, extra in sides
    )
    if min(lengths + x.shape[2:]) < 1:
        raise ShapeError(f"with padding {padding}, nothing is left of images of {x.shape[2:]}; use less")
    shape = (len(x), weight.shape[1] * groups, *lengths)
    params = {"slides": slides, "before": tuple(margin[0] for margin in margins), "groups": groups, "shape": shape}
    return _convolved(x, weight, *shift, transposed=True, half=shared_half_dtype(x, weight), **params)


def _operands(x: Operand, weight: Operand, bias: Operand) -> list[Tensor]:
    return [*lowered(*map(as_tensor, [x, weight] if bias is None else [x, weight, bias]))]


@widening(None, name="convolution")
def _convolved(
    x: Tensor, weight: Tensor, *shift: Tensor, transposed: bool, half: np.dtype | None, **params: Any
) -> Tensor:
    channels = params["shape"][1]
    if shift and shift[0].shape != (channels,):
        raise ShapeError(f"the bias needs one number for each of {channels} channels, not shape {shift[0].shape}")
    primitive, operands = (convolve_transposed, (weight, x)) if transposed else (convolve, (x, weight))
    result = wrap(primitive(*(product_operand(operand, half) for operand in operands), **params, dtype=x.dtype))
    return result + reshaped(shift[0], (channels, *[1] * (x.ndim - 2))) if shift else result
