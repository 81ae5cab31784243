"""Convolution on [batch, channels, height, width], as a product of sliding windows."""

import numpy as np

from mpipar._base.errors import ShapeError
from mpipar._ops.operator import operator
from mpipar._ops.shapes import reshaped
from mpipar._ops.sliding import Margins, Padding, Pair, as_margins, as_slides, padded_windows
from mpipar._ops.widening import product_operand, shared_half_dtype, widening
from mpipar._primitives.contraction import dot
from mpipar._primitives.windows import Slides
from mpipar._tensor.operands import Operand, as_integer, as_tensor
from mpipar._tensor.tensor import Tensor, wrap

_GROUP, _OUT, _IN, _WINDOW, _BATCH, _PLACE = range(6)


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
    slides = as_slides(weight.shape[2:], stride, dilation)
    margins, half = as_margins(x, slides, padding), shared_half_dtype(x, weight)
    return _conv2d(x, weight, *shift, slides=slides, margins=margins, groups=groups, half=half)


@widening(None)
def _conv2d(
    x: Tensor, weight: Tensor, *shift: Tensor, slides: Slides, margins: Margins, groups: int, half: np.dtype | None
) -> Tensor:
    filters, depth, height, width = weight.shape
    patches = padded_windows(x, slides, margins)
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
