"""NumPy's shorthands for joining tensors, parting them, and adding or removing entries."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mpipar._base.errors import ArgumentError, IndexingError, ShapeError
from mpipar._ops.arguments import in_common_dtype
from mpipar._ops.assembly import split, tile
from mpipar._ops.indexing import take
from mpipar._ops.operator import operator
from mpipar._ops.pointwise import astype
from mpipar._ops.shapes import broadcast_to, concatenate, in_one_dim, moveaxis, reshaped, sliced, with_dims
from mpipar._primitives.movement import along
from mpipar._primitives.pieces import assemble
from mpipar._sharding.crossing import Piece
from mpipar._tensor import creation
from mpipar._tensor.operands import Operand, as_axis, as_integer, as_shape, as_tensor, is_several
from mpipar._tensor.tensor import Tensor, read, wrap

_MOST_PIECES = 64
"""Up to this many pieces are joined one by one, which keeps a cut. More would make too large a graph."""


def _each(function: Callable[[Tensor], Tensor], tensors: Sequence[Operand]) -> Any:
    results = tuple(function(as_tensor(x)) for x in tensors)
    return results[0] if len(results) == 1 else results


@operator
def atleast_1d(*tensors: Operand) -> Any:
    """A scalar as a vector, and any other tensor as it is. Several give a tuple."""
    return _each(lambda x: with_dims(x, 1), tensors)


@operator
def atleast_2d(*tensors: Operand) -> Any:
    """A scalar or a vector as one row, and any other tensor as it is. Several give a tuple."""
    return _each(lambda x: with_dims(x, 2), tensors)


@operator
def atleast_3d(*tensors: Operand) -> Any:
    """`atleast_2d`, and then a matrix gets a last dim of size 1."""
    return _each(lambda x: x if x.ndim > 2 else reshaped(x, (*with_dims(x, 2).shape, 1)), tensors)


def _parts(tensors: Sequence[Operand]) -> list[Tensor]:
    if not len(tensors):
        raise ShapeError("at least one tensor is needed to join")
    return in_common_dtype(*tensors)


@operator
def vstack(tensors: Sequence[Operand]) -> Tensor:
    """The tensors joined along their first dim. A vector is a row."""
    return concatenate([with_dims(x, 2) for x in _parts(tensors)], 0)


@operator
def hstack(tensors: Sequence[Operand]) -> Tensor:
    """The tensors joined along their second dim, or vectors end to end."""
    parts = [with_dims(x, 1) for x in _parts(tensors)]
    return concatenate(parts, min(parts[0].ndim - 1, 1))


@operator
def dstack(tensors: Sequence[Operand]) -> Tensor:
    """The tensors joined along their third dim, after `atleast_3d`."""
    return concatenate([atleast_3d(x) for x in _parts(tensors)], 2)


@operator
def column_stack(tensors: Sequence[Operand]) -> Tensor:
    """The tensors joined along their second dim. A vector is a column."""
    return concatenate([x if x.ndim > 1 else reshaped(x, (x.size, 1)) for x in _parts(tensors)], 1)


@operator
def block(tensors: Any) -> Tensor:
    """One tensor from nested lists of them. The innermost lists join along the last dim, the next along that before."""
    leaves: list[Operand] = []
    depth = _depth(tensors, leaves)
    parts = in_common_dtype(*leaves)
    ndim, remaining = max(depth, *(x.ndim for x in parts)), iter(parts)

    def joined(nested: Any, level: int) -> Tensor:
        return (
            concatenate([joined(x, level - 1) for x in nested], -level) if level else with_dims(next(remaining), ndim)
        )

    return joined(tensors, depth)


def _depth(nested: Any, leaves: list[Operand]) -> int:
    """How deep the lists are nested. What they hold is added to `leaves`."""
    if not isinstance(nested, list | tuple):
        leaves.append(nested)
        return 0
    depths = {_depth(x, leaves) for x in nested}
    if len(depths) != 1 or isinstance(nested, tuple):
        raise ArgumentError("block takes lists, not tuples, that are all nested equally deep and are not empty")
    return depths.pop() + 1


@operator
def append(x: Operand, values: Operand, axis: int | None = None) -> Tensor:
    """`values` joined to the end of `x` along `axis`, or both flattened."""
    parts = in_common_dtype(x, values)
    return concatenate([*map(in_one_dim, parts)]) if axis is None else concatenate(parts, axis)


def _along(x: Operand, axis: int | None) -> tuple[Tensor, int]:
    x = as_tensor(x)
    return (in_one_dim(x), 0) if axis is None else (x, as_axis(axis, x.ndim))


def _places(obj: Any, size: int, last: int) -> np.ndarray:
    """What a slice, a mask or integers name in a dim of this size, counted from the front and up to `last`."""
    places = np.arange(*obj.indices(size)) if isinstance(obj, slice) else np.asarray(obj)
    if places.dtype == bool and places.ndim == 1 and len(places) in (size, last + 1):
        return np.flatnonzero(places)
    if places.size and places.dtype.kind not in "iu":
        raise IndexingError(f"places are a slice, integers or a mask of {size} bools, not {places.size} {places.dtype}")
    places = places.astype(np.int64)
    if (wrong := places[(places < -size) | (places > last)]).size:
        raise IndexingError(f"index {wrong[0]} is out of range for a dim of size {size}; use {-size} to {last}")
    return np.where(places < 0, places + size, places)


def _runs(parts: list[Tensor], axis: int, starts: np.ndarray, stops: np.ndarray) -> Tensor:
    """Runs of the entries of one or two tensors, which are counted as if joined. No run reaches over both."""
    x, starts, lengths = parts[0], starts[stops > starts], (stops - starts)[stops > starts]
    targets, total = np.cumsum(lengths) - lengths, int(lengths.sum())
    if len(starts) > _MOST_PIECES or not total or not x.size:
        return take(concatenate(parts, axis), np.arange(total) + np.repeat(starts - targets, lengths), axis)
    shape, pieces = (*x.shape[:axis], total, *x.shape[axis + 1 :]), []
    for start, target, length in zip(starts.tolist(), targets.tolist(), lengths.tolist()):
        part, start = (0, start) if start < x.shape[axis] else (1, start - x.shape[axis])
        pieces.append(Piece(part, *(along(shape, axis, range(first, first + length)) for first in (start, target))))
    return wrap(assemble(*map(read, parts), pieces=tuple(pieces), shape=shape))


@operator
def delete(x: Operand, obj: Any, axis: int | None = None) -> Tensor:
    """`x`, or the flattened tensor, without the entries `obj`: a slice, integers or a mask. Under `jit`, no tensor."""
    x, axis = _along(x, axis)
    size = x.shape[axis]
    gone = np.unique(_places(obj, size, size - 1))
    return _runs([x], axis, np.append(0, gone + 1), np.append(gone, size))


@operator
def insert(x: Operand, obj: Any, values: Operand, axis: int | None = None) -> Tensor:
    """`x`, or the flattened tensor, with `values` before the entries `obj`, which are given as for `delete`."""
    x, axis = _along(x, axis)
    size, values = x.shape[axis], with_dims(astype(values, x.dtype), x.ndim)
    places = _places(obj, size, size)
    if places.ndim > 1:
        raise ShapeError(f"insert takes one place or a vector of them, not an array of shape {places.shape}")
    values = values if places.ndim else moveaxis(values, 0, axis)
    count = values.shape[axis] if places.size == 1 else places.size
    values = broadcast_to(values, (*x.shape[:axis], count, *x.shape[axis + 1 :]))
    if places.size == 1:
        at = places.item()
        return _runs([x, values], axis, np.array([0, size, at]), np.array([at, size + count, size]))
    order = np.argsort(places, kind="stable")
    starts, stops = np.zeros((2, 2 * count + 1), np.int64)  # old runs and new entries take turns
    starts[::2], stops[::2] = np.append(0, places[order]), np.append(places[order], size)
    starts[1::2], stops[1::2] = size + order, size + order + 1
    return _runs([x, values], axis, starts, stops)


@operator
def resize(x: Operand, new_shape: Any) -> Tensor:
    """The elements of `x` in order, again and again until they fill `new_shape`. Zeros if `x` has none."""
    x, shape = in_one_dim(x), as_shape(new_shape)
    size = math.prod(shape)
    if not x.size or not size:
        return creation.zeros(shape, x.dtype)
    times = -(-size // x.size)
    copies = tile(x, times) if times > _MOST_PIECES else concatenate([x] * times)
    return reshaped(sliced(copies, 0, range(size)), shape)


@operator
def array_split(x: Operand, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """`split`, but a number of parts need not divide the dim: the first parts are then one entry longer."""
    x = as_tensor(x)
    if is_several(indices_or_sections):
        return split(x, indices_or_sections, axis)
    parts = as_integer(indices_or_sections, "the number of sections", least=1)
    length, longer = divmod(x.shape[as_axis(axis, x.ndim)], parts)
    return split(x, [part * length + min(part, longer) for part in range(1, parts)], axis)


@operator
def unstack(x: Operand, axis: int = 0) -> tuple[Tensor, ...]:
    """The entries along `axis`, each without that dim: the inverse of `stack`."""
    return tuple(moveaxis(x, axis, 0))
