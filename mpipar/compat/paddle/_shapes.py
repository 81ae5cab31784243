"""The functions of `paddle` that rearrange or select elements, where they differ from NumPy's."""

import builtins
from typing import Any

import numpy as np

import mpipar as mp
from mpipar.compat._arithmetic import all_if_empty


def sizes(shape: Any) -> list[int]:
    """A shape, in which tensors may stand for numbers."""
    if isinstance(shape, int):
        return [shape]
    return [int(size) if isinstance(size, mp.Tensor) else size for size in shape]


def reshape(x: Any, shape: Any, *more: Any) -> mp.Tensor:
    """A size of 0 copies that of `x`."""
    wanted = sizes([shape, *more] if more else shape)
    if 0 in wanted[x.ndim :]:
        raise mp.ShapeError(f"a 0 in {wanted} copies that dim of the input, but {x.shape} has none there")
    return mp.reshape(x, [size or x.shape[dim] for dim, size in enumerate(wanted)])


def gather(x: Any, index: Any, axis: int | None = None) -> mp.Tensor:
    """A column of indices counts as a vector."""
    is_column = list(getattr(index, "shape", ()))[1:] == [1]
    return mp.take(x, mp.ravel(index) if is_column else index, axis or 0)


def repeat(x: Any, repeats: Any, *more: Any, axis: int | None = None) -> mp.Tensor:
    """`tile`. With `axis=`, which Paddle does not have, it is `mp.repeat`."""
    if axis is not None:
        return mp.repeat(x, repeats, axis)
    return mp.tile(x, sizes([repeats, *more] if more else repeats))


def squeeze(x: Any, axis: Any = None) -> mp.Tensor:
    """Dims that are longer than 1 stay."""
    axes = range(x.ndim) if all_if_empty(axis) is None else [axis] if isinstance(axis, int) else axis
    return mp.squeeze(x, tuple(dim for dim in axes if not -x.ndim <= dim < x.ndim or x.shape[dim] == 1))


def unsqueeze(x: Any, axis: Any) -> mp.Tensor:
    """Several axes are inserted one after another."""
    for dim in [axis] if isinstance(axis, int) else axis:
        x = mp.expand_dims(x, dim)
    return x


def split(x: Any, num_or_sections: Any, axis: int = 0) -> list[mp.Tensor]:
    """Sections are sizes, of which one may be -1."""
    if isinstance(num_or_sections, int):
        return mp.split(x, num_or_sections, axis)
    given = sizes(num_or_sections)
    wanted = [x.shape[axis] - sum(given) - 1 if size == -1 else size for size in given]
    if sum(wanted) != x.shape[axis] or min(wanted) < 0:
        raise mp.ShapeError(f"sections {given} do not add up to dim {axis} of {x.shape}")
    return mp.split(x, [sum(wanted[:count]) for count in range(1, len(wanted))], axis)


def expand(x: Any, shape: Any) -> mp.Tensor:
    """A size of -1 keeps that of `x`."""
    own = [-1] * (len(shape) - x.ndim) + list(x.shape)
    return mp.broadcast_to(x, [kept if size == -1 else size for size, kept in zip(sizes(shape), own)])


def strided_slice(x: Any, axes: Any, starts: Any, ends: Any, strides: Any) -> mp.Tensor:
    """Python's slices, along `axes`."""
    bounds = [sizes(numbers) for numbers in (axes, starts, ends, strides)]
    if len(set(map(len, bounds))) > 1:
        raise mp.ArgumentError(f"a slice needs a start, an end and a stride for each axis, but got {bounds}")
    key = [builtins.slice(None)] * x.ndim
    for axis, start, end, stride in zip(*bounds):
        if not -x.ndim <= axis < x.ndim:
            raise mp.ShapeError(f"cannot slice axis {axis} of a tensor of shape {x.shape}")
        key[axis] = builtins.slice(start, end, stride)
    return x[tuple(key)]


def slice(input: Any, axes: Any, starts: Any, ends: Any) -> mp.Tensor:
    """`strided_slice` with strides of 1."""
    return strided_slice(input, axes, starts, ends, [1] * len(axes))


def unbind(input: Any, axis: int = 0) -> list[mp.Tensor]:
    """The tensor at each index along `axis`."""
    return list(mp.moveaxis(input, axis, 0))


def masked_select(x: Any, mask: Any) -> mp.Tensor:
    """The elements where `mask` is true, after the two have been broadcast together."""
    if mask.dtype != mp.bool_:
        raise mp.DTypeError(f"a mask is bools, not {mask.dtype}; compare it with 0, or see gather")
    shape = np.broadcast_shapes(tuple(x.shape), tuple(mask.shape))
    return mp.broadcast_to(x, shape)[mp.broadcast_to(mask, shape)]
