"""Reductions. A reduced dim may be cut: the result is then a pending sum, or is combined at once.

`where` is a mask of the elements that count, and `initial` is one more element for each result.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError, ShapeError
from mpipar._ir.graph import Value
from mpipar._ops import pointwise
from mpipar._ops.complexes import squared_size
from mpipar._ops.masks import as_initial, as_mask, masked
from mpipar._ops.operator import operator
from mpipar._ops.pointwise import absolute, astype, exp, log, maximum, minimum, sqrt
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


def accumulated(function: Callable[..., Tensor], x: Operand, dtype: Any, *args: Any) -> Tensor:
    """`function(x, *args)`, with `x` in `dtype` if that is given. Integers and bools accumulate in 64 bits."""
    value = as_value(x, None if dtype is None else dtypes.as_dtype(dtype))
    if value.dtype in dtypes.INEXACT:
        return function(wrap(value), *args)
    result = function(wrap(converted(value, dtypes.uint64 if value.dtype.kind == "u" else dtypes.int64)), *args)
    return result if dtype is None else result.astype(value.dtype)


def count(x: Tensor, axis: Axis) -> int:
    """How many elements a reduction combines."""
    return math.prod(x.shape[dim] for dim in as_axes(axis, x.ndim))


def _counted(x: Tensor, mask: Tensor | None, axis: Axis, keepdims: bool) -> Any:
    """`count`, of the elements that a mask keeps."""
    if mask is None:
        return count(x, axis)
    repeated = [dim for dim in as_axes(axis, x.ndim) if mask.shape[dim] != x.shape[dim]]
    return sum(mask, axis, keepdims=keepdims) * count(x, repeated)


@operator
def sum(
    x: Operand,
    axis: Axis = None,
    dtype: Any = None,
    keepdims: bool = False,
    *,
    initial: Operand = None,
    where: Operand = None,
) -> Tensor:
    """The sum. Half precision is summed in float32, and integers and bools in 64 bits."""
    return accumulated(_sum, masked(x, where, 0), dtype, axis, keepdims, initial)


@widening(floating=False)
def _sum(x: Tensor, axis: Axis, keepdims: bool, initial: Operand) -> Tensor:
    total = _reduced(read(x), axis, keepdims, "sum")
    return total if initial is None else total + as_initial(initial, x)


@operator
def cumsum(x: Operand, axis: int | None = None, dtype: Any = None) -> Tensor:
    """Running sums along `axis`, or of the flattened tensor, with the dtypes of `sum`."""
    x, axis = along_or_flat(x, axis)
    return accumulated(_cumsum, x, dtype, axis)


@widening(floating=False)
def _cumsum(x: Tensor, axis: int) -> Tensor:
    return wrap(ordering.cumsum(read(x), axis=axis, reverse=False))


@operator
def prod(
    x: Operand,
    axis: Axis = None,
    dtype: Any = None,
    keepdims: bool = False,
    *,
    initial: Operand = None,
    where: Operand = None,
) -> Tensor:
    """The product, with the dtypes of `sum`. Its gradient is right at zeros too."""
    return accumulated(_prod, masked(x, where, 1), dtype, axis, keepdims, initial)


@widening(floating=False)
def _prod(x: Tensor, axis: Axis, keepdims: bool, initial: Operand) -> Tensor:
    axes = as_axes(axis, x.ndim)
    x = wrap(reduce_dim_by_dim(read(x), axes, _tree_product)) if count(x, axes) else sum(x, axes, keepdims=True) + 1
    x = x if keepdims else x.squeeze(axes)
    return x if initial is None else x * as_initial(initial, x)


def _tree_product(value: Value, dim: int) -> Value:
    """The product along a whole dim, as a tree."""
    x = wrap(value)
    while (size := x.shape[dim]) > 1:
        half = size // 2
        pairs = sliced(x, dim, range(half)) * sliced(x, dim, range(half, 2 * half))
        x = concatenate([pairs, sliced(x, dim, range(size - 1, size))], dim) if size % 2 else pairs
    return as_value(x)


def _sum_over(divisor: Any, x: Tensor, axis: Axis, integer: np.dtype | None, keepdims: bool) -> Tensor:
    """`sum(x) / divisor`. As in NumPy, with an `integer` dtype it sums in that and truncates the quotient."""
    if integer is None:
        return sum(x, axis, keepdims=keepdims) / divisor
    return (sum(x, axis, integer, keepdims).astype(dtypes.float64) / divisor).astype(integer)


def _statistic(function: Any, x: Operand, dtype: Any, *args: Any) -> Tensor:
    """`function(x, integer, *args)`, where `integer` is `dtype` unless that is a float. Only floats are widened."""
    if dtype is not None and dtypes.as_dtype(dtype) not in dtypes.INEXACT:
        return function.__wrapped__(as_tensor(x), dtypes.as_dtype(dtype), *args)
    return function(x if dtype is None else astype(x, dtype), None, *args)


@operator
def mean(x: Operand, axis: Axis = None, dtype: Any = None, keepdims: bool = False, *, where: Operand = None) -> Tensor:
    """The mean, over the global tensor however it is cut."""
    return _statistic(_mean, x, dtype, axis, keepdims, as_mask(where, x))


@widening()
def _mean(x: Tensor, integer: np.dtype | None, axis: Axis, keepdims: bool, mask: Tensor | None) -> Tensor:
    return _sum_over(_counted(x, mask, axis, keepdims), masked(x, mask, 0), axis, integer, keepdims)


def _lost_freedom(ddof: float, correction: float | None) -> float:
    if ddof and correction is not None:
        raise ArgumentError("correction is another name for ddof; give only one of them")
    return ddof if correction is None else correction


@operator
def var(
    x: Operand,
    axis: Axis = None,
    dtype: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Operand = None,
    correction: float | None = None,
) -> Tensor:
    """The variance: squared distances from the mean, summed and divided by their number less `ddof` or `correction`."""
    ddof = _lost_freedom(ddof, correction)
    return _statistic(_var, x, dtype, axis, ddof, keepdims, as_mask(where, x))


@widening()
def _var(x: Tensor, integer: np.dtype | None, axis: Axis, ddof: float, keepdims: bool, mask: Tensor | None) -> Tensor:
    centred = masked(x - mean(x, axis, integer, keepdims=True, where=mask), mask, 0)
    freedom = _counted(x, mask, axis, keepdims) - ddof
    freedom = (freedom if freedom > 0 else 0) if mask is None else maximum(freedom, 0)
    return _sum_over(freedom, squared_size(centred), axis, integer, keepdims)


def root(squares: Tensor) -> Tensor:
    """The square root of a sum of squares, whose gradient where that is 0 is 0 and not NaN."""
    vanishes = squares == 0
    return pointwise.where(vanishes, 0, sqrt(pointwise.where(vanishes, 1, squares)))


@operator
def std(
    x: Operand,
    axis: Axis = None,
    dtype: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Operand = None,
    correction: float | None = None,
) -> Tensor:
    """The standard deviation: the square root of `var`."""
    ddof = _lost_freedom(ddof, correction)
    return _statistic(_std, x, dtype, axis, ddof, keepdims, as_mask(where, x))


@widening()
def _std(x: Tensor, integer: np.dtype | None, axis: Axis, ddof: float, keepdims: bool, mask: Tensor | None) -> Tensor:
    variance = var(x, axis, integer, ddof, keepdims, where=mask)
    return root(variance) if integer is None else root(variance.astype(dtypes.float64)).astype(integer)


@operator
@widening()
def logsumexp(x: Operand, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))`, without its overflow."""
    axes = as_axes(axis, x.ndim)
    peak = max(x.detach(), axes, keepdims=True) if count(x, axes) else as_tensor(0.0)
    peak = pointwise.where(absolute(peak) < math.inf, peak, 0)
    total = log(sum(exp(x - peak), axes, keepdims=True)) + peak
    return total if keepdims else total.squeeze(axes)


