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
from mpipar._tensor.operands import (
    Operand,
    as_integer,
    as_shape,
    as_value,
    broadcast_shape,
    check_device,
    common_dtype,
    converted,
)
from mpipar._tensor.tensor import Tensor, peek, read, wrap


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
    device: Any = None,
) -> Tensor:
    """A tensor whose elements are all `fill_value`."""
    check_device(device)
    shape = as_shape(shape)
    dtype = as_value(fill_value).dtype if dtype is None else dtypes.as_dtype(dtype)
    return wrap(filled(TensorType(shape, dtype, layout_from(mesh, placements, len(shape))), fill_value))


def zeros(
    shape: Any,
    dtype: Any = None,
    *,
    mesh: ProcessMesh | None = None,
    placements: Placements | None = None,
    device: Any = None,
) -> Tensor:
    """A tensor of zeros, by default of the default float."""
    return full(shape, 0.0, dtype, mesh=mesh, placements=placements, device=device)


def ones(
    shape: Any,
    dtype: Any = None,
    *,
    mesh: ProcessMesh | None = None,
    placements: Placements | None = None,
    device: Any = None,
) -> Tensor:
    """A tensor of ones, by default of the default float."""
    return full(shape, 1.0, dtype, mesh=mesh, placements=placements, device=device)


def full_like(x: Operand, fill_value: Operand, dtype: Any = None, *, device: Any = None) -> Tensor:
    """A tensor with the shape and cuts of `x`, whose elements are all `fill_value`."""
    check_device(device)
    like = peek(x) if isinstance(x, Tensor) else as_value(x)
    dtype = like.dtype if dtype is None else dtypes.as_dtype(dtype)
    return wrap(filled(TensorType(like.shape, dtype, like.type.layout), fill_value, like))


def zeros_like(x: Operand, dtype: Any = None, *, device: Any = None) -> Tensor:
    """Zeros with the shape and cuts of `x`."""
    return full_like(x, 0, dtype, device=device)


def ones_like(x: Operand, dtype: Any = None, *, device: Any = None) -> Tensor:
    """Ones with the shape and cuts of `x`."""
    return full_like(x, 1, dtype, device=device)


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    dtype: Any = None,
    *,
    mesh: ProcessMesh | None = None,
    placements: Placements | None = None,
    device: Any = None,
) -> Tensor:
    """`start`, `start + step`, ... up to but not including `stop`. With one argument, from 0."""
    check_device(device)
    start, stop = (0, start) if stop is None else (start, stop)
    if step == 0 or not all(map(math.isfinite, (start, stop, step))):
        raise ArgumentError(f"arange needs finite bounds and a step other than 0, not {start}, {stop} and {step}")
    whole = all(isinstance(number, int | np.integer) for number in (start, stop, step))
    count = max(0, int(-((start - stop) // step)) if whole else math.ceil((stop - start) / step))
    layout = layout_from(mesh, placements, 1)
    value = converted(indices((count,), layout, 0, dtypes.int64), dtypes.int64 if whole else dtypes.float64)
    if (start, step) != (0, 1):
        value = elementwise.add(elementwise.multiply(value, step), start)
    dtype = dtypes.as_dtype(dtype) if dtype is not None else dtypes.int64 if whole else dtypes.get_default_dtype()
    return wrap(move(converted(value, dtype), layout, "a new tensor"))


def linspace(
    start: Operand,
    stop: Operand,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    *,
    mesh: ProcessMesh | None = None,
    placements: Placements | None = None,
    device: Any = None,
) -> Any:
    """`num` evenly spaced numbers from `start` to `stop`, along a new first dim. With `retstep`, also their spacing."""
    check_device(device)
    num, (_, common) = as_integer(num, "num", least=0), common_dtype((start, stop), floating=True)
    dtype = common if dtype is None else dtypes.as_dtype(dtype)
    first, last = (wrap(as_value(x, dtypes.promote([common, dtypes.float64]))) for x in (start, stop))
    shape, steps = (num, *broadcast_shape("start and stop", first.shape, last.shape)), num - bool(endpoint)
    layout, step = layout_from(mesh, placements, len(shape)), (last - first) / (steps if steps > 0 else math.nan)
    place = wrap(indices(shape, layout, 0, dtypes.int64))
    points = elementwise.where(read(place == 0), read(first), read(place * step + first if steps > 0 else first))
    if endpoint and steps > 0:
        points = elementwise.where(read(place == steps), read(last), points)
    points = elementwise.floor(points) if dtype in dtypes.INTEGERS and common in dtypes.FLOATS else points
    result = wrap(move(converted(points, dtype), layout, "a new tensor"))
    return (result, step.astype(common)) if retstep else result


def asarray(x: Operand, dtype: Any = None, *, device: Any = None, copy: bool | None = None) -> Tensor:
    """`x` as a tensor. Unlike `mp.tensor`, it passes gradients on, also to the tensors in nested lists."""
    check_device(device)
    result = wrap(as_value(x, None if dtype is None else dtypes.as_dtype(dtype)))
    if copy is False and not (isinstance(x, Tensor) and x.dtype == result.dtype):
        raise ArgumentError(f"making a {result.dtype} tensor of this {type(x).__name__} needs a copy; leave copy= out")
    return result


def eye(
    n: int,
    m: int | None = None,
    k: int = 0,
    dtype: Any = None,
    *,
    mesh: ProcessMesh | None = None,
    placements: Placements | None = None,
    device: Any = None,
) -> Tensor:
    """An `n` by `m` matrix, square by default, with ones on the diagonal that is `k` above the main one."""
    check_device(device)
    shape, layout = as_shape((n, n if m is None else m)), layout_from(mesh, placements, 2)
    rows, columns = (indices(shape, layout, axis, dtypes.int64) for axis in (0, 1))
    ones = elementwise.equal(elementwise.add(rows, max(-shape[0], min(as_integer(k, "k"), shape[1]))), columns)
    return wrap(move(converted(ones, dtypes.or_default(dtype)), layout, "a new tensor"))
