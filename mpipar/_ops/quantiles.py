"""Medians and quantiles: a sort, and a lookup of the few entries that they need."""

import math
from collections.abc import Callable

from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError
from mpipar._ops.arguments import is_known_to
from mpipar._ops.indexing import checked, take_along_axis
from mpipar._ops.operator import operator
from mpipar._ops.pointwise import astype, ceil, floor, maximum, round, where
from mpipar._ops.reductions import count
from mpipar._ops.shapes import in_one_dim, moveaxis, reshaped
from mpipar._ops.sorting import sort
from mpipar._ops.widening import widening
from mpipar._tensor.operands import Axis, Operand, as_axes, as_tensor
from mpipar._tensor.tensor import Tensor

_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {"lower": floor, "higher": ceil, "nearest": round}
_METHODS = ("linear", "midpoint", *_ROUNDINGS)


def _quantiles(x: Operand, q: Operand, whole: int, axis: Axis, method: str, keepdims: bool, skips_nan: bool) -> Tensor:
    """The quantiles at `q` parts of `whole`."""
    if method not in _METHODS:
        raise ArgumentError(f"there is no method {method!r} for quantiles; use one of {_METHODS}")
    if is_known_to(lambda q: ~((q >= 0) & (q <= whole)), q):
        raise ArgumentError(f"q must lie from 0 to {whole}; quantile takes fractions, and percentile hundredths")
    x, q = as_tensor(x), astype(q, dtypes.float64) / whole
    axes = as_axes(axis, x.ndim)
    kept = tuple(size for dim, size in enumerate(x.shape) if dim not in axes)
    if kept:
        rows = reshaped(moveaxis(x, axes, range(len(kept), x.ndim)), (*kept, count(x, axes)))
    else:
        rows = in_one_dim(x, in_order=False)
    ordered = sort(rows) if rows.shape[-1] else rows.mean(-1, keepdims=True)  # the mean of nothing is NaN
    last = maximum((ordered == ordered).sum(-1, keepdims=True) - 1, 0) if skips_nan else ordered.shape[-1] - 1
    place = reshaped(q, (*(1,) * len(kept), q.size)) * last
    found = _entries(ordered, _ROUNDINGS[method](place)) if method in _ROUNDINGS else _between(ordered, place, method)
    if not skips_nan and x.dtype in dtypes.FLOATS:
        largest = ordered[..., -1:]
        found = where(largest != largest, largest, found)
    shape = tuple(1 if dim in axes else size for dim, size in enumerate(x.shape)) if keepdims else kept
    return reshaped(moveaxis(found, -1, 0), q.shape + shape)


def _entries(ordered: Tensor, place: Tensor) -> Tensor:
    return take_along_axis(ordered, checked(place.astype(dtypes.int64), ordered.shape[-1], wraps=False))


def _between(ordered: Tensor, place: Tensor, method: str) -> Tensor:
    below = floor(place)
    return _blend(_entries(ordered, below), _entries(ordered, ceil(place)), place - below, method == "midpoint")


@widening(2)
def _blend(low: Tensor, high: Tensor, fraction: Tensor, halfway: bool) -> Tensor:
    if halfway:
        return where(fraction == 0, low, (low + high) / 2)
    share, gap = fraction.astype(low.dtype), high - low
    line = where(share < 0.5, low + gap * share, high - gap * (1 - share))  # from the nearer end, which is exact
    return where(abs(gap) < math.inf, line, where(fraction == 0, low, low * (1 - share) + high * share))


@operator
def quantile(x: Operand, q: Operand, axis: Axis = None, *, method: str = "linear", keepdims: bool = False) -> Tensor:
    """The value below which the fraction `q` of the elements lie; NaN if any is. The dims of `q` come first.

    Between two elements `method` is `"linear"`, `"midpoint"`, `"lower"`, `"higher"` or `"nearest"`.
    """
    return _quantiles(x, q, 1, axis, method, keepdims, skips_nan=False)


@operator
def percentile(x: Operand, q: Operand, axis: Axis = None, *, method: str = "linear", keepdims: bool = False) -> Tensor:
    """`quantile` with `q` from 0 to 100."""
    return _quantiles(x, q, 100, axis, method, keepdims, skips_nan=False)


@operator
def median(x: Operand, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    """The middle element, or the mean of the middle two; NaN if any element is."""
    return _quantiles(x, 0.5, 1, axis, "midpoint", keepdims, skips_nan=False)


@operator
def nanquantile(x: Operand, q: Operand, axis: Axis = None, *, method: str = "linear", keepdims: bool = False) -> Tensor:
    """The `quantile` of the elements that are not NaN."""
    return _quantiles(x, q, 1, axis, method, keepdims, skips_nan=True)


@operator
def nanpercentile(
    x: Operand, q: Operand, axis: Axis = None, *, method: str = "linear", keepdims: bool = False
) -> Tensor:
    """The `percentile` of the elements that are not NaN."""
    return _quantiles(x, q, 100, axis, method, keepdims, skips_nan=True)


@operator
def nanmedian(x: Operand, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    """The `median` of the elements that are not NaN."""
    return _quantiles(x, 0.5, 1, axis, "midpoint", keepdims, skips_nan=True)
