"""Selecting elements."""

from typing import Any

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import IndexingError, ShapeError, TraceError
from mpipar._ir.context import now
from mpipar._ops.operator import operator
from mpipar._ops.shapes import along_or_flat, reshaped
from mpipar._ops.widening import widening
from mpipar._primitives.indexing import gather, in_range, scatter
from mpipar._tensor import creation
from mpipar._tensor.operands import Operand, as_integer, as_value, broadcast_shape, promoted
from mpipar._tensor.tensor import Tensor, read, wrap


def as_indices(index: Operand) -> Tensor:
    """An operand that must hold integers."""
    value = as_value(np.zeros(0, np.int64) if isinstance(index, list) and not index else index)
    if value.dtype not in dtypes.INTEGERS:
        raise IndexingError(f"indices must be integers, not {value.dtype}; convert them with .astype(mp.int64)")
    return wrap(value)


def checked(index: Operand, size: int, wraps: bool = True) -> Tensor:
    """Indices as int64 from 0 to `size - 1`. Any that is out of range raises."""
    return wrap(in_range(read(as_indices(index)), size=size, wraps=wraps))


@operator
def take(x: Operand, indices: Operand, axis: int | None = None) -> Tensor:
    """The entries at `indices` along `axis`, or of the flattened tensor. A cut `axis` leaves a pending sum."""
    x, axis = along_or_flat(x, axis)
    return picked_along(x, checked(indices, x.shape[axis]), axis)


def picked_along(x: Tensor, index: Tensor, axis: int) -> Tensor:
    """`take`, for indices that have been checked."""
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    shape = index.shape or (1,)
    table = reshaped(x, (*before, *(1,) * (len(shape) - 1), size, *after))
    spread = reshaped(index, (1,) * len(before) + shape + (1,) * len(after))
    picked = gather(read(table), read(spread), axis=axis + len(shape) - 1)
    return reshaped(wrap(picked), before + index.shape + after)


@operator
def take_along_axis(x: Operand, indices: Operand, axis: int | None = -1) -> Tensor:
    """For each place along the other dims, the entries at its own `indices` along `axis`. The other dims broadcast."""
    x, axis = along_or_flat(x, axis)
    index = checked(indices, x.shape[axis])
    if index.ndim != x.ndim:
        raise ShapeError(f"take_along_axis needs indices with as many dims as {x.shape}, not {index.shape}; see take")
    broadcast_shape("the other dims", *((*t.shape[:axis], 1, *t.shape[axis + 1 :]) for t in (x, index)))
    return wrap(gather(read(x), read(index), axis=axis))


@operator
def one_hot(indices: Operand, classes: int, dtype: Any = None) -> Tensor:
    """A new last dim of size `classes`, which is 1 at each index and 0 elsewhere."""
    index = checked(indices, as_integer(classes, "classes", least=0), wraps=False)
    return (reshaped(index, (*index.shape, 1)) == creation.arange(classes)).astype(dtypes.or_default(dtype))


@operator
def bincount(x: Operand, weights: Operand = None, minlength: int = 0) -> Tensor:
    """How often each number from 0 up occurs in the vector `x`, or the sum of its `weights`.

    Under `jit` a shape cannot depend on data: the result has exactly `minlength` bins, and a larger number raises.
    """
    x, bins = as_indices(x), as_integer(minlength, "minlength", least=0)
    amounts = creation.ones_like(x, dtypes.int64) if weights is None else wrap(promoted(weights, floating=True)[0])
    if x.ndim != 1 or amounts.shape != x.shape:
        raise ShapeError(f"bincount needs a vector, and weights of its shape if any, not {x.shape} and {amounts.shape}")
    if x.size and not now.engine.records:
        bins = max(bins, x.max().item() + 1, 1)
    elif x.size and not bins:
        raise TraceError("under jit, the number of bins cannot depend on the data; give bincount a minlength")
    return tallied(amounts, checked(x, bins, wraps=False), bins)


@widening(floating=False, name="bincount")
def tallied(amounts: Tensor, index: Tensor, bins: int) -> Tensor:
    """For each bin, the sum of the amounts with that index. Both have one shape, and the indices are in range."""
    shape = (bins, *(1,) * (index.ndim - 1))
    return reshaped(wrap(scatter(read(amounts), read(index), axis=0, shape=shape, kind="sum")), (bins,))
