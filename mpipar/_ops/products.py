"""Matrix products."""

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import DTypeError, ShapeError
from mpipar._ir.graph import Value
from mpipar._ops.autocast import lowered
from mpipar._ops.operator import operator
from mpipar._primitives.contraction import dot
from mpipar._primitives.grouped import checked_sizes, grouped_dot
from mpipar._primitives.movement import reshape
from mpipar._tensor.operands import Operand, as_value, converted, for_arithmetic
from mpipar._tensor.tensor import Tensor, wrap

_ROWS, _INNER, _COLUMNS = 100, 101, 102


@operator
def matmul(x: Operand, y: Operand) -> Tensor:
    """`x @ y`, with NumPy's rules for vectors and batches. A cut contraction leaves a pending sum."""
    (a, b), dtype = for_arithmetic(*lowered(x, y))
    return wrap(converted(batched_dot(a, b), dtype))


@operator
def grouped_matmul(x: Operand, w: Operand, sizes: Operand) -> Tensor:
    """Consecutive groups of rows, each times a matrix of its own, as JAX's `ragged_dot`.

    Args:
        x: [rows, k].
        w: [groups, k, n]. If its groups are cut, the result is a pending sum.
        sizes: [groups], the rows in each. They are data, so new ones need no new trace. Rows after the last group give
            zeros.

    Raises:
        IndexingError: A size is negative, or they add up to more rows than there are.
    """
    ((a, b), dtype), counts = for_arithmetic(*lowered(x, w)), as_value(sizes)
    if (a.type.ndim, b.type.ndim) != (2, 3) or a.shape[1] != b.shape[1] or counts.shape != b.shape[:1]:
        raise ShapeError(
            "grouped_matmul takes x [rows, k], w [groups, k, n] and sizes [groups], "
            f"not {a.type}, {b.type} and {counts.type}"
        )
    if counts.dtype not in dtypes.INTEGERS:
        raise DTypeError(
            f"the sizes of groups must be integers, not {counts.dtype}; convert them with .astype(mp.int64)"
        )
    return wrap(converted(grouped_dot(a, b, checked_sizes(counts, rows=a.shape[0])), dtype))


def batched_dot(a: Value, b: Value, **params: np.dtype) -> Value:
    """`a @ b` as one call of the primitive `dot`, which also gets `params`."""
    if not a.shape or not b.shape or a.shape[-1] != b.shape[-2 if b.type.ndim > 1 else 0]:
        raise ShapeError(
            f"cannot multiply {a.type} by {b.type}: the columns of the first must be the rows of the second"
        )
    sizes = [dict(enumerate(value.shape[:-2][::-1])) for value in (a, b)]  # batch dims are labelled from the right
    batch: dict[int, int] = {}
    for label in reversed(range(max(map(len, sizes)))):
        found = {side.get(label, 1) for side in sizes} - {1}
        if len(found) > 1:
            raise ShapeError(f"cannot multiply {a.type} by {b.type}: their batch dims must be equal or 1")
        batch[label] = found.pop() if found else 1

    def labelled(value: Value, side: dict[int, int], matrix: tuple[int, ...]) -> tuple[Value, tuple[int, ...]]:
        """Without the batch dims along which it is broadcast."""
        labels = tuple(label for label in batch if side.get(label) == batch[label])
        shape = (*(batch[label] for label in labels), *value.shape[-len(matrix) :])
        return value if shape == value.shape else reshape(value, shape=shape), labels + matrix

    rows, columns = (_ROWS,) * (a.type.ndim > 1), (_COLUMNS,) * (b.type.ndim > 1)
    (a, left), (b, right) = labelled(a, sizes[0], (*rows, _INNER)), labelled(b, sizes[1], (_INNER, *columns))
    return dot(a, b, left=left, right=right, out=(*batch, *rows, *columns), **params)
