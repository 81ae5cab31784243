"""Operators that join, split, repeat or blank out parts of tensors."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError, ShapeError
from mpipar._ops.indexing import take
from mpipar._ops.operator import operator
from mpipar._ops.pointwise import astype, where
from mpipar._ops.shapes import (
    along_or_flat,
    broadcast_to,
    concatenate,
    expand_dims,
    ravel,
    reshaped,
    sliced,
    whole_along,
)
from mpipar._ops.widening import widening
from mpipar._partition.layouts import indices
from mpipar._primitives import movement
from mpipar._primitives.pieces import assemble
from mpipar._sharding.crossing import Piece
from mpipar._tensor.operands import (
    Axis,
    Operand,
    as_axes,
    as_axis,
    as_integer,
    as_shape,
    as_tensor,
    as_tensors,
    is_several,
    promoted,
)
from mpipar._tensor.tensor import Tensor, read, wrap

_COPYING_MODES = "edge", "reflect", "symmetric", "wrap"


def positions(x: Tensor, axis: int) -> Tensor:
    """0, 1, ... along `axis`, shaped and cut to broadcast against `x`."""
    return wrap(indices(x.shape, read(x), axis))


@operator
def stack(tensors: Sequence[Operand], axis: int = 0) -> Tensor:
    """Tensors of one shape joined along a new dim."""
    parts = as_tensors(*tensors)
    if len({x.shape for x in parts}) != 1:
        raise ShapeError(f"stack needs at least one tensor, and all of one shape, not {[x.shape for x in parts]}")
    return concatenate([expand_dims(x, axis) for x in parts], axis)


@operator
def split(x: Operand, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """`x` in a number of equal parts along `axis`, or parted before each of a list of indices."""
    x = as_tensor(x)
    axis = as_axis(axis, x.ndim)
    size = x.shape[axis]
    if is_several(indices_or_sections):
        bounds = [as_integer(index, "an index to split at") for index in indices_or_sections]
    else:
        sections = as_integer(indices_or_sections, "the number of sections", least=1)
        if size % sections:
            raise ShapeError(f"dim {axis} of {x.shape} has no {sections} equal parts; pass the indices to split at")
        bounds = [size // sections * section for section in range(1, sections)]
    return [sliced(x, axis, range(size)[start:stop]) for start, stop in itertools.pairwise([0, *bounds, size])]


@operator
def pad(x: Operand, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Tensor:
    """`x` with more elements before and after it along each dim.

    Args:
        x: The tensor.
        pad_width: A `(before, after)` for each dim, one such pair for all dims, or one number for all sides.
        mode: `"constant"`, or where to copy from: `"edge"`, `"reflect"`, `"symmetric"` or `"wrap"`.
        constant_values: The new elements, given like `pad_width`.
    """
    x = as_tensor(x)
    widths = [[as_integer(n, "a pad width", least=0) for n in pair] for pair in _sides(pad_width, x.ndim, "pad_width")]
    if mode == "constant":
        return _pad_constant(x, widths, _sides(constant_values, x.ndim, "constant_values"))
    if mode not in _COPYING_MODES:
        raise ArgumentError(f"pad has no mode {mode!r}; use 'constant' or one of {_COPYING_MODES}")
    for axis, (before, after) in enumerate(widths):
        if before or after:
            if not x.shape[axis]:
                raise ShapeError(f"dim {axis} of {x.shape} has no elements to copy; use mode='constant'")
            sources = np.pad(np.arange(x.shape[axis]), (before, after), mode)  # type: ignore[call-overload]
            first, last = sources[:before], sources[len(sources) - after :]
            x = concatenate([*_entries(x, axis, first), x, *_entries(x, axis, last)], axis)
    return x


def _entries(x: Tensor, axis: int, sources: np.ndarray) -> list[Tensor]:
    """These entries of a dim, if there are any. Unless they go round more than once, only they cross a cut."""
    if not len(sources):
        return []
    steps, first, last = set(np.diff(sources).tolist()) or {1}, int(sources[0]), int(sources[-1])
    if steps not in ({-1}, {0}, {1}):
        return [take(whole_along(x, axis), sources, axis)]
    step = steps.pop() or 1
    part = sliced(x, axis, range(first, last + step, step))
    return [broadcast_to(part, (*x.shape[:axis], len(sources), *x.shape[axis + 1 :]))]


def _sides(numbers: Any, ndim: int, name: str) -> list[list[Any]]:
    if isinstance(numbers, Tensor):
        raise ArgumentError(f"{name} takes numbers, not a tensor; use .item(), or mp.concatenate for a gradient")
    try:
        return np.broadcast_to(numbers, (ndim, 2)).tolist()
    except ValueError:
        raise ShapeError(f"{name} needs a (before, after) for each of {ndim} dims, or one, not {numbers!r}") from None


def _pad_constant(x: Tensor, widths: list[list[int]], fills: list[list[Any]]) -> Tensor:
    shape = tuple(before + size + after for size, (before, after) in zip(x.shape, widths))
    if shape == x.shape:
        return x
    ranges = tuple(range(before, before + size) for size, (before, _) in zip(x.shape, widths))
    padded = wrap(movement.embed(read(x), ranges=ranges, shape=shape))
    if np.any(fills):
        for axis, (inside, (first, last)) in enumerate(zip(ranges, fills)):
            if len(inside) < shape[axis]:
                place = positions(padded, axis)
                padded = where(place < inside.start, astype(first, x.dtype), padded)
                padded = where(place >= inside.stop, astype(last, x.dtype), padded)
    return padded


def _repeated(x: Tensor, axis: int, times: int, each: bool) -> Tensor:
    """`each` entry along `axis` several times in a row, or else all of them again and again."""
    if times == 1:
        return x
    new = axis + each
    spread = reshaped(x, (*x.shape[:new], 1, *x.shape[new:]))
    copies = movement.broadcast(read(spread), shape=(*x.shape[:new], times, *x.shape[new:]))
    return reshaped(wrap(copies), (*x.shape[:axis], x.shape[axis] * times, *x.shape[axis + 1 :]))


@operator
def tile(x: Operand, reps: int | Sequence[int]) -> Tensor:
    """`x` repeated `reps` times along each dim. Both are aligned at their last dim."""
    x, reps = as_tensor(x), as_shape(reps)
    x, reps = reshaped(x, (1,) * (len(reps) - x.ndim) + x.shape), (1,) * (x.ndim - len(reps)) + reps
    x = whole_along(x, *(axis for axis, times in enumerate(reps) if times != 1))
    for axis, times in enumerate(reps):
        x = _repeated(x, axis, times, each=False)
    return x


@operator
def repeat(x: Operand, repeats: int | Sequence[int], axis: int | None = None) -> Tensor:
    """Each entry along `axis`, or of the flattened tensor, repeated: all equally often, or each by its own count."""
    x, axis = along_or_flat(x, axis)
    counts = [as_integer(count, "repeats", least=0) for count in np.asarray(repeats).reshape(-1).tolist()]
    if len(counts) == 1:
        return _repeated(x, axis, counts[0], each=True)
    if len(counts) != x.shape[axis]:
        raise ShapeError(f"repeat needs one count, or one for each of {x.shape[axis]} entries, not {len(counts)}")
    return take(x, np.repeat(np.arange(len(counts)), np.array(counts, np.int64)), axis)


@operator
def flip(x: Operand, axis: Axis = None) -> Tensor:
    """The entries in reverse order along these dims; by default all."""
    x = as_tensor(x)
    axes = as_axes(axis, x.ndim)
    ranges = tuple(range(size)[:: -1 if dim in axes else 1] for dim, size in enumerate(x.shape))
    return wrap(movement.slice_(read(x), ranges=ranges))


@operator
def roll(x: Operand, shift: int | Sequence[int], axis: Axis = None) -> Tensor:
    """The entries moved on by `shift` along `axis`, or in the flattened tensor. Those that leave come back in front."""
    x = as_tensor(x)
    if axis is None:
        return reshaped(roll(ravel(x), shift, 0), x.shape)
    try:
        moves = list(np.broadcast(np.asarray(shift), np.asarray(axis)))
    except ValueError:
        raise ShapeError(f"roll needs one shift, or one for each axis, not {shift} for {axis}") from None
    for distance, dim in moves:
        dim = as_axis(dim, x.ndim)
        if first := -as_integer(distance, "shift") % (x.shape[dim] or 1):
            x = _rotated(x, dim, first) if x.size else x
    return x


def _rotated(x: Tensor, axis: int, first: int) -> Tensor:
    """`x` with the entry `first` of a dim in front."""
    entries = range(x.shape[axis])
    moves = (entries[first:], entries[:-first]), (entries[:first], entries[-first:])
    pieces = tuple(Piece(0, *(movement.along(x.shape, axis, taken) for taken in move)) for move in moves)
    return wrap(assemble(read(x), pieces=pieces, shape=x.shape))


@operator
def diff(x: Operand, n: int = 1, axis: int = -1, prepend: Operand = None, append: Operand = None) -> Tensor:
    """Each entry along `axis` less the one before it, `n` times over. Of bools, whether the two differ.

    `prepend` and `append` are first joined to `x`. A scalar stands for one entry.
    """
    x, n = as_tensor(x), as_integer(n, "n", least=0)
    if not n:
        return x
    if not x.ndim:
        raise ShapeError("diff needs a tensor with at least one dim, not a scalar")
    axis = as_axis(axis, x.ndim)
    entry = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    parts = [wrap(part) for part in promoted(*(part for part in (prepend, x, append) if part is not None))]
    return _differences(
        concatenate([part if part.ndim else broadcast_to(part, entry) for part in parts], axis), n, axis
    )


@widening(floating=False, name="diff")
def _differences(x: Tensor, n: int, axis: int) -> Tensor:
    for _ in range(min(n, x.shape[axis])):
        later, earlier = (sliced(x, axis, range(first, first + x.shape[axis] - 1)) for first in (1, 0))
        x = later != earlier if x.dtype == dtypes.bool_ else later - earlier
    return x


def _above_diagonal(x: Tensor) -> Tensor:
    """How far each element of the last two dims lies above the main diagonal."""
    if x.ndim < 2:
        raise ShapeError(f"a triangle is taken of the last two dims, which shape {x.shape} lacks")
    return (positions(x, x.ndim - 1) - positions(x, x.ndim - 2)).astype(dtypes.int64)


@operator
def tril(x: Operand, k: int = 0) -> Tensor:
    """Zeros above the diagonal of the last two dims that is `k` above the main one."""
    x = as_tensor(x)
    return where(_above_diagonal(x) <= as_integer(k, "k"), x, x.dtype.type(0))


@operator
def triu(x: Operand, k: int = 0) -> Tensor:
    """Zeros below the diagonal of the last two dims that is `k` above the main one."""
    x = as_tensor(x)
    return where(_above_diagonal(x) >= as_integer(k, "k"), x, x.dtype.type(0))
