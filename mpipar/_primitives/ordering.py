"""Primitives that depend on the order of the elements along a dim."""

import bisect
import itertools

import numpy as np

from mpipar._base import dtypes
from mpipar._ir.primitive import Block, Primitive
from mpipar._sharding.crossing import Totals
from mpipar._sharding.layout import Shape, TensorType
from mpipar._sharding.rule import Rule, all_but, never


def _accumulator(x: np.ndarray) -> np.dtype:
    return dtypes.float64 if x.dtype in dtypes.FLOATS else x.dtype


def _sum_of(x: np.ndarray, axis: int, taken: slice) -> np.ndarray:
    return x[(*[slice(None)] * axis, taken)].sum(axis, _accumulator(x), keepdims=True)


def _block_sums(block: Block, x: np.ndarray, axis: int, ends: Shape) -> np.ndarray:
    first, origin = block.start[axis], block.operand_starts[0][axis]
    own = itertools.pairwise(ends[first : first + block.shape[axis] + 1])
    sums = [_sum_of(x, axis, slice(start - origin, stop - origin)) for start, stop in own]
    return np.concatenate(sums, axis).astype(block.op.type.dtype)


def _cumsum_rule(x: TensorType, axis: int, reverse: bool) -> Rule:
    factors = all_but(x.ndim)
    return Rule(x.shape, x.dtype, (factors,), factors, ((0,),), fits={axis: never}, crossing=Totals(axis, block_sums))


def _cumsum(block: Block, x: np.ndarray, *totals: np.ndarray, axis: int, reverse: bool, ends: Shape = ()) -> np.ndarray:
    sums = np.cumsum(np.flip(x, axis) if reverse else x, axis, _accumulator(x))
    if totals and x.size:
        before = bisect.bisect_right(ends, block.start[axis]) - 1
        after = bisect.bisect_left(ends, block.start[axis] + block.shape[axis])
        sums += _sum_of(totals[0], axis, slice(after, None) if reverse else slice(before))
    return (np.flip(sums, axis) if reverse else sums).astype(x.dtype, copy=False)


def _argsort_rule(x: TensorType, axis: int, descending: bool) -> Rule:
    return Rule(x.shape, dtypes.int64, (all_but(x.ndim, axis),), all_but(x.ndim, axis))


def _argsort(block: Block, x: np.ndarray, axis: int, descending: bool) -> np.ndarray:
    x = x.astype(dtypes.computing(x.dtype), copy=False)
    if descending:
        return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, "stable"), axis)
    return np.argsort(x, axis, "stable")


# The sums along `axis` from each of `ends` to the next.
block_sums = Primitive("block_sums", None, _block_sums, None)

# Running sums, from the end if `reverse`.
cumsum = Primitive(
    "cumsum",
    _cumsum_rule,
    _cumsum,
    lambda index, g, out, x, axis, reverse: cumsum(g, axis=axis, reverse=not reverse),
)

# Equal elements keep their order in both directions, and NaN counts as the largest.
argsort = Primitive("argsort", _argsort_rule, _argsort, None)
