"""Weighted means, covariances, counts and histograms."""

from typing import Any

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError, ShapeError
from mpipar._ops import reductions
from mpipar._ops.arguments import as_vector, in_common_dtype, is_known_to, unrounded
from mpipar._ops.assembly import diff
from mpipar._ops.diagonals import diagonal
from mpipar._ops.indexing import tallied
from mpipar._ops.logic import isfinite
from mpipar._ops.operator import operator
from mpipar._ops.pointwise import absolute, astype, clip, maximum, sqrt, where
from mpipar._ops.searching import searchsorted
from mpipar._ops.shapes import broadcast_to, concatenate, expand_dims, moveaxis, with_dims
from mpipar._ops.widening import widening
from mpipar._tensor import creation
from mpipar._tensor.operands import Axis, Operand, as_axes, as_integer, as_tensor, common_dtype, is_several
from mpipar._tensor.tensor import Tensor


@operator
def ptp(x: Operand, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """The largest element less the smallest."""
    return reductions.max(x, axis, keepdims) - reductions.min(x, axis, keepdims)


@operator
def count_nonzero(x: Operand, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    """How many elements are not zero."""
    return reductions.sum(astype(x, dtypes.bool_), axis, keepdims=keepdims)


@operator
def average(
    x: Operand, axis: Axis = None, weights: Operand = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    """The mean with `weights`, which have the shape of `x` or of its dims `axis`. If `returned`, also their sum."""
    x = as_tensor(x)
    total: Operand = reductions.count(x, axis)
    if weights is None:
        result = reductions.mean(x, axis, keepdims=keepdims)
    else:
        x, weights = in_common_dtype(x, weights, floating=True)
        if weights.shape != x.shape:
            axes = as_axes(axis, x.ndim)
            if weights.shape != tuple(x.shape[dim] for dim in axes):
                raise ShapeError(f"weights need the shape {x.shape}, or that of its dims {axes}, not {weights.shape}")
            weights = moveaxis(with_dims(weights, x.ndim), range(x.ndim - len(axes), x.ndim), axes)
        result, total = _average(x, weights, axis, keepdims)
    return (result, broadcast_to(astype(total, result.dtype), result.shape)) if returned else result


@widening(2)
def _average(x: Tensor, weights: Tensor, axis: Axis, keepdims: bool) -> tuple[Tensor, Tensor]:
    total = weights.sum(axis, keepdims=keepdims)
    return (x * weights).sum(axis, keepdims=keepdims) / total, total


def _variables(x: Operand, y: Operand, rowvar: bool, dtype: Any) -> Tensor:
    """A row for each variable of `x` and then of `y`, and a column for each observation."""
    given = [part if dtype is None else astype(part, dtype) for part in (x, y) if part is not None]
    parts = in_common_dtype(*given, floating=True)
    if any(part.ndim > 2 for part in parts):
        raise ShapeError(f"variables come as vectors or matrices, not in the shapes {[part.shape for part in parts]}")
    return concatenate([with_dims(part if rowvar else part.T, 2) for part in parts])


@operator
def cov(
    x: Operand,
    y: Operand = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Operand = None,
    aweights: Operand = None,
    *,
    dtype: Any = None,
) -> Tensor:
    """The matrix of the covariances of some variables. Observations may be cut, and only sums of them travel.

    Args:
        x: A row for each variable, and a column for each observation.
        y: More variables.
        rowvar: With False, the columns are the variables.
        bias: Whether `ddof` is by default 0, and not 1.
        ddof: What is taken from the number of observations before dividing by it.
        fweights: How often each observation was made.
        aweights: How much each observation counts.
        dtype: Of the result.
    """
    rows = _variables(x, y, rowvar, dtype)
    for weights in fweights, aweights:
        if weights is not None and as_tensor(weights).shape != rows.shape[1:]:
            raise ShapeError(f"cov needs a weight for each of {rows.shape[1]} observations, not {np.shape(weights)}")
        if weights is not None and is_known_to(lambda weights: weights < 0, weights):
            raise ArgumentError("the weights of observations cannot be negative")
    return _cov(rows, int(not bias) if ddof is None else ddof, fweights, aweights).squeeze()


@widening()
def _cov(rows: Tensor, ddof: float, frequencies: Operand, importances: Operand) -> Tensor:
    if frequencies is None and importances is None:
        centred = rows - rows.mean(1, keepdims=True)
        return centred @ centred.conj().T / max(rows.shape[1] - ddof, 0)
    real = dtypes.real_of(rows.dtype)
    frequencies, importances = (astype(1 if w is None else w, real) for w in (frequencies, importances))
    weights = frequencies * importances
    centred = rows - average(rows, 1, weights, keepdims=True)
    freedom = weights.sum() - ddof * (weights * importances).sum() / weights.sum()
    return (centred * weights) @ centred.conj().T / maximum(freedom, 0)


@operator
def corrcoef(x: Operand, y: Operand = None, rowvar: bool = True, *, dtype: Any = None) -> Tensor:
    """The matrix of Pearson's correlations of variables, which are given as for `cov`."""
    return _corrcoef(_variables(x, y, rowvar, dtype)).squeeze()


@widening()
def _corrcoef(rows: Tensor) -> Tensor:
    covariances = _cov(rows, 1, None, None)
    deviations = sqrt(absolute(diagonal(covariances)))
    ratios = covariances / expand_dims(deviations, 1) / deviations
    return ratios if ratios.dtype.kind == "c" else clip(ratios, -1, 1)


@operator
def histogram(
    x: Operand, bins: Operand = 10, range: Any = None, density: bool | None = None, weights: Operand = None
) -> tuple[Tensor, Tensor]:
    """How many elements lie in each bin, and the edges. A bin includes its left edge, and the last also its right.

    Args:
        x: The elements, of any shape.
        bins: Rising edges, or a number of equal bins.
        range: The outer edges of equal bins; by default the smallest element and the largest.
        density: Whether counts are divided by their sum and the widths of the bins.
        weights: What each element counts for, in the shape of `x`.
    """
    x = as_tensor(x)
    amounts = creation.ones_like(x, dtypes.int64) if weights is None else as_tensor(weights)
    if amounts.shape != x.shape:
        raise ShapeError(f"histogram needs weights of the shape {x.shape}, not {amounts.shape}")
    if isinstance(bins, str):
        raise ArgumentError(f"histogram has no rule {bins!r} for bins; give their number or their edges")
    dtype = common_dtype([x], floating=True)[1]
    if is_several(bins):
        edges = shown = as_vector(unrounded(bins), "the edges of bins", least=2)
        if is_known_to(lambda edges: edges[1:] < edges[:-1], bins):
            raise ArgumentError("the edges of bins must rise; sort them")
    else:
        edges = _equal_edges(x, as_integer(bins, "the number of bins", least=1), range)
        shown = edges.astype(dtype)
    x, amounts = with_dims(x, 1), with_dims(amounts, 1)
    is_inside = (x >= edges[0]) & (x <= edges[-1])
    amounts = where(is_inside, amounts, 0)
    index = searchsorted(edges[1:-1], x, "right")
    if not density:
        return tallied(amounts, index, edges.size - 1), shown
    counts = tallied(amounts.astype(dtypes.float64), index, edges.size - 1)
    densities, dtype = counts / diff(edges) / counts.sum(), dtypes.promote([dtype, amounts.dtype])
    return densities.astype(dtypes.computing(dtype)).astype(dtype), shown


def _equal_edges(x: Tensor, bins: int, limits: Any) -> Tensor:
    """They are rounded step by step as NumPy's are, so that an element on an edge falls in the same bin."""
    dtype = dtypes.computing(x.dtype) if x.dtype in dtypes.FLOATS else dtypes.float64
    if limits is None and x.size:
        low, high = x.min().astype(dtype), x.max().astype(dtype)
        if is_known_to(lambda width: ~isfinite(width), high - low):
            raise ArgumentError("the elements span no finite range, as with NaN or infinity; give histogram a range")
    else:
        limits = (0, 1) if limits is None else limits
        if not is_several(limits) or len(limits) != 2 or is_known_to(_is_no_range, limits):
            raise ArgumentError(f"a range is two finite numbers, the smaller first, not {limits}")
        low, high = (astype(limit, dtypes.float64) for limit in limits)
    margin = where(low == high, 0.5, creation.zeros_like(low))
    low, high = low - margin, high + margin
    steps = creation.arange(bins + 1)
    return where(steps == bins, high, steps.astype(low.dtype) * ((high - low) / bins) + low).astype(dtype)


def _is_no_range(limits: Any) -> Any:
    return ~((limits[0] <= limits[1]) & (abs(limits) < np.inf))
