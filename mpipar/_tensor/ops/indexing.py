"""Selecting elements."""

from numbers import Integral
from typing import Any

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import IndexingError
from mpipar._graph.indexing import gather, in_range
from mpipar._graph.movement import slice_
from mpipar._tensor.operands import Operand, as_axis, as_tensor, as_value
from mpipar._tensor.operator import operator
from mpipar._tensor.ops.shapes import reshaped
from mpipar._tensor.tensor import Tensor, read, wrap


def checked(index: Operand, size: int, wraps: bool = True) -> Tensor:
    """Indices as int64 from 0 to `size - 1`. Any that is out of range raises."""
    value = as_value(np.zeros(0, np.int64) if isinstance(index, list) and not index else index)
    if value.dtype not in dtypes.INTEGERS:
        raise IndexingError(f"indices must be integers, not {value.dtype}; convert them with .astype(mp.int64)")
    return wrap(in_range(value, size=size, wraps=wraps))


@operator
def take(x: Operand, indices: Operand, axis: int | None = None) -> Tensor:
    """The entries at `indices` along `axis`, or of the flattened tensor. A cut `axis` leaves a pending sum."""
    x = as_tensor(x)
    if axis is None:
        x, axis = reshaped(x, (x.size,)), 0
    axis = as_axis(axis, x.ndim)
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    index = checked(indices, size)
    shape = index.shape or (1,)
    table = reshaped(x, (*before, *(1,) * (len(shape) - 1), size, *after))
    spread = reshaped(index, (1,) * len(before) + shape + (1,) * len(after))
    picked = gather(read(table), read(spread), axis=axis + len(shape) - 1)
    return reshaped(wrap(picked), before + index.shape + after)


@operator
def getitem(x: Operand, key: Any) -> Tensor:
    """`x[key]`."""
    x, keys = as_tensor(x), list(key) if isinstance(key, tuple) else [key]
    if len(keys) == 1 and isinstance(keys[0], Tensor | np.ndarray | list):
        return take(x, keys[0], 0)
    rest = [slice(None)] * (x.ndim - sum(k is not None and k is not ... for k in keys))
    at = keys.index(...) if ... in keys else len(keys)
    keys[at : at + 1] = rest
    ranges, shape, sizes = [], [], iter(x.shape)
    for k in keys:
        if k is None:
            shape.append(1)
        elif isinstance(k, Integral):
            start = range(next(sizes))[k]
            ranges.append(range(start, start + 1))
        else:
            ranges.append(range(next(sizes))[k])
            shape.append(len(ranges[-1]))
    return reshaped(wrap(slice_(read(x), ranges=tuple(ranges))), tuple(shape))
