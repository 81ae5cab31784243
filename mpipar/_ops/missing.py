"""Reductions that pass over NaN, which gets a gradient of 0. Their arguments are those of the plain reductions."""

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes

from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError
from mpipar._ops import pointwise, reductions
from mpipar._ops.arguments import is_known_to
from mpipar._ops.masks import as_mask
from mpipar._ops.operator import operator
from mpipar._primitives.elementwise import from_parts
from mpipar._tensor.operands import Axis, Operand, as_tensor
from mpipar._tensor.tensor import Tensor, read, wrap


def _numbers(x: Operand, where: Operand) -> Tensor:
    """Which elements count: those that `where` keeps and that are not NaN."""
    x = as_tensor(x)
    mask = as_mask(where, x)
    return x == x if mask is None else (x == x) & mask


@operator
def nansum(
    x: Operand,
    axis: Axis = None,
    dtype: Any = None,
    keepdims: bool = False,
    *,
    initial: Operand = None,
    where: Operand = None,
) -> Tensor:
    """The sum of the elements that are not NaN."""
    return reductions.sum(x, axis, dtype, keepdims, initial=initial, where=_numbers(x, where))


@operator
def nanprod(
    x: Operand,
    axis: Axis = None,
    dtype: Any = None,
    keepdims: bool = False,
    *,
    initial: Operand = None,
    where: Operand = None,
) -> Tensor:
    """The product of the elements that are not NaN."""
    return reductions.prod(x, axis, dtype, keepdims, initial=initial, where=_numbers(x, where))


@operator
def nanmean(
    x: Operand, axis: Axis = None, dtype: Any = None, keepdims: bool = False, *, where: Operand = None
) -> Tensor:
    """The mean of the elements that are not NaN; NaN if there are none."""
    return reductions.mean(x, axis, dtype, keepdims, where=_numbers(x, where))


def _spread(
    function: Callable[..., Tensor],
    x: Operand,
    axis: Axis,
    dtype: Any,
    ddof: float,
    keepdims: bool,
    where: Operand,
    correction: float | None,
) -> Tensor:
    """`var` or `std`, but NaN and not infinity where no degree of freedom is left."""
    mask = _numbers(x, where)
    result = function(x, axis, dtype, ddof, keepdims, where=mask, correction=correction)
    return pointwise.where(mask.sum(axis, keepdims=keepdims) > (correction or ddof), result, math.nan)


@operator
def nanvar(
    x: Operand,
    axis: Axis = None,
    dtype: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Operand = None,
    correction: float | None = None,
) -> Tensor:
    """The variance of the elements that are not NaN; NaN if there are no more than `ddof`."""
    return _spread(reductions.var, x, axis, dtype, ddof, keepdims, where, correction)


@operator
def nanstd(
    x: Operand,
    axis: Axis = None,
    dtype: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Operand = None,
    correction: float | None = None,
) -> Tensor:
    """The square root of `nanvar`."""
    return _spread(reductions.std, x, axis, dtype, ddof, keepdims, where, correction)


def _extreme(
    function: Callable[..., Tensor], x: Operand, axis: Axis, keepdims: bool, initial: Operand, where: Operand
) -> Tensor:
    x = as_tensor(x)
    if x.dtype not in dtypes.FLOATS:
        return function(x, axis, keepdims, initial=initial, where=where)
    is_number, worst = x == x, dtypes.extreme(x.dtype, highest=function is reductions.min)
    best = function(pointwise.where(is_number, x, worst), axis, keepdims, initial=initial, where=where)
    return best if initial is not None else pointwise.where(is_number.any(axis, keepdims), best, math.nan)


@operator
def nanmax(
    x: Operand, axis: Axis = None, keepdims: bool = False, *, initial: Operand = None, where: Operand = None
) -> Tensor:
    """The largest element that is not NaN; NaN if there is none."""
    return _extreme(reductions.max, x, axis, keepdims, initial, where)


@operator
def nanmin(
    x: Operand, axis: Axis = None, keepdims: bool = False, *, initial: Operand = None, where: Operand = None
) -> Tensor:
    """The smallest element that is not NaN; NaN if there is none."""
    return _extreme(reductions.min, x, axis, keepdims, initial, where)


def _first_at(extreme: Callable[..., Tensor], x: Operand, axis: int | None, keepdims: bool) -> Tensor:
    x = as_tensor(x).detach()
    best = extreme(x, axis, keepdims=True)
    if is_known_to(lambda best: best != best, best):
        raise ArgumentError("a slice holds only NaN, so no index can be given for it; replace NaN with nan_to_num")
    index = pointwise.where(best == best, reductions.argmax(x == best, axis, keepdims=True), -1)
    return index if keepdims else index.squeeze(axis)


@operator
def nanargmax(x: Operand, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first `nanmax`. A slice of only NaN raises, or under `jit` gives -1."""
    return _first_at(nanmax, x, axis, keepdims)


@operator
def nanargmin(x: Operand, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first `nanmin`. A slice of only NaN raises, or under `jit` gives -1."""
    return _first_at(nanmin, x, axis, keepdims)


@operator
def nan_to_num(
    x: Operand, copy: bool = True, nan: Operand = 0.0, posinf: Operand = None, neginf: Operand = None
) -> Tensor:
    """`x` with these numbers for NaN and the infinities, which by default become the extremes of its dtype."""
    if not copy:
        raise ArgumentError("tensors are not changed in place; write x = nan_to_num(x), without copy=False")
    x = as_tensor(x)
    if x.dtype.kind == "c":
        real, imaginary = (nan_to_num(part, True, nan, posinf, neginf) for part in (x.real, x.imag))
        return wrap(from_parts(read(real), read(imaginary)))
    if x.dtype not in dtypes.FLOATS:
        return x
    result, largest = x, float(ml_dtypes.finfo(x.dtype).max)
    for found, given, default in (x != x, nan, 0), (x == math.inf, posinf, largest), (x == -math.inf, neginf, -largest):
        result = pointwise.where(found, pointwise.astype(default if given is None else given, x.dtype), result)
    return result