@operator
def any(x: Operand, axis: Axis = None, keepdims: bool = False, *, where: Operand = None) -> Tensor:
    """Whether any element is not zero."""
    return sum(as_tensor(x).astype(dtypes.bool_), axis, keepdims=keepdims, where=where) > 0


@operator
def all(x: Operand, axis: Axis = None, keepdims: bool = False, *, where: Operand = None) -> Tensor:
    """Whether no element is zero."""
    return ~any(as_tensor(x) == 0, axis, keepdims, where=where)


def _extreme(kind: str, x: Operand, axis: Axis, keepdims: bool, initial: Operand, where: Operand) -> Tensor:
    if initial is None:
        if as_mask(where, x) is not None:
            raise ArgumentError(f"{kind} with where= needs initial=, its result where the mask keeps nothing")
        return _reduced(as_value(x), axis, keepdims, kind)
    x = as_tensor(x)
    if not count(x, axis):
        return sum(x, axis, x.dtype, keepdims) + as_initial(initial, x)
    kept = masked(x, where, dtypes.extreme(x.dtype, highest=kind == "min"))
    return (maximum if kind == "max" else minimum)(_reduced(read(kept), axis, keepdims, kind), as_initial(initial, x))


@operator
def max(
    x: Operand, axis: Axis = None, keepdims: bool = False, *, initial: Operand = None, where: Operand = None
) -> Tensor:
    """The largest element; NaN if any is. Ties share the gradient."""
    return _extreme("max", x, axis, keepdims, initial, where)


@operator
def min(
    x: Operand, axis: Axis = None, keepdims: bool = False, *, initial: Operand = None, where: Operand = None
) -> Tensor:
    """The smallest element; NaN if any is. Ties share the gradient."""
    return _extreme("min", x, axis, keepdims, initial, where)


def _first_at(extreme: Callable[..., Tensor], x: Operand, axis: int | None, keepdims: bool) -> Tensor:
    x = as_tensor(x).detach()
    axes = as_axes(None, x.ndim) if axis is None else (as_axis(axis, x.ndim),)
    best = extreme(x, axes, keepdims=True)
    winners = as_value((x == best) | (x != x))
    position = as_tensor(0)
    for dim in axes:
        position = position * x.shape[dim] + wrap(indices(x.shape, winners, dim, dtypes.int64))
    return min(pointwise.where(wrap(winners), position, x.size), axes, keepdims)


@operator
def argmax(x: Operand, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first largest element, or of the first NaN. Without `axis`, in the flattened tensor."""
    return _first_at(max, x, axis, keepdims)


@operator
def argmin(x: Operand, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first smallest element, or of the first NaN. Without `axis`, in the flattened tensor."""
    return _first_at(min, x, axis, keepdims)
