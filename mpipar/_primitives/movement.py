"""Primitives that make, rearrange or select elements without arithmetic."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from mpipar._ir.graph import Value, constant
from mpipar._ir.primitive import Block, Kind, Op, Primitive
from mpipar._ir.structural import if_same_type
from mpipar._sharding.crossing import Copies, Halos, Piece, Reach, Regrouping
from mpipar._sharding.layout import Shape, TensorType, edges
from mpipar._sharding.rule import Factor, Rule, all_but, broadcast_factors, never
from mpipar._sharding.spans import entries_within

_LINEAR = ((0,),)
Fits = dict[Factor, Callable[[Shape], bool]]
Ranges = tuple[range, ...]


def _iota(block: Block, shape: Shape, axis: int, dtype: np.dtype) -> np.ndarray:
    return np.arange(block.start[axis], block.start[axis] + block.shape[axis], dtype=dtype).reshape(block.shape)


# The global index along `axis`; the other dims of `shape` are 1. It is called with a hint, which is its layout.
iota = Primitive(
    "iota",
    lambda shape, axis, dtype: Rule(shape, dtype, (), tuple(d if d == axis else None for d in range(len(shape)))),
    _iota,
    None,
    Kind.ELEMENTWISE,
    expression=lambda op: "{index}",
)

# Like every gradient, this one is summed down to the operand's shape by the backward pass.
broadcast = Primitive(
    "broadcast",
    lambda x, shape: Rule(shape, x.dtype, (broadcast_factors(x.shape, shape),), all_but(len(shape)), _LINEAR),
    lambda block, x, shape: np.broadcast_to(x, block.shape),
    lambda index, g, out, x, shape: g,
    Kind.ELEMENTWISE,
    expression=lambda op: "{0}",
    simplify=if_same_type,
)

transpose = Primitive(
    "transpose",
    lambda x, axes: Rule(tuple(x.shape[axis] for axis in axes), x.dtype, (all_but(x.ndim),), axes, _LINEAR),
    lambda block, x, axes: x.transpose(axes),
    lambda index, g, out, x, axes: transpose(g, axes=tuple(axes.index(dim) for dim in range(len(axes)))),
    Kind.PERMUTATION,
    simplify=lambda op, x: x if op.params["axes"] == tuple(range(op.type.ndim)) else None,
    view=lambda block, shape, strides, axes: (0, tuple(strides[axis] for axis in axes)),
)


def _groups(old: Shape, new: Shape) -> Iterator[tuple[range, range]]:
    """The shortest runs of dims of two shapes that hold the same elements. Unmatched dims of size 1 are skipped."""
    i = j = 0
    while i < len(old) and j < len(new):
        if (old[i] == 1) != (new[j] == 1):
            i, j = i + (old[i] == 1), j + (new[j] == 1)
            continue
        stop_i, stop_j = i + 1, j + 1
        while (left := math.prod(old[i:stop_i])) != (right := math.prod(new[j:stop_j])):
            stop_i, stop_j = stop_i + (left < right), stop_j + (right < left)
        yield range(i, stop_i), range(j, stop_j)
        i, j = stop_i, stop_j


def _reshape_rule(x: TensorType, shape: Shape) -> Rule:
    """The first dims of each group share a factor. Unless their blocks hold the same elements, it is cut anew."""

    def coincide(old: int, new: int) -> Callable[[Shape], bool]:
        return lambda counts: np.array_equal(edges(old, counts) * new, edges(new, counts) * old)

    operand: list[Factor | None] = [None] * x.ndim
    result: list[Factor | None] = [None] * len(shape)
    fits: Fits = {}
    groups = [*_groups(x.shape, shape)] if x.size else []
    for old, new in groups:
        operand[old[0]] = result[new[0]] = old[0]
        fits[old[0]] = coincide(x.shape[old[0]], shape[new[0]])
    merged = tuple(math.prod(x.shape[dim] for dim in old) for old, _ in groups)
    crossing = Regrouping(merged, tuple(old[0] for old, _ in groups), tuple(new[0] for _, new in groups))
    return Rule(shape, x.dtype, (tuple(operand),), tuple(result), _LINEAR, fits=fits, crossing=crossing)


def _reshape_view(block: Block, held: Shape, strides: Shape, shape: Shape) -> tuple[int, Shape] | None:
    result = [0] * len(block.shape)
    for old, new in _groups(held, block.shape) if 0 not in held else ():
        long = [dim for dim in old if held[dim] > 1]
        if any(strides[outer] != strides[inner] * held[inner] for outer, inner in zip(long, long[1:])):
            return None
        step = strides[long[-1]] if long else 0
        for dim in reversed(new):
            result[dim], step = step, step * block.shape[dim]
    return 0, tuple(result)


def _undone_reshape(op: Op, x: Value) -> Value | None:
    is_undone = x.op is not None and x.op.kind is Kind.RESHAPE and x.op.operands[0] is op.type
    return x.inputs[0] if is_undone else if_same_type(op, x)


reshape = Primitive(
    "reshape",
    _reshape_rule,
    lambda block, x, shape: x.reshape(block.shape),
    lambda index, g, out, x, shape: reshape(g, shape=x.shape),
    Kind.RESHAPE,
    view=_reshape_view,
    simplify=_undone_reshape,
)


def aligned_blocks(shape: Shape, ranges: Ranges) -> Fits:
    """A slice sends nothing if each block of the slice lies within the same rank's block of the whole."""

    def within(size: int, taken: range) -> Callable[[Shape], bool]:
        def fits(counts: Shape) -> bool:
            whole, part = edges(size, counts), edges(len(taken), counts)
            first, last = taken.start + part[:-1] * taken.step, taken.start + (part[1:] - 1) * taken.step
            inside = (whole[:-1] <= np.minimum(first, last)) & (np.maximum(first, last) < whole[1:])
            return bool((inside | (part[:-1] == part[1:])).all())

        return fits

    return {dim: within(size, taken) for dim, (size, taken) in enumerate(zip(shape, ranges)) if taken != range(size)}


