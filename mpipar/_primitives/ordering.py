"""Primitives that depend on the order of the elements along a dim."""

import bisect
import itertools

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import DTypeError
from mpipar._ir.primitive import Block, Primitive
from mpipar._sharding.crossing import Totals
from mpipar._sharding.layout import Shape, TensorType
from mpipar._sharding.rule import Result, Rule, all_but, never


def _accumulator(x: np.ndarray) -> np.dtype:
    return dtypes.promote([x.dtype, dtypes.float64]) if x.dtype in dtypes.INEXACT else x.dtype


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


def _sort_rule(*types: TensorType, axis: int, descending: bool, keys: int) -> Rule:
    if any(t.dtype in dtypes.COMPLEX for t in types[:keys]):
        raise DTypeError("complex numbers have no order; sort by .real or abs() of them")
    shape, factors = types[0].shape, all_but(types[0].ndim, axis)
    operands = tuple(
        tuple(f if size == full else None for f, size, full in zip(factors, t.shape, shape)) for t in types
    )
    return Rule(
        shape, types[0].dtype, operands, factors, further=tuple(Result(shape, t.dtype, factors) for t in types[1:])
    )


def _sort(block: Block, *arrays: np.ndarray, axis: int, descending: bool, keys: int) -> list[np.ndarray]:
    first, arrays = arrays[0].astype(dtypes.computing(arrays[0].dtype), copy=False), np.broadcast_arrays(*arrays)
    if len(arrays) == 1:
        has_two_zeros = first.dtype.kind == "f" and np.signbit(first[first == 0]).any()  # else no one could tell
        if has_two_zeros and descending:
            first = np.flip(first, axis)
        ascending = np.sort(first, axis, "stable" if has_two_zeros else None).astype(arrays[0].dtype, copy=False)
        return [np.flip(ascending, axis) if descending else ascending]
    ties = None if keys == 1 else np.moveaxis(~arrays[1] if descending else arrays[1], axis, -1)
    order = np.moveaxis(_order(np.moveaxis(first, axis, -1), ties), -1, axis)
    return [np.take_along_axis(x, np.flip(order, axis) if descending else order, axis) for x in arrays]


def _order(keys: np.ndarray, ties: np.ndarray | None) -> np.ndarray:
    """Along the last dim. NumPy's unstable sort is vectorised, so only runs of equal keys go through its stable one."""
    order = np.argsort(keys)
    if ties is not None:
        ordered, repeats = np.take_along_axis(keys, order, -1), np.zeros(keys.shape, bool)
        repeats[..., 1:] = (ordered[..., 1:] == ordered[..., :-1]) | (ordered[..., :-1] != ordered[..., :-1])
        *lines, _ = tied = np.nonzero(repeats | np.roll(repeats, -1, -1))
        order[tied] = order[tied][np.lexsort([ties[(*lines, order[tied])], np.cumsum(~repeats[tied])])]
    return order


# The sums along `axis` from each of `ends` to the next.
block_sums = Primitive("block_sums", None, _block_sums, None)

# Running sums, from the end if `reverse`.
cumsum = Primitive(
    "cumsum",
    _cumsum_rule,
    _cumsum,
    lambda index, g, out, x, axis, reverse: cumsum(g, axis=axis, reverse=not reverse),
)

# All operands in the order of the first, in which NaN is the largest. The others broadcast to it. With 2 `keys`, the
# second operand holds integers that break ties, ascending in both directions.
sort = Primitive("sort", _sort_rule, _sort, None, has_several_results=True)
