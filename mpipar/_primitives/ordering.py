"""Primitives that depend on the order of the elements along a dim, which must therefore be whole."""

import numpy as np

from mpipar._base import dtypes
from mpipar._ir.primitive import Block, Primitive
from mpipar._sharding.layout import TensorType
from mpipar._sharding.rule import Rule, all_but


def _rule(x: TensorType, axis: int, dtype: np.dtype, linear: bool) -> Rule:
    factors = all_but(x.ndim, axis)
    return Rule(x.shape, dtype, (factors,), factors, ((0,),) if linear else ())


def _cumsum(block: Block, x: np.ndarray, axis: int, reverse: bool) -> np.ndarray:
    sums = np.cumsum(np.flip(x, axis) if reverse else x, axis, dtypes.float64 if x.dtype in dtypes.FLOATS else x.dtype)
    return (np.flip(sums, axis) if reverse else sums).astype(x.dtype, copy=False)


def _argsort(block: Block, x: np.ndarray, axis: int, descending: bool) -> np.ndarray:
    x = x.astype(dtypes.computing(x.dtype), copy=False)
    if descending:
        return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, "stable"), axis)
    return np.argsort(x, axis, "stable")


# Running sums, from the end if `reverse`.
cumsum = Primitive(
    "cumsum",
    lambda x, axis, reverse: _rule(x, axis, x.dtype, linear=True),
    _cumsum,
    lambda index, g, out, x, axis, reverse: cumsum(g, axis=axis, reverse=not reverse),
)

# Equal elements keep their order in both directions, and NaN counts as the largest.
argsort = Primitive("argsort", lambda x, axis, descending: _rule(x, axis, dtypes.int64, linear=False), _argsort, None)