def _local(ranges: Ranges, part_start: Shape, part_shape: Shape, whole_start: Shape) -> tuple[slice, ...]:
    """Where a block of the slice lies in the block of the whole."""
    slices = []
    for taken, start, size, origin in zip(ranges, part_start, part_shape, whole_start):
        first = taken[start] - origin if size else 0
        stop = first + size * taken.step
        slices.append(slice(first, stop if stop >= 0 else None, taken.step) if size else slice(0, 0, 1))
    return tuple(slices)


def _slice_view(block: Block, shape: Shape, strides: Shape, ranges: Ranges) -> tuple[int, Shape]:
    slices = _local(ranges, block.start, block.shape, block.operand_starts[0])
    return sum(s.start * step for s, step in zip(slices, strides)), tuple(s.step * n for s, n in zip(slices, strides))


def _embed(block: Block, x: np.ndarray, ranges: Ranges, shape: Shape) -> np.ndarray:
    result = np.zeros(block.shape, x.dtype)
    result[_local(ranges, block.operand_starts[0], x.shape, block.start)] = x
    return result


def _slice_rule(x: TensorType, ranges: Ranges) -> Rule:
    shape = tuple(map(len, ranges))
    return _piece_rule(x, shape, aligned_blocks(x.shape, ranges), Piece(0, ranges, tuple(map(range, shape))))


def _embed_rule(x: TensorType, ranges: Ranges, shape: Shape) -> Rule:
    return _piece_rule(x, shape, aligned_blocks(shape, ranges), Piece(0, tuple(map(range, x.shape)), ranges))


def _piece_rule(x: TensorType, shape: Shape, fits: Fits, piece: Piece) -> Rule:
    return Rule(shape, x.dtype, (all_but(x.ndim),), all_but(x.ndim), _LINEAR, fits=fits, crossing=Copies((piece,)))


# x[ranges], and its transpose: x at `ranges` of an array of zeros.
slice_ = Primitive(
    "slice",
    _slice_rule,
    lambda block, x, ranges: x[_local(ranges, block.start, block.shape, block.operand_starts[0])],
    lambda index, g, out, x, ranges: embed(g, ranges=ranges, shape=x.shape, hint=x.type.layout),
    view=_slice_view,
    simplify=lambda op, x: if_same_type(op, x) if op.params["ranges"] == tuple(map(range, x.shape)) else None,
)
embed = Primitive(
    "embed",
    _embed_rule,
    _embed,
    lambda index, g, out, x, ranges, shape: slice_(g, ranges=ranges),
)


