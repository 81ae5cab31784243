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
from mpipar._ops.widening import widening
from mpipar._partition.decompositions import reduce_dim_by_dim
from mpipar._partition.layouts import indices
from mpipar._primitives import ordering
from mpipar._primitives.contraction import reduce
from mpipar._tensor.operands import Axis, Operand, as_axes, as_axis, as_tensor, as_value, converted
from mpipar._tensor.tensor import Tensor, read, wrap


def _reduced(value: Value, axis: Axis, keepdims: bool, kind: str) -> Tensor:
    axes = tuple(sorted(as_axes(axis, value.type.ndim)))
    if kind != "sum" and 0 in [value.shape[dim] for dim in axes]:
        raise ShapeError(f"{value.type} has no {kind} along an axis of size 0")
    result = reduce(value, axes=axes, kind=kind) if axes else value
    kept = tuple(size for dim, size in enumerate(value.shape) if dim not in axes)
    return wrap(result) if keepdims else reshaped(wrap(result), kept)


def _accumulated(function: Callable[..., Tensor], x: Operand, dtype: Any, *args: Any) -> Tensor:
    """`function(x, *args)`, with `x` in `dtype` if that is given. Integers and bools accumulate in 64 bits."""
    value = as_value(x, None if dtype is None else dtypes.as_dtype(dtype))
    if value.dtype in dtypes.FLOATS:
        return function(wrap(value), *args)
    result = function(wrap(converted(value, dtypes.uint64 if value.dtype.kind == "u" else dtypes.int64)), *args)
    return result if dtype is None else result.astype(value.dtype)


def count(x: Tensor, axis: Axis) -> int:
    """How many elements a reduction combines."""
    return math.prod(x.shape[dim] for dim in as_axes(axis, x.ndim))


@operator
def sum(x: Operand, axis: Axis = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The sum. Half precision is summed in float32, and integers and bools in 64 bits."""
    return _accumulated(_sum, x, dtype, axis, keepdims)


@widening(floating=False)
def _sum(x: Tensor, axis: Axis, keepdims: bool) -> Tensor:
    return _reduced(read(x), axis, keepdims, "sum")


@operator
def cumsum(x: Operand, axis: int | None = None, dtype: Any = None) -> Tensor:
    """Running sums along `axis`, or of the flattened tensor, with the dtypes of `sum`."""
    x, axis = along_or_flat(x, axis)
    return _accumulated(_cumsum, x, dtype, axis)


@widening(floating=False)
def _cumsum(x: Tensor, axis: int) -> Tensor:
    return wrap(ordering.cumsum(read(x), axis=axis, reverse=False))


@operator
def prod(x: Operand, axis: Axis = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The product, with the dtypes of `sum`. Its gradient is right at zeros too."""
    return _accumulated(_prod, x, dtype, axis, keepdims)


@widening(floating=False)
def _prod(x: Tensor, axis: Axis, keepdims: bool) -> Tensor:
    axes = as_axes(axis, x.ndim)
    if not count(x, axes):
        return sum(x, axes, keepdims=keepdims) + 1
    x = wrap(reduce_dim_by_dim(read(x), axes, _tree_product))
    return x if keepdims else x.squeeze(axes)


def _tree_product(value: Value, dim: int) -> Value:
    """The product along a whole dim, as a tree."""
    x = wrap(value)
    while (size := x.shape[dim]) > 1:
        half = size // 2
        pairs = sliced(x, dim, range(half)) * sliced(x, dim, range(half, 2 * half))
        x = concatenate([pairs, sliced(x, dim, range(size - 1, size))], dim) if size % 2 else pairs
    return as_value(x)


def _sum_over(divisor: float, x: Tensor, axis: Axis, integer: np.dtype | None, keepdims: bool) -> Tensor:
    """`sum(x) / divisor`. As in NumPy, with an `integer` dtype it sums in that and truncates the quotient."""
    if integer is None:
        return sum(x, axis, keepdims=keepdims) / divisor
    return (sum(x, axis, integer, keepdims).astype(dtypes.float64) / divisor).astype(integer)


def _statistic(function: Any, x: Operand, dtype: Any, *args: Any) -> Tensor:
    """`function(x, integer, *args)`, where `integer` is `dtype` unless that is a float. Only floats are widened."""
    if dtype is not None and dtypes.as_dtype(dtype) not in dtypes.FLOATS:
        return function.__wrapped__(as_tensor(x), dtypes.as_dtype(dtype), *args)
    return function(x if dtype is None else astype(x, dtype), None, *args)


@operator
def mean(x: Operand, axis: Axis = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The mean, over the global tensor however it is cut."""
    return _statistic(_mean, x, dtype, axis, keepdims)


@widening()
def _mean(x: Tensor, integer: np.dtype | None, axis: Axis, keepdims: bool) -> Tensor:
    return _sum_over(count(x, axis), x, axis, integer, keepdims)


@operator
def var(x: Operand, axis: Axis = None, dtype: Any = None, ddof: float = 0, keepdims: bool = False) -> Tensor:
    """The variance: squared distances from the mean, summed and divided by their number less `ddof`."""
    return _statistic(_var, x, dtype, axis, ddof, keepdims)


@widening()
def _var(x: Tensor, integer: np.dtype | None, axis: Axis, ddof: float, keepdims: bool) -> Tensor:
    centred, freedom = x - mean(x, axis, integer, keepdims=True), count(x, axis) - ddof
    return _sum_over(freedom if freedom > 0 else 0, centred * centred, axis, integer, keepdims)


def root(squares: Tensor) -> Tensor:
    """The square root of a sum of squares, whose gradient where that is 0 is 0 and not NaN."""
    vanishes = squares == 0
    return where(vanishes, 0, sqrt(where(vanishes, 1, squares)))


@operator
def std(x: Operand, axis: Axis = None, dtype: Any = None, ddof: float = 0, keepdims: bool = False) -> Tensor:
    """The standard deviation: the square root of `var`."""
    return _statistic(_std, x, dtype, axis, ddof, keepdims)


@widening()
def _std(x: Tensor, integer: np.dtype | None, axis: Axis, ddof: float, keepdims: bool) -> Tensor:
    variance = var(x, axis, integer, ddof, keepdims)
    return root(variance) if integer is None else root(variance.astype(dtypes.float64)).astype(integer)


@operator
@widening()
def logsumexp(x: Operand, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))`, without its overflow."""
    axes = as_axes(axis, x.ndim)
    peak = max(x.detach(), axes, keepdims=True) if count(x, axes) else as_tensor(0.0)
    peak = where(absolute(peak) < math.inf, peak, 0)
    total = log(sum(exp(x - peak), axes, keepdims=True)) + peak
    return total if keepdims else total.squeeze(axes)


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
