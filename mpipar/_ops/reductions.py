"""Reductions. A reduced dim may be cut: the result is then a pending sum, or is combined at once."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import ShapeError
from mpipar._ir.graph import Value
from mpipar._ops.operator import operator
from mpipar._ops.pointwise import absolute, astype, exp, log, sqrt, where
from mpipar._ops.shapes import along_or_flat, concatenate, reshaped, sliced
from mpipar._partition.decompositions import reduce_dim_by_dim
from mpipar._partition.layouts import indices
from mpipar._primitives import ordering
from mpipar._primitives.contraction import reduce
from mpipar._tensor.operands import Axis, Operand, as_axes, as_axis, as_tensor, as_value, converted, widened
from mpipar._tensor.tensor import Tensor, wrap


def _reduced(value: Value, axis: Axis, keepdims: bool, kind: str) -> Tensor:
    axes = tuple(sorted(as_axes(axis, value.type.ndim)))
    if kind != "sum" and 0 in [value.shape[dim] for dim in axes]:
        raise ShapeError(f"{value.type} has no {kind} along an axis of size 0")
    result = reduce(value, axes=axes, kind=kind) if axes else value
    kept = tuple(size for dim, size in enumerate(value.shape) if dim not in axes)
    return wrap(result) if keepdims else reshaped(wrap(result), kept)


def _accumulating(x: Operand, dtype: Any) -> tuple[Value, np.dtype]:
    """`x` in the dtype that it is summed or multiplied in, and the dtype of the result."""
    value = as_value(x, None if dtype is None else dtypes.as_dtype(dtype))
    if value.dtype in dtypes.FLOATS:
        return converted(value, dtypes.computing(value.dtype)), value.dtype
    wide = dtypes.uint64 if value.dtype.kind == "u" else dtypes.int64
    return converted(value, wide), wide if dtype is None else value.dtype


def count(x: Tensor, axis: Axis) -> int:
    """How many elements a reduction combines."""
    return math.prod(x.shape[dim] for dim in as_axes(axis, x.ndim))


@operator
def sum(x: Operand, axis: Axis = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The sum. Half precision is summed in float32, and integers and bools in 64 bits."""
    value, result = _accumulating(x, dtype)
    return _reduced(value, axis, keepdims, "sum").astype(result)


@operator
def cumsum(x: Operand, axis: int | None = None, dtype: Any = None) -> Tensor:
    """Running sums along `axis`, or of the flattened tensor, with the dtypes of `sum`."""
    x, axis = along_or_flat(x, axis)
    value, result = _accumulating(x, dtype)
    return wrap(ordering.cumsum(value, axis=axis, reverse=False)).astype(result)


