"""Operators that rearrange elements."""

import math
from collections.abc import Sequence
from typing import Any

from mpipar._base.dtypes import as_dtype
from mpipar._base.errors import ShapeError
from mpipar._ops.operator import operator
from mpipar._partition.layouts import cut_only_along, gathered_along
from mpipar._primitives import movement
from mpipar._sharding.layout import Shape
from mpipar._tensor.operands import Axis, Operand, as_axes, as_axis, as_shape, as_tensor, as_tensors, as_value, promoted
from mpipar._tensor.tensor import Tensor, wrap


def reshaped(x: Operand, shape: Shape) -> Tensor:
    """`reshape` for a shape that is known to be right."""
    value = as_value(x)
    return wrap(value if value.shape == shape else movement.reshape(value, shape=shape))


def sliced(x: Operand, axis: int, taken: range) -> Tensor:
    """The entries `taken` of one dim."""
    value = as_value(x)
    return wrap(movement.slice_(value, ranges=movement.along(value.shape, axis, taken)))


def whole_along(x: Operand, *axes: int) -> Tensor:
    """`x` with these dims gathered, so that several calls that need them whole do not each gather them."""
    return wrap(gathered_along(as_value(x), axes))


def in_one_dim(x: Operand, in_order: bool = True) -> Tensor:
    """`ravel` that gathers nothing: all cuts first move to the leading dim, or unless `in_order` to the longest."""
    x = squeeze(x)
    if x.ndim > 1 and x.size:
        x = x if in_order else moveaxis(x, x.shape.index(max(x.shape)), 0)
        x = wrap(cut_only_along(as_value(x), 0, "dims that are merged"))
    return ravel(x)


def with_dims(x: Operand, ndim: int) -> Tensor:
    """`x` with leading dims of size 1, until it has `ndim`."""
    x = as_tensor(x)
    return reshaped(x, (1,) * (ndim - x.ndim) + x.shape)


def along_or_flat(x: Operand, axis: int | None) -> tuple[Tensor, int]:
    """`x` and an axis of it, counted from the front. For None, the flattened `x` and its only axis."""
    x = as_tensor(x)
    return (ravel(x), 0) if axis is None else (x, as_axis(axis, x.ndim))


@operator
def reshape(x: Operand, shape: Any, *, copy: bool | None = None) -> Tensor:
    """The same elements in another shape, of which one size may be -1. The first of merged dims keeps its cut.

    `copy` has no effect, since no write to one tensor shows in another.
    """
    value, sizes = as_value(x), as_shape(shape, least=-1)
    known = math.prod(size for size in sizes if size != -1)
    if sizes.count(-1) == 1 and known:
        sizes = tuple(value.type.size // known if size == -1 else size for size in sizes)
    if -1 in sizes or math.prod(sizes) != value.type.size:
        raise ShapeError(f"cannot reshape {value.type}, of {value.type.size} elements, to {as_shape(shape, -1)}")
    return reshaped(wrap(value), sizes)


@operator
def ravel(x: Operand) -> Tensor:
    """All the elements in one dim."""
    x = as_tensor(x)
    return reshaped(x, (x.size,))


@operator
def flatten(x: Operand, start_axis: int = 0, end_axis: int = -1) -> Tensor:
    """The dims from `start_axis` to `end_axis`, both included, merged into one."""
    x = as_tensor(x)
    shape = x.shape or (1,)
    first, last = as_axis(start_axis, len(shape)), as_axis(end_axis, len(shape))
    if first > last:
        raise ShapeError(f"flatten's start_axis {start_axis} comes after its end_axis {end_axis} in shape {x.shape}")
    return reshaped(x, (*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :]))


@operator
def transpose(x: Operand, axes: Sequence[int] | None = None) -> Tensor:
    """The dims in the order `axes`; by default reversed."""
    value = as_value(x)
    ndim = value.type.ndim
    order = tuple(reversed(range(ndim))) if axes is None else as_axes(axes, ndim)
    if len(order) != ndim:
        raise ShapeError(f"transpose needs each of the {ndim} dims of {value.type} once, not {axes}")
    return wrap(movement.transpose(value, axes=order))


