"""Reductions. A reduced dim may be cut: the result is then a pending sum, or is combined at once."""

import math
from collections.abc import Callable
from typing import Any

from mpipar._base import dtypes
from mpipar._base.errors import ShapeError
from mpipar._graph.contraction import reduce
from mpipar._graph.primitive import move
from mpipar._graph.value import Value
from mpipar._tensor.creation import indices
from mpipar._tensor.operands import Axis, Operand, as_axes, as_axis, as_tensor, as_value, converted, promoted
from mpipar._tensor.operator import operator
from mpipar._tensor.ops.pointwise import where
from mpipar._tensor.ops.shapes import reshaped
from mpipar._tensor.tensor import Tensor, wrap


def _reduced(value: Value, axis: Axis, keepdims: bool, kind: str) -> Tensor:
    axes = tuple(sorted(as_axes(axis, value.type.ndim)))
    if kind != "sum" and any(value.shape[dim] == 0 for dim in axes):
        raise ShapeError(f"{value.type} has no {kind} along an axis of size 0")
    result = reduce(value, axes=axes, kind=kind) if axes else value
    if kind != "sum":
        result = move(result, result.type.layout.settled, f"a {kind} along a cut dim")
    kept = tuple(size for dim, size in enumerate(value.shape) if dim not in axes)
    return wrap(result) if keepdims else reshaped(wrap(result), kept)


def widened(x: Operand) -> tuple[Tensor, Any]:
    """A float operand in the dtype that it is computed in, and the dtype of its result."""
    (value,) = promoted(x, floating=True)
    return wrap(converted(value, dtypes.computing(value.dtype))), value.dtype


def count(x: Tensor, axis: Axis) -> int:
    """How many elements a reduction combines."""
    return math.prod(x.shape[dim] for dim in as_axes(axis, x.ndim))


@operator
def sum(x: Operand, axis: Axis = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The sum. Half precision is summed in float32, and integers and bools in 64 bits."""
    value = as_value(x, None if dtype is None else dtypes.as_dtype(dtype))
    if value.dtype in dtypes.FLOATS:
        wide, result = dtypes.computing(value.dtype), value.dtype
    else:
        wide = dtypes.uint64 if value.dtype.kind == "u" else dtypes.int64
        result = wide if dtype is None else value.dtype
    return _reduced(converted(value, wide), axis, keepdims, "sum").astype(result)


@operator
def mean(x: Operand, axis: Axis = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The mean, over the global tensor however it is cut."""
    x, result = widened(x if dtype is None else as_tensor(x).astype(dtype))
    return (sum(x, axis, keepdims=keepdims) / count(x, axis)).astype(result)


@operator
def var(x: Operand, axis: Axis = None, dtype: Any = None, ddof: float = 0, keepdims: bool = False) -> Tensor:
    """The variance: squared distances from the mean, summed and divided by their number less `ddof`."""
    x, result = widened(x if dtype is None else as_tensor(x).astype(dtype))
    centred, freedom = x - mean(x, axis, keepdims=True), count(x, axis) - ddof
    return (sum(centred * centred, axis, keepdims=keepdims) / (freedom if freedom > 0 else 0)).astype(result)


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
        position = position * x.shape[dim] + wrap(indices(x.shape, winners.type.layout, dim, dtypes.int64))
    return min(where(wrap(winners), position, x.size), axes, keepdims)


@operator
def argmax(x: Operand, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first largest element, or of the first NaN. Without `axis`, in the flattened tensor."""
    return _first_at(max, x, axis, keepdims)


@operator
def argmin(x: Operand, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first smallest element, or of the first NaN. Without `axis`, in the flattened tensor."""
    return _first_at(min, x, axis, keepdims)
