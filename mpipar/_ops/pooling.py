"""Pooling on [batch, channels, ...], in one to three dims."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from mpipar._base.errors import ArgumentError, ShapeError
from mpipar._ops.operator import operator
from mpipar._ops.shapes import reshaped
from mpipar._ops.sliding import DIM_NAMES, Margins, Padding, Pair, as_margins, as_slides, per_dim, places_of
from mpipar._ops.widening import widening
from mpipar._primitives.banded import Band, banded_dot
from mpipar._primitives.pooling import window_max, window_sum
from mpipar._primitives.windows import Slide
from mpipar._tensor.operands import Operand, as_integer, as_tensor
from mpipar._tensor.tensor import Tensor, read, wrap

Sizes = int | Sequence[int | None] | None
"""One length for all the dims that are pooled, or one for each. None keeps a dim as it is."""


def _windows(
    dims: int, x: Tensor, size: Pair, stride: Pair | None, padding: Padding, dilation: Pair, ceil_mode: bool
) -> tuple[dict[str, Any], Margins]:
    """The parameters of a pooling primitive, and the padding that was asked for."""
    slides = as_slides(size, size if stride is None else stride, dilation, dims)
    margins = as_margins(x, slides, padding)
    if any(max(margin) >= slide.span for margin, slide in zip(margins, slides)):
        raise ArgumentError(f"with padding {padding}, a window of {size} would hold only padding; use less")
    # With ceil_mode a last window may hang over the padding, but must begin inside the image.
    reached = [
        (before, min(after + slide.stride - 1, slide.span - 1) if ceil_mode else after)
        for (before, after), slide in zip(margins, slides)
    ]
    shape = (*x.shape[:2], *places_of(x, slides, [*reached]))
    return {"slides": slides, "before": tuple(margin[0] for margin in margins), "shape": shape}, margins


def _max_pool(dims: int, x: Operand, *arguments: Any) -> Tensor:
    x = as_tensor(x)
    return wrap(window_max(read(x), **_windows(dims, x, *arguments)[0]))


@widening()
def _avg_pool(
    x: Tensor,
    dims: int,
    size: Pair,
    stride: Pair | None,
    padding: Padding,
    counts_padding: bool,
    ceil_mode: bool,
    divisor: int | None,
) -> Tensor:
    def counted(length: int, places: int, slide: Slide, margin: tuple[int, ...]) -> np.ndarray:
        starts = np.arange(places) * slide.stride - margin[0]
        low, high = (-margin[0], length + margin[1]) if counts_padding else (0, length)
        return np.minimum(starts + slide.size, high) - np.maximum(starts, low)

    params, margins = _windows(dims, x, size, stride, padding, 1, ceil_mode)
    total = wrap(window_sum(read(x), **params))
    if divisor is not None:
        return total / as_integer(divisor, "divisor_override", least=1)
    counts = reduce(np.multiply.outer, map(counted, x.shape[2:], total.shape[2:], params["slides"], margins))
    whole = math.prod(slide.size for slide in params["slides"])
    return total / (whole if (counts == whole).all() else counts.astype(x.dtype))


@operator
def max_pool1d(
    x: Operand,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Padding = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """`max_pool2d` for [batch, channels, length]."""
    return _max_pool(1, x, kernel_size, stride, padding, dilation, ceil_mode)


@operator
def max_pool2d(
    x: Operand,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Padding = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The largest element of each window. `stride` is by default `kernel_size`. Ties share the gradient.

    With `ceil_mode`, a last window that hangs over the end is kept.
    """
    return _max_pool(2, x, kernel_size, stride, padding, dilation, ceil_mode)


@operator
def max_pool3d(
    x: Operand,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Padding = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """`max_pool2d` for [batch, channels, depth, height, width]."""
    return _max_pool(3, x, kernel_size, stride, padding, dilation, ceil_mode)


@operator
def avg_pool1d(
    x: Operand,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Padding = 0,
    count_include_pad: bool = True,
    *,
    ceil_mode: bool = False,
    divisor_override: int | None = None,
) -> Tensor:
    """`avg_pool2d` for [batch, channels, length]."""
    return _avg_pool(x, 1, kernel_size, stride, padding, count_include_pad, ceil_mode, divisor_override)


@operator
def avg_pool2d(
    x: Operand,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Padding = 0,
    count_include_pad: bool = True,
    *,
    ceil_mode: bool = False,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window. `stride` is by default `kernel_size`. Padding counts as zeros, or not at all.

    With `ceil_mode`, a last window that hangs over the end is kept. `divisor_override` replaces the count of elements.
    """
    return _avg_pool(x, 2, kernel_size, stride, padding, count_include_pad, ceil_mode, divisor_override)


@operator
def avg_pool3d(
    x: Operand,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Padding = 0,
    count_include_pad: bool = True,
    *,
    ceil_mode: bool = False,
    divisor_override: int | None = None,
) -> Tensor:
    """`avg_pool2d` for [batch, channels, depth, height, width]."""
    return _avg_pool(x, 3, kernel_size, stride, padding, count_include_pad, ceil_mode, divisor_override)


@widening()
def adaptive_avg_pool(x: Tensor, dims: int, output_size: Sizes) -> Tensor:
    """The means of windows that part the last `dims` dims into `output_size` places."""
    lengths, first = x.shape[-dims:], x.ndim - dims
    if first not in (1, 2) or 0 in lengths:
        raise ShapeError(f"adaptive pooling needs [batch, channels, {DIM_NAMES[dims]}] with no length 0, not {x.shape}")
    given = output_size if isinstance(output_size, tuple | list) else (output_size,) * dims
    if len(given) == dims:
        given = [length if size is None else size for size, length in zip(given, lengths)]
    sizes = per_dim(given, dims, "output_size")
    if whole := tuple(axis for axis, size in enumerate(sizes, first) if size == 1):
        x = x.mean(whole, keepdims=True)
    windows = [1 if length % size else length // size for length, size in zip(x.shape[first:], sizes)]
    if max(windows) > 1:
        pooled = _avg_pool(reshaped(x, (1,) * (2 - first) + x.shape), dims, windows, None, 0, True, False, None)
        x = reshaped(pooled, pooled.shape[2 - first :])
    for axis, size in enumerate(sizes, first):
        if x.shape[axis] != size:
            x = wrap(banded_dot(read(x), band=_uneven_windows(x.shape[axis], size), axis=axis))
    return x


def _uneven_windows(length: int, size: int) -> Band:
    """Place i averages the elements from floor(i * length / size) up to ceil((i + 1) * length / size)."""
    rows = np.arange(size)[:, None]
    start, stop = rows * length // size, -(-(rows + 1) * length // size)
    columns = start + np.arange((stop - start).max())
    return Band.of(size, length, rows, np.minimum(columns, length - 1), (columns < stop) / (stop - start))


@operator
def adaptive_avg_pool1d(x: Operand, output_size: Sizes) -> Tensor:
    """`adaptive_avg_pool2d` for [batch, channels, length]."""
    return adaptive_avg_pool(x, 1, output_size)


@operator
def adaptive_avg_pool2d(x: Operand, output_size: Sizes) -> Tensor:
    """The means of windows that are chosen so that the result has the height and width `output_size`.

    None keeps a dim. Where a size does not divide its length, the windows overlap. The batch dim may be missing.
    """
    return adaptive_avg_pool(x, 2, output_size)


@operator
def adaptive_avg_pool3d(x: Operand, output_size: Sizes) -> Tensor:
    """`adaptive_avg_pool2d` for [batch, channels, depth, height, width]."""
    return adaptive_avg_pool(x, 3, output_size)