@operator
def prod(x: Operand, axis: Axis = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The product, with the dtypes of `sum`. Its gradient is right at zeros too."""
    value, result = _accumulating(x, dtype)
    axes = as_axes(axis, value.type.ndim)
    if not count(wrap(value), axes):
        return (sum(wrap(value), axes, keepdims=keepdims) + 1).astype(result)
    x = wrap(reduce_dim_by_dim(value, axes, _multiply_halves))
    return (x if keepdims else x.squeeze(axes)).astype(result)


def _multiply_halves(value: Value, dim: int) -> Value:
    """The product along a whole dim, as a tree."""
    x = wrap(value)
    while (size := x.shape[dim]) > 1:
        half = size // 2
        pairs = sliced(x, dim, range(half)) * sliced(x, dim, range(half, 2 * half))
        x = concatenate([pairs, sliced(x, dim, range(size - 1, size))], dim) if size % 2 else pairs
    return as_value(x)


def _sum_over(divisor: float, x: Tensor, axis: Axis, dtype: np.dtype, keepdims: bool) -> Tensor:
    """`sum(x) / divisor` in `dtype`. As in NumPy, an integer dtype sums in itself and truncates the quotient."""
    if dtype in dtypes.FLOATS:
        return (sum(x, axis, keepdims=keepdims) / divisor).astype(dtype)
    return (sum(x, axis, dtype, keepdims).astype(dtypes.float64) / divisor).astype(dtype)


def _averaging(x: Operand, dtype: Any) -> tuple[Tensor, np.dtype]:
    """`x` in the dtype in which its mean or variance is computed, and the dtype of that result."""
    if dtype is not None and dtypes.as_dtype(dtype) not in dtypes.FLOATS:
        return as_tensor(x), dtypes.as_dtype(dtype)
    return widened(x if dtype is None else astype(x, dtype))


@operator
def mean(x: Operand, axis: Axis = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The mean, over the global tensor however it is cut."""
    x, result = _averaging(x, dtype)
    return _sum_over(count(x, axis), x, axis, result, keepdims)


@operator
def var(x: Operand, axis: Axis = None, dtype: Any = None, ddof: float = 0, keepdims: bool = False) -> Tensor:
    """The variance: squared distances from the mean, summed and divided by their number less `ddof`."""
    x, result = _averaging(x, dtype)
    centred, freedom = x - mean(x, axis, dtypes.computing(result), keepdims=True), count(x, axis) - ddof
    return _sum_over(freedom if freedom > 0 else 0, centred * centred, axis, result, keepdims)


def root(squares: Tensor) -> Tensor:
    """The square root of a sum of squares, whose gradient where that is 0 is 0 and not NaN."""
    vanishes = squares == 0
    return where(vanishes, 0, sqrt(where(vanishes, 1, squares)))


@operator
def std(x: Operand, axis: Axis = None, dtype: Any = None, ddof: float = 0, keepdims: bool = False) -> Tensor:
    """The standard deviation: the square root of `var`."""
    x, result = _averaging(x, dtype)
    variance = var(x, axis, dtypes.computing(result), ddof, keepdims)
    return root(variance if result in dtypes.FLOATS else variance.astype(dtypes.float64)).astype(result)


@operator
def logsumexp(x: Operand, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))`, without its overflow."""
    x, result = widened(x)
    axes = as_axes(axis, x.ndim)
    peak = max(x.detach(), axes, keepdims=True) if count(x, axes) else as_tensor(0.0)
    peak = where(absolute(peak) < math.inf, peak, 0)
    total = log(sum(exp(x - peak), axes, keepdims=True)) + peak
    return (total if keepdims else total.squeeze(axes)).astype(result)


@operator
def any(x: Operand, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """Whether any element is not zero."""
    return sum(as_tensor(x).astype(dtypes.bool_), axis, keepdims=keepdims) > 0


@operator
def all(x: Operand, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """Whether no element is zero."""
    return ~any(as_tensor(x) == 0, axis, keepdims)


@operator
def max(x: Operand, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """The largest element; NaN if any is. Ties share the gradient."""
    return _reduced(as_value(x), axis, keepdims, "max")


@operator
def min(x: Operand, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """The smallest element; NaN if any is. Ties share the gradient."""
    return _reduced(as_value(x), axis, keepdims, "min")


def _first_at(extreme: Callable[..., Tensor], x: Operand, axis: int | None, keepdims: bool) -> Tensor:
    x = as_tensor(x).detach()
    axes = as_axes(None, x.ndim) if axis is None else (as_axis(axis, x.ndim),)
    best = extreme(x, axes, keepdims=True)
    winners = as_value((x == best) | (x != x))
    position = as_tensor(0)
    for dim in axes:
        position = position * x.shape[dim] + wrap(indices(x.shape, winners, dim, dtypes.int64))
    return min(where(wrap(winners), position, x.size), axes, keepdims)


@operator
def argmax(x: Operand, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first largest element, or of the first NaN. Without `axis`, in the flattened tensor."""
    return _first_at(max, x, axis, keepdims)


@operator
def argmin(x: Operand, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first smallest element, or of the first NaN. Without `axis`, in the flattened tensor."""
    return _first_at(min, x, axis, keepdims)
