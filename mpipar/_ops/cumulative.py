"""Running products and extremes in log2(n) steps, and the array API's spellings of running sums and products."""

from collections.abc import Callable
from typing import Any

from mpipar._base import dtypes
from mpipar._base.errors import ShapeError
from mpipar._ops.assembly import pad, positions, roll
from mpipar._ops.logic import isfinite, isnan
from mpipar._ops.operator import operator
from mpipar._ops.pointwise import multiply, where
from mpipar._ops.reductions import accumulated, cumsum
from mpipar._ops.shapes import along_or_flat, with_dims
from mpipar._ops.widening import widening
from mpipar._tensor.operands import Operand, as_axis
from mpipar._tensor.tensor import Tensor


def running(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, axis: int, neutral: Operand = None) -> Tensor:
    """Each entry combined with all before it. Each step doubles the number of entries that a result covers.

    `combine` is associative. Unless it has a `neutral` element, combining an entry with itself must not change it.
    """
    place = positions(x, axis)
    for step in range(max(x.shape[axis] - 1, 0).bit_length()):
        x = combine(where(place >= 2**step, roll(x, 2**step, axis), x if neutral is None else neutral), x)
    return x


@operator
def cumprod(x: Operand, axis: int | None = None, dtype: Any = None) -> Tensor:
    """Running products along `axis`, or of the flattened tensor, with the dtypes and the gradient of `prod`."""
    x, axis = along_or_flat(x, axis)
    return accumulated(_cumprod, x, dtype, axis)


@widening(floating=False)
def _cumprod(x: Tensor, axis: int) -> Tensor:
    if x.dtype not in dtypes.INEXACT:
        return running(multiply, x, axis, 1)
    # A run of factors may overflow where no product from the start does. Double precision leaves room for that.
    products = running(multiply, x.astype(dtypes.promote([x.dtype, dtypes.float64])), axis, 1)
    # The factors after a zero are also multiplied with each other, and 0 times their overflow would be NaN.
    vanishes = (cumsum(x == 0, axis) > 0) & (cumsum(~isfinite(x), axis) == 0)
    return where(vanishes & isnan(products), 0, products)


def _cumulative(function: Callable[..., Tensor], x: Operand, axis: int | None, dtype: Any, first: int | None) -> Tensor:
    x = with_dims(x, 1)
    if axis is None and x.ndim > 1:
        raise ShapeError(f"only a vector needs no axis, not shape {x.shape}; give one, or use {function.__name__}")
    axis = as_axis(axis or 0, x.ndim)
    result = function(x, axis, dtype)
    return result if first is None else pad(result, [(int(dim == axis), 0) for dim in range(x.ndim)], "constant", first)


@operator
def cumulative_sum(x: Operand, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Tensor:
    """`cumsum` that never flattens. With `include_initial` it starts with 0, the sum of no entries."""
    return _cumulative(cumsum, x, axis, dtype, 0 if include_initial else None)


@operator
def cumulative_prod(x: Operand, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Tensor:
    """`cumprod` that never flattens. With `include_initial` it starts with 1, the product of no entries."""
    return _cumulative(cumprod, x, axis, dtype, 1 if include_initial else None)