def overlap(block: Block, shape: Shape) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """Where a block of `shape`, the first operand of an `embed` or a `replace`, meets the block of the result.

    Gives an index into each of the two.
    """
    ranges, firsts, sizes = block.op.params["ranges"], [], []
    for taken, start, size, low, length in zip(ranges, block.operand_starts[0], shape, block.start, block.shape):
        held = taken[start : start + size]
        near, far = (low, low + length) if held.step > 0 else (low + length - 1, low - 1)
        first, stop = (min(len(range(held.start, bound, held.step)), size) for bound in (near, far))
        firsts.append(first)
        sizes.append(stop - first)
    starts = tuple(start + first for start, first in zip(block.operand_starts[0], firsts))
    return tuple(slice(at, at + n, 1) for at, n in zip(firsts, sizes)), _local(
        ranges, starts, tuple(sizes), block.start
    )


def _replace_rule(x: TensorType, base: TensorType, ranges: Ranges, whole: Shape) -> Rule:
    def reach(size: int, taken: range) -> Reach:
        return lambda counts: entries_within(taken, edges(size, counts)[:-1], edges(size, counts)[1:])

    factors, fits = all_but(base.ndim), aligned_blocks(base.shape, ranges)
    fits = {dim: test for dim, test in fits.items() if dim not in whole}
    halos = Halos({(0, dim): reach(size, taken) for dim, (size, taken) in enumerate(zip(base.shape, ranges))})
    operands = all_but(x.ndim, *whole), factors
    return Rule(base.shape, base.dtype, operands, factors, ((0, 1),), fits=fits, crossing=halos)


def _replace(block: Block, x: np.ndarray, base: np.ndarray, **_: Any) -> np.ndarray:
    (source, target), result = overlap(block, x.shape), base.copy()
    result[target] = x[source]
    return result


def zeros_like(x: Value, dtype: np.dtype) -> Value:
    """With the same shape and cuts."""
    return broadcast(constant(0, dtype), shape=x.shape, hint=x.type.layout.settled)


def _replace_gradient(index: int, g: Value, out: Value, x: Value, base: Value, ranges: Ranges, whole: Shape) -> Value:
    if index == 0:
        return slice_(g, ranges=ranges)
    return replace(zeros_like(x, g.dtype), g, ranges=ranges, whole=whole)


# `base` with x at `ranges`. Along the dims in `whole` each rank has all of x, and takes what falls into its block.
replace = Primitive("replace", _replace_rule, _replace, _replace_gradient)


def along(shape: Shape, axis: int, taken: range) -> Ranges:
    """Ranges that take `taken` of one dim and all of the others."""
    return tuple(taken if dim == axis else range(size) for dim, size in enumerate(shape))


def _concatenate_rule(*types: TensorType, axis: int) -> Rule:
    first, factors = types[0], all_but(types[0].ndim)
    shape = (*first.shape[:axis], sum(t.shape[axis] for t in types), *first.shape[axis + 1 :])
    ends = itertools.pairwise(itertools.accumulate((t.shape[axis] for t in types), initial=0))
    targets = [along(shape, axis, range(start, stop)) for start, stop in ends]
    copies = Copies(tuple(Piece(at, tuple(map(range, t.shape)), targets[at]) for at, t in enumerate(types)))
    linear = (tuple(range(len(types))),)
    return Rule(shape, first.dtype, (factors,) * len(types), factors, linear, fits={axis: never}, crossing=copies)


def _concatenate_gradient(index: int, g: Value, out: Value, *operands: Value, axis: int) -> Value:
    start = sum(x.shape[axis] for x in operands[:index])
    return slice_(g, ranges=along(g.shape, axis, range(start, start + operands[index].shape[axis])))


def _concatenate(block: Block, *arrays: np.ndarray, axis: int) -> Any:
    return np.concatenate(arrays, axis)


concatenate = Primitive("concatenate", _concatenate_rule, _concatenate, _concatenate_gradient)
