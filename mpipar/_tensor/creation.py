"""Tensors made from nothing. Each rank computes only its own block."""

import math
from typing import Any

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError
from mpipar._ir.context import setting
from mpipar._ir.graph import Value
from mpipar._partition.calls import move
from mpipar._partition.layouts import broadcast_as, indices
from mpipar._primitives import elementwise
from mpipar._sharding.layout import TensorType
from mpipar._sharding.placements import Placements
from mpipar._tensor.mesh import ProcessMesh, layout_from
from mpipar._tensor.operands import Operand, as_integer, as_shape, as_value, converted
from mpipar._tensor.tensor import Tensor, peek, wrap


def filled(type: TensorType, number: Operand, like: Value | None = None) -> Value:
    """A value of `type`, or with the cuts of `like`, all of whose elements are `number`."""
    with setting(stage=None):
        return broadcast_as(as_value(number, type.dtype), type.shape, like or type.layout)


def full(
    shape: Any,
    fill_value: Operand,
    dtype: Any = None,
    *,
    mesh: ProcessMesh | None = None,
    placements: Placements | None = None,
) -> Tensor:
    """A tensor whose elements are all `fill_value`."""
    shape = as_shape(shape)
    dtype = as_value(fill_value).dtype if dtype is None else dtypes.as_dtype(dtype)
    return wrap(filled(TensorType(shape, dtype, layout_from(mesh, placements, len(shape))), fill_value))


def zeros(
    shape: Any, dtype: Any = None, *, mesh: ProcessMesh | None = None, placements: Placements | None = None
) -> Tensor:
    """A tensor of zeros, float32 by default."""
    return full(shape, 0.0, dtype, mesh=mesh, placements=placements)


def ones(
    shape: Any, dtype: Any = None, *, mesh: ProcessMesh | None = None, placements: Placements | None = None
) -> Tensor:
    """A tensor of ones, float32 by default."""
    return full(shape, 1.0, dtype, mesh=mesh, placements=placements)


def full_like(x: Operand, fill_value: Operand, dtype: Any = None) -> Tensor:
    """A tensor with the shape and cuts of `x`, whose elements are all `fill_value`."""
    like = peek(x) if isinstance(x, Tensor) else as_value(x)
    dtype = like.dtype if dtype is None else dtypes.as_dtype(dtype)
    return wrap(filled(TensorType(like.shape, dtype, like.type.layout), fill_value, like))


def zeros_like(x: Operand, dtype: Any = None) -> Tensor:
    """Zeros with the shape and cuts of `x`."""
    return full_like(x, 0, dtype)


def ones_like(x: Operand, dtype: Any = None) -> Tensor:
    """Ones with the shape and cuts of `x`."""
    return full_like(x, 1, dtype)


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    dtype: Any = None,
    *,
    mesh: ProcessMesh | None = None,
    placements: Placements | None = None,
) -> Tensor:
    """`start`, `start + step`, ... up to but not including `stop`. With one argument, from 0."""
    start, stop = (0, start) if stop is None else (start, stop)
    if step == 0 or not all(map(math.isfinite, (start, stop, step))):
        raise ArgumentError(f"arange needs finite bounds and a step other than 0, not {start}, {stop} and {step}")
    whole = all(isinstance(number, int | np.integer) for number in (start, stop, step))
    count = max(0, int(-((start - stop) // step)) if whole else math.ceil((stop - start) / step))
    layout = layout_from(mesh, placements, 1)
    value = converted(indices((count,), layout, 0, dtypes.int64), dtypes.int64 if whole else dtypes.float64)
    if (start, step) != (0, 1):
        value = elementwise.add(elementwise.multiply(value, step), start)
    dtype = dtypes.as_dtype(dtype) if dtype is not None else dtypes.int64 if whole else dtypes.float32
    return wrap(move(converted(value, dtype), layout, "a new tensor"))


def eye(
    n: int,
    m: int | None = None,
    k: int = 0,
    dtype: Any = None,
    *,
    mesh: ProcessMesh | None = None,
    placements: Placements | None = None,
) -> Tensor:
    """An `n` by `m` matrix, square and float32 by default, with ones on the diagonal that is `k` above the main one."""
    shape, layout = as_shape((n, n if m is None else m)), layout_from(mesh, placements, 2)
    rows, columns = (indices(shape, layout, axis, dtypes.int64) for axis in (0, 1))
    ones = elementwise.equal(elementwise.add(rows, as_integer(k, "k")), columns)
    return wrap(
        move(converted(ones, dtypes.float32 if dtype is None else dtypes.as_dtype(dtype)), layout, "a new tensor")
    )
