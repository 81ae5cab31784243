"""Primitives that read or write elements at positions which are themselves data."""

import math

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import IndexingError
from mpipar._ir.graph import Value, constant
from mpipar._ir.primitive import Block, Op, Primitive
from mpipar._primitives.elementwise import cast, divide, equal, maximum, multiply, pointwise_rule, where
from mpipar._primitives.movement import broadcast, iota, reshape, zeros_like
from mpipar._primitives.summation import LONGEST_RUN
from mpipar._sharding.layout import Shape, TensorType
from mpipar._sharding.rule import Factors, Rule, all_but, broadcast_factors

_TABLE = "table"


def _in_range(block: Block, index: np.ndarray, size: int, wraps: bool) -> np.ndarray:
    if index.size:
        low, high, least = int(index.min()), int(index.max()), -size if wraps else 0
        if high >= size or low < least:
            wrong = high if high >= size else low
            raise IndexingError(f"index {wrong} is out of range for a dim of size {size}; use {least} to {size - 1}")
        if low < 0:
            return np.where(index < 0, index.astype(np.int64) + size, index)
    return index.astype(np.int64, copy=False)


# Indices as int64 from 0 to size - 1; negative ones count from the end if `wraps`. Any other raises.
in_range = Primitive(
    "in_range", lambda x, size, wraps: pointwise_rule("index", (x,), dtypes.int64), _in_range, None, may_fail=True
)


def _table_factors(table: Shape, picked: Shape, axis: int) -> Factors:
    return tuple(_TABLE if dim == axis else factor for dim, factor in enumerate(broadcast_factors(table, picked)))


def _gather_rule(table: TensorType, index: TensorType, axis: int) -> Rule:
    shape = np.broadcast_shapes((*table.shape[:axis], 1, *table.shape[axis + 1 :]), index.shape)
    operands = _table_factors(table.shape, shape, axis), broadcast_factors(index.shape, shape)
    return Rule(shape, table.dtype, operands, all_but(len(shape)), ((0,),))


def _positions(table: Shape, index: np.ndarray, axis: int) -> tuple[np.ndarray, ...]:
    """An advanced index that picks `index` along `axis`, and the matching element along the other dims."""
    open_grid = np.ix_(*(range(1 if dim == axis else size) for dim, size in enumerate(table)))
    return (*open_grid[:axis], index, *open_grid[axis + 1 :])


def _gather(block: Block, table: np.ndarray, index: np.ndarray, axis: int) -> np.ndarray:
    if not table.size or 0 in block.shape:
        return np.zeros(block.shape, table.dtype)
    index = index - block.operand_starts[0][axis]
    held = (index >= 0) & (index < table.shape[axis])
    picked = table[_positions(table.shape, index * held, axis)]
    return picked if held.all() else np.where(held, picked, np.zeros((), table.dtype))


def _scatter_rule(updates: TensorType, index: TensorType, axis: int, shape: Shape, kind: str) -> Rule:
    operands = all_but(updates.ndim), broadcast_factors(index.shape, updates.shape)
    linear = ((0,),) if kind == "sum" else ()
    return Rule(shape, updates.dtype, operands, _table_factors(shape, updates.shape, axis), linear, kind)


def sums_in_float64(op: Op, table: Shape, updates: Shape) -> bool:
    """Whether so many of a scatter's updates could land on one element that a float32 sum of them would drift."""
    lines = math.prod(size for dim, size in enumerate(table) if dim != op.params["axis"])
    is_single = dtypes.computing(op.type.dtype) in (dtypes.float32, dtypes.complex64)
    return is_single and math.prod(updates) > LONGEST_RUN * lines


def _scatter(block: Block, updates: np.ndarray, index: np.ndarray, axis: int, shape: Shape, kind: str) -> np.ndarray:
    wide = dtypes.computing(updates.dtype)
    if sums_in_float64(block.op, block.shape, updates.shape):
        wide = dtypes.promote([wide, dtypes.float64])
    table = np.zeros(block.shape, wide)
    if kind != "sum":
        table[...] = dtypes.extreme(wide, highest=kind == "min")
    if table.size and updates.size:
        index = index - block.start[axis]
        held = np.broadcast_to((index >= 0) & (index < table.shape[axis]), updates.shape)
        flat = np.ravel_multi_index(_positions(table.shape, index, axis), table.shape, mode="clip")
        combine = {"sum": np.add, "max": np.maximum, "min": np.minimum}[kind]
        combine.at(table.reshape(-1), np.broadcast_to(flat, updates.shape)[held], updates[held].astype(wide))
    return table.astype(updates.dtype, copy=False)


# NumPy's take_along_axis, with broadcasting. A rank that lacks a row gives zeros, so a cut table leaves a pending sum.
gather = Primitive(
    "gather",
    _gather_rule,
    _gather,
    lambda _, g, out, table, index, axis: scatter(
        g, index, axis=axis, shape=table.shape, kind="sum", hint=table.type.layout
    ),
)


def _scatter_gradient(
    _: int, g: Value, out: Value, updates: Value, index: Value, axis: int, shape: Shape, kind: str
) -> Value:
    if kind == "sum":
        return broadcast(gather(g, index, axis=axis), shape=updates.shape)
    wins = equal(updates, gather(out, index, axis=axis))  # ties share the gradient equally
    winners = where(wins, constant(1, dtypes.computing(g.dtype)), 0)
    count = scatter(winners, index, axis=axis, shape=shape, kind="sum", hint=out.type.layout)
    share = divide(winners, maximum(gather(count, index, axis=axis), 1))
    return multiply(gather(g, index, axis=axis), cast(share, dtype=g.dtype))


# The transpose of gather: the "sum" of the updates that land on each element, or their "max" or "min".
scatter = Primitive("scatter", _scatter_rule, _scatter, _scatter_gradient)


def _put_rule(updates: TensorType, index: TensorType, table: TensorType, axis: int) -> Rule:
    factors = all_but(table.ndim)
    return Rule(table.shape, table.dtype, (all_but(table.ndim, axis), (None,), factors), factors, ((0, 2),))


def _put(block: Block, updates: np.ndarray, index: np.ndarray, table: np.ndarray, axis: int) -> np.ndarray:
    rows, from_end = np.unique(index[::-1] - block.start[axis], return_index=True)
    is_held, result = (rows >= 0) & (rows < table.shape[axis]), table.copy()
    result.swapaxes(0, axis)[rows[is_held]] = updates.swapaxes(0, axis)[::-1][from_end[is_held]]
    return result


def _put_gradient(position: int, g: Value, out: Value, updates: Value, index: Value, table: Value, axis: int) -> Value:
    if position:
        return put(zeros_like(updates, g.dtype), index, g, axis=axis)
    line = tuple(size if dim == axis else 1 for dim, size in enumerate(updates.shape))
    turn = iota(shape=index.shape, axis=0, dtype=dtypes.int64, hint=index.type.layout)
    latest = scatter(turn, index, axis=0, shape=(table.shape[axis],), kind="max")
    is_last = reshape(equal(gather(latest, index, axis=0), turn), shape=line)
    return where(is_last, gather(g, reshape(index, shape=line), axis=axis), 0)


# The table, whose entries along `axis` at a vector of indices are the updates. Where an index repeats, the last wins.
put = Primitive("put", _put_rule, _put, _put_gradient)
