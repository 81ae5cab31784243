"""Pooling on [batch, channels, height, width], as reductions of sliding windows."""

from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError
from mpipar._ops.operator import operator
from mpipar._ops.sliding import Margins, Padding, Pair, as_margins, as_slides, padded_windows
from mpipar._ops.widening import widening
from mpipar._primitives.windows import Slides
from mpipar._tensor.creation import ones
from mpipar._tensor.operands import Operand, as_tensor
from mpipar._tensor.tensor import Tensor


def _pooling(x: Tensor, size: Pair, stride: Pair | None, padding: Padding, dilation: Pair) -> tuple[Slides, Margins]:
    slides = as_slides(size, size if stride is None else stride, dilation)
    margins = as_margins(x, slides, padding)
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
    return padded_windows(x, *_pooling(x, kernel_size, stride, padding, dilation), lowest).max((2, 3))


@operator
@widening()
def avg_pool2d(
    x: Operand, kernel_size: Pair, stride: Pair | None = None, padding: Padding = 0, count_include_pad: bool = True
) -> Tensor:
    """The mean of each window. `stride` is by default `kernel_size`. Padding counts as zeros, or not at all."""
    slides, margins = _pooling(x, kernel_size, stride, padding, 1)
    if count_include_pad:
        return padded_windows(x, slides, margins).mean((2, 3))
    counts = padded_windows(ones((1, 1, *x.shape[2:]), x.dtype), slides, margins).sum((2, 3))
    return padded_windows(x, slides, margins).sum((2, 3)) / counts
