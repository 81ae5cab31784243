"""Products in which consecutive groups of rows each have a matrix of their own.

Rows are [*batch, m, k], and the sizes of their groups [*batch, groups]. Matrices are [*own, groups, k, n], where `own`
are the last dims of `batch`: along the others they are shared. Rows after the last group belong to none.
"""

import math
from collections.abc import Iterator

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import IndexingError
from mpipar._ir.graph import Value
from mpipar._ir.primitive import Block, Kind, Op, Primitive
from mpipar._primitives.movement import transpose
from mpipar._primitives.summation import blocked_matmul
from mpipar._sharding.layout import Shape, TensorType, largest_block
from mpipar._sharding.rule import Rule

_LINEAR = (0,), (1,)


def _checked_sizes(block: Block, sizes: np.ndarray, rows: int) -> np.ndarray:
    counts = sizes.tolist()
    if min(counts, default=0) < 0:
        raise IndexingError(f"a group of grouped_matmul cannot have {min(counts)} rows; use sizes of at least 0")
    if sum(counts) > rows:
        raise IndexingError(
            f"the sizes of grouped_matmul add up to {sum(counts)}, but there are {rows} rows; use at most as many"
        )
    return sizes.astype(np.int64, copy=False)


# A vector of sizes as int64. It raises unless such groups fit into `rows`.
checked_sizes = Primitive(
    "checked_sizes",
    lambda sizes, rows: Rule(sizes.shape, dtypes.int64, ((None,),), (None,)),
    _checked_sizes,
    None,
    may_fail=True,
)


def _groups(sizes: np.ndarray, matrices: Shape, first_group: int, first_row: int) -> Iterator[tuple[tuple, tuple]]:
    """For each group that this rank has a matrix for: an index of its rows, and one of the matrix."""
    ends = np.cumsum(sizes, -1) - first_row
    starts, ends = (bounds.clip(0)[..., first_group : first_group + matrices[-3]] for bounds in (ends - sizes, ends))
    for index in map(tuple, np.argwhere(starts < ends)):
        yield (*index[:-1], slice(starts[index], ends[index])), index[2 - len(matrices) :]


def _dot_rule(x: TensorType, w: TensorType, sizes: TensorType) -> Rule:
    batch = tuple(range(x.ndim - 2))
    operands = (*batch, "m", "k"), (*batch[x.ndim + 1 - w.ndim :], "group", "k", "n"), (*batch, None)
    return Rule((*x.shape[:-1], w.shape[-1]), x.dtype, operands, (*batch, "m", "n"), _LINEAR)


def _dot(block: Block, x: np.ndarray, w: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    result = np.zeros(block.shape, x.dtype)
    for rows, matrix in _groups(sizes, w.shape, block.operand_starts[1][-3], block.start[-2]):
        result[rows] = blocked_matmul(x[rows], w[matrix])
    return result


def _outer_rule(x: TensorType, y: TensorType, sizes: TensorType, shape: Shape) -> Rule:
    batch = tuple(range(x.ndim - 2))
    operands = (*batch, "m", "k"), (*batch, "m", "n"), (*batch, None)
    return Rule(shape, x.dtype, operands, (*batch[x.ndim + 1 - len(shape) :], "group", "k", "n"), _LINEAR)


def _outer(block: Block, x: np.ndarray, y: np.ndarray, sizes: np.ndarray, shape: Shape) -> np.ndarray:
    result = np.zeros(block.shape, x.dtype)
    for rows, matrix in _groups(sizes, block.shape, block.start[-3], block.operand_starts[0][-2]):
        result[matrix] += blocked_matmul(x[rows].T, y[rows])
    return result


def _transposed(w: Value) -> Value:
    last = w.type.ndim - 1
    return transpose(w, axes=(*range(last - 1), last, last - 1))


def _dot_gradient(index: int, g: Value, _: Value, x: Value, w: Value, sizes: Value) -> Value:
    if index == 0:
        return grouped_dot(g, _transposed(w), sizes)
    return grouped_outer(x, g, sizes, shape=w.shape, hint=w.type.layout)


def _outer_gradient(index: int, g: Value, _: Value, x: Value, y: Value, sizes: Value, shape: Shape) -> Value:
    return grouped_dot(y, _transposed(g), sizes) if index == 0 else grouped_dot(x, g, sizes)


def _flops(op: Op) -> int:
    """As if every row were in one of this rank's groups."""
    rows, other = (largest_block(t.shape, t.layout) for t in op.operands[:2])
    return 2 * math.prod(rows) * other[-1]


# Each group of rows times its matrix, and zeros for the other rows. A cut of the groups leaves a pending sum.
grouped_dot = Primitive(
    "grouped_dot", _dot_rule, _dot, _dot_gradient, Kind.CONTRACTION, flops=_flops, takes_complex=False
)

# The gradient of the matrices, which have `shape`: for each group, its rows of x, transposed, times its rows of y.
grouped_outer = Primitive(
    "grouped_outer", _outer_rule, _outer, _outer_gradient, Kind.CONTRACTION, flops=_flops, takes_complex=False
)
