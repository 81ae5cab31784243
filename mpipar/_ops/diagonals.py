"""Diagonals of matrices. They are looked up where they lie, so the matrix does not move."""

from typing import Any

from mpipar._base import dtypes
from mpipar._base.errors import ShapeError
from mpipar._ops.assembly import pad, positions
from mpipar._ops.operator import operator
from mpipar._ops.pointwise import clip, where
from mpipar._ops.shapes import moveaxis, reshaped, sliced
from mpipar._primitives.indexing import gather
from mpipar._tensor import creation
from mpipar._tensor.operands import Operand, as_integer, as_tensor
from mpipar._tensor.tensor import Tensor, read, wrap


@operator
def diagonal(x: Operand, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The elements whose index along `axis2` is `offset` more than along `axis1`, in a new last dim."""
    x, offset = as_tensor(x), as_integer(offset, "offset")
    if x.ndim < 2:
        raise ShapeError(f"a diagonal is taken of two dims, which shape {x.shape} lacks; diag makes a matrix")
    x = moveaxis(x, (axis1, axis2), (-2, -1))
    rows, last = range(max(-offset, 0), min(x.shape[-2], x.shape[-1] - offset)), x.ndim - 1
    if not rows:
        return reshaped(sliced(x, last - 1, range(0)), (*x.shape[:-2], 0))
    columns = clip(positions(x, last - 1).astype(dtypes.int64) + offset, 0, x.shape[-1] - 1)
    return sliced(reshaped(wrap(gather(read(x), read(columns), axis=last)), x.shape[:-1]), last - 1, rows)


@operator
def trace(x: Operand, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Tensor:
    """The sum of a `diagonal`."""
    return diagonal(x, offset, axis1, axis2).sum(-1, dtype)


@operator
def diag(x: Operand, k: int = 0) -> Tensor:
    """Of a matrix, the diagonal that is `k` above the main one. Of a vector, the square matrix with that diagonal."""
    x, k = as_tensor(x), as_integer(k, "k")
    if x.ndim == 2:
        return diagonal(x, k)
    if x.ndim != 1:
        raise ShapeError(f"diag takes a vector or a matrix, not shape {x.shape}; see diagonal")
    size = x.size + abs(k)
    column = reshaped(pad(x, (max(-k, 0), max(k, 0))), (size, 1))
    return where(positions(column, 0) == creation.arange(size) - k, column, x.dtype.type(0))