@operator
def swapaxes(x: Operand, axis1: int, axis2: int) -> Tensor:
    """Two dims exchanged."""
    value = as_value(x)
    order = list(range(value.type.ndim))
    a, b = as_axis(axis1, len(order)), as_axis(axis2, len(order))
    order[a], order[b] = b, a
    return wrap(movement.transpose(value, axes=tuple(order)))


@operator
def matrix_transpose(x: Operand) -> Tensor:
    """The last two dims exchanged."""
    x = as_tensor(x)
    if x.ndim < 2:
        raise ShapeError(f"matrix_transpose exchanges the last two dims, which shape {x.shape} lacks")
    return swapaxes(x, -1, -2)


@operator
def copy(x: Operand) -> Tensor:
    """A tensor that keeps these values when `x` is assigned to. Gradients flow through it."""
    return wrap(as_value(x))


@operator
def ascontiguousarray(x: Operand, dtype: Any = None) -> Tensor:
    """`x` with at least one dim, in `dtype` if that is given. Its order in memory is the compiler's choice."""
    return with_dims(x if dtype is None else wrap(as_value(x, as_dtype(dtype))), 1)


@operator
def moveaxis(x: Operand, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    """The dims `source` at the places `destination`, and the others in their order."""
    x = as_tensor(x)
    moved, places = as_axes(source, x.ndim), as_axes(destination, x.ndim)
    if len(moved) != len(places):
        raise ShapeError(f"moveaxis needs a destination for each source, not {destination} for {source}")
    chosen, rest = dict(zip(places, moved)), (dim for dim in range(x.ndim) if dim not in moved)
    order = [chosen[place] if place in chosen else next(rest) for place in range(x.ndim)]
    return x if order == sorted(order) else transpose(x, order)


@operator
def expand_dims(x: Operand, axis: Axis) -> Tensor:
    """New dims of size 1, at these places of the result."""
    value = as_value(x)
    ndim = value.type.ndim + (len(axis) if isinstance(axis, tuple | list) else 1)
    new, sizes = as_axes(axis, ndim), iter(value.shape)
    return reshaped(wrap(value), as_shape([1 if dim in new else next(sizes) for dim in range(ndim)]))


@operator
def squeeze(x: Operand, axis: Axis = None) -> Tensor:
    """Without these dims of size 1; by default all of them."""
    value = as_value(x)
    gone = [dim for dim in as_axes(axis, value.type.ndim) if axis is not None or value.shape[dim] == 1]
    if any(value.shape[dim] != 1 for dim in gone):
        raise ShapeError(f"only dims of size 1 can be squeezed, but axis {axis} of {value.type} is longer")
    return reshaped(wrap(value), tuple(size for dim, size in enumerate(value.shape) if dim not in gone))


@operator
def broadcast_to(x: Operand, shape: Any) -> Tensor:
    """`x` repeated to fill `shape`."""
    value, shape = as_value(x), as_shape(shape)
    if len(shape) < value.type.ndim or any(a not in (1, b) for a, b in zip(value.shape[::-1], shape[::-1])):
        raise ShapeError(f"cannot broadcast {value.type} to {shape}: trailing dims must be equal or 1")
    return wrap(movement.broadcast(value, shape=shape))


@operator
def concatenate(tensors: Sequence[Operand], axis: int | None = 0) -> Tensor:
    """The tensors joined along a dim that they have; with `axis=None`, flattened first."""
    if not len(tensors):
        raise ShapeError("concatenate needs at least one tensor")
    if axis is None:
        tensors, axis = [*map(ravel, as_tensors(*tensors))], 0
    values = promoted(*tensors)
    axis = as_axis(axis, values[0].type.ndim)
    if len({(value.shape[:axis], value.shape[axis + 1 :], value.type.ndim) for value in values}) > 1:
        raise ShapeError(f"shapes {[value.shape for value in values]} may differ only in dim {axis} to be concatenated")
    return wrap(values[0] if len(values) == 1 else movement.concatenate(*values, axis=axis))
