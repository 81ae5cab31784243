"""Tensors made from nothing. Each rank computes only its own block."""

import math
from typing import Any

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError
from mpipar._graph import elementwise
from mpipar._graph.context import setting
from mpipar._graph.movement import broadcast, iota
from mpipar._graph.primitive import move
from mpipar._graph.value import Value
from mpipar._sharding.layout import Layout, Shape, TensorType, make_layout
from mpipar._sharding.placements import Placements
from mpipar._tensor.mesh import ProcessMesh, layout_from
from mpipar._tensor.operands import Operand, as_integer, as_shape, as_value, converted
from mpipar._tensor.tensor import Tensor, wrap


def filled(type: TensorType, number: Operand) -> Value:
    """A value of `type`, all of whose elements are `number`."""
    with setting(stage=None):
        value = broadcast(as_value(number, type.dtype), shape=type.shape, hint=type.layout.settled)
    return move(value, type.layout, "a new tensor")


def indices(shape: Shape, layout: Layout, axis: int, dtype: np.dtype | None = None) -> Value:
    """0, 1, ... along `axis`, shaped and cut to broadcast against a tensor of this shape and layout."""
    line = tuple(size if dim == axis else 1 for dim, size in enumerate(shape))
    cut = make_layout(layout.grid, tuple(axes if dim == axis else () for dim, axes in enumerate(layout.dims)))
    narrowest = dtypes.int32 if shape[axis] < 2**31 else dtypes.int64
    with setting(stage=None):
        return iota(shape=line, axis=axis, dtype=narrowest if dtype is None else dtype, hint=cut)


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
    type = (x._value if isinstance(x, Tensor) else as_value(x)).type
    dtype = type.dtype if dtype is None else dtypes.as_dtype(dtype)
    return wrap(filled(TensorType(type.shape, dtype, type.layout.settled), fill_value))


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
