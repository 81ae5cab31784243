"""Convolution and pooling on [batch, channels, height, width], as products and reductions of sliding windows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError, ShapeError
from mpipar._ops.assembly import pad
from mpipar._ops.operator import operator
from mpipar._ops.shapes import reshaped
from mpipar._ops.widening import product_operand, shared_half_dtype, widening
from mpipar._primitives.contraction import dot
from mpipar._primitives.windows import Slide, Slides, windows
from mpipar._tensor.creation import ones
from mpipar._tensor.operands import Operand, as_integer, as_tensor
from mpipar._tensor.tensor import Tensor, read, wrap

Pair = int | Sequence[int]
"""One number for the height and the width, or one for each."""
Padding = Pair | Sequence[Sequence[int]] | str
Margins = list[tuple[int, ...]]

_GROUP, _OUT, _IN, _WINDOW, _BATCH, _PLACE = range(6)


def as_pair(numbers: Any, name: str, least: int = 1) -> tuple[int, ...]:
    """Two whole numbers, from two or from one."""
    pair = numbers if isinstance(numbers, tuple | list) else (numbers, numbers)
    if len(pair) != 2:
        raise ArgumentError(f"{name} is one number or a pair of them, not {numbers!r}")
    return tuple(as_integer(number, name, least) for number in pair)


def _slides(size: Any, stride: Pair, dilation: Pair) -> Slides:
    return tuple(map(Slide, as_pair(size, "kernel_size"), as_pair(stride, "stride"), as_pair(dilation, "dilation")))


def _margins(x: Tensor, slides: Slides, padding: Padding) -> Margins:
    """The padding before and after the height and the width."""
    if x.ndim != 4:
        raise ShapeError(f"images need the shape [batch, channels, height, width], not {x.shape}")
    if not isinstance(padding, str):
        sides = padding if isinstance(padding, tuple | list) else (padding, padding)
        if len(sides) != 2:
            raise ArgumentError(f"padding is a number, a pair, or ((top, bottom), (left, right)), not {padding!r}")
        return [as_pair(side, "padding", least=0) for side in sides]
    if padding not in ("same", "valid"):
        raise ArgumentError(f"there is no padding {padding!r}; use 'same', 'valid' or numbers")
    totals = [max(s.span - 1 - (size - 1) % s.stride, 0) for size, s in zip(x.shape[2:], slides)]
    return [(total // 2, total - total // 2) if padding == "same" else (0, 0) for total in totals]


def _windows(x: Tensor, slides: Slides, margins: Margins, fill: Any = 0) -> Tensor:
    """[batch, channels, window height, window width, windows down, windows across]."""
    x = pad(x, [(0, 0), (0, 0), *margins], constant_values=fill)
    spans = tuple(slide.span for slide in slides)
    if any(span > size for span, size in zip(spans, x.shape[2:])):
        raise ShapeError(f"a window that spans {spans} does not fit padded images of {x.shape[2:]}; pad them more")
    return wrap(windows(read(x), slides=slides))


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
    """The cross-correlation of images with filters, as one matrix product. Cut input channels leave a pending sum.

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
    x, weight, *shift = map(as_tensor, [x, weight] if bias is None else [x, weight, bias])
    groups = as_integer(groups, "groups", least=1)
    if x.ndim != 4 or weight.ndim != 4 or x.shape[1] != weight.shape[1] * groups or weight.shape[0] % groups:
        raise ShapeError(
            "conv2d needs images [batch, channels, height, width] and filters [a multiple of groups, "
            f"channels / groups, height, width], not {x.shape} and {weight.shape} with groups={groups}"
        )
    filters = len(weight)
    if shift and shift[0].shape != (filters,):
        raise ShapeError(f"the bias needs one number for each of the {filters} filters, not shape {shift[0].shape}")
    slides = _slides(weight.shape[2:], stride, dilation)
    margins, half = _margins(x, slides, padding), shared_half_dtype(x, weight)
    return _conv2d(x, weight, *shift, slides=slides, margins=margins, groups=groups, half=half)


@widening(None)
def _conv2d(
    x: Tensor, weight: Tensor, *shift: Tensor, slides: Slides, margins: Margins, groups: int, half: np.dtype | None
) -> Tensor:
    filters, depth, height, width = weight.shape
    patches = _windows(x, slides, margins)
    batch, (down, across) = len(x), patches.shape[4:]
    # In this order the copy runs along image rows, and the product and both its gradients are plain matrix products.
    columns = reshaped(patches.transpose(1, 2, 3, 0, 4, 5), (groups, depth, height * width, batch, down * across))
    rows = reshaped(weight, (groups, filters // groups, depth, height * width))
    product = dot(
        product_operand(rows, half),
        product_operand(columns, half),
        left=(_GROUP, _OUT, _IN, _WINDOW),
        right=(_GROUP, _IN, _WINDOW, _BATCH, _PLACE),
        out=(_GROUP, _OUT, _BATCH, _PLACE),
        dtype=x.dtype,
    )
    result = reshaped(wrap(product), (filters, batch, down, across)).swapaxes(0, 1)
    return result + reshaped(shift[0], (filters, 1, 1)) if shift else result


def _pooling(x: Tensor, size: Pair, stride: Pair | None, padding: Padding, dilation: Pair) -> tuple[Slides, Margins]:
    slides = _slides(size, size if stride is None else stride, dilation)
    margins = _margins(x, slides, padding)
    if any(max(margin) >= slide.span for margin, slide in zip(margins, slides)):
        raise ArgumentError(f"with padding {padding}, a window of {size} would hold only padding; use less")
    return slides, margins


@operator
def max_pool2d(
    x: Operand, kernel_size: Pair, stride: Pair | None = None, padding: Padding = 0, dilation: Pair = 1
) -> Tensor:
    """The largest element of each window. `stride` is by default `kernel_size`. Ties share the gradient."""
    x = as_tensor(x)
    lowest = dtypes.extreme(x.dtype, highest=False)
    return _windows(x, *_pooling(x, kernel_size, stride, padding, dilation), lowest).max((2, 3))


@operator
@widening()
def avg_pool2d(
    x: Operand, kernel_size: Pair, stride: Pair | None = None, padding: Padding = 0, count_include_pad: bool = True
) -> Tensor:
    """The mean of each window. `stride` is by default `kernel_size`. Padding counts as zeros, or not at all."""
    slides, margins = _pooling(x, kernel_size, stride, padding, 1)
    if count_include_pad:
        return _windows(x, slides, margins).mean((2, 3))
    counts = _windows(ones((1, 1, *x.shape[2:]), x.dtype), slides, margins).sum((2, 3))
    return _windows(x, slides, margins).sum((2, 3)) / counts
