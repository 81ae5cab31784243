"""Coordinates on a grid, and tensors that broadcast against each other."""

import math
from typing import Any

from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError
from mpipar._ops.arguments import as_vector
from mpipar._ops.indexing import as_indices, checked
from mpipar._ops.operator import operator
from mpipar._ops.shapes import broadcast_to, in_one_dim, reshaped
from mpipar._tensor.operands import Operand, as_shape, as_tensor, broadcast_shape
from mpipar._tensor.registry import OPERATORS
from mpipar._tensor.tensor import Tensor


def as_line(vector: Tensor, axis: int, ndim: int) -> Tensor:
    """A vector along one of `ndim` dims."""
    return reshaped(vector, tuple(vector.size if dim == axis else 1 for dim in range(ndim)))


@operator
def broadcast_arrays(*tensors: Operand) -> tuple[Tensor, ...]:
    """Each tensor repeated to the shape to which they all broadcast."""
    parts = [as_tensor(x) for x in tensors]
    shape = broadcast_shape("tensors", *(x.shape for x in parts))
    return tuple(broadcast_to(x, shape) for x in parts)


@operator
def meshgrid(*vectors: Operand, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Tensor, ...]:
    """The coordinates of every point of a grid, from those along each dim. Each result is cut as its vector is.

    Args:
        vectors: The coordinates along each dim.
        copy: Has no effect.
        sparse: Whether each result keeps size 1 along the dims of the others.
        indexing: With `"ij"` each vector runs along the dim of its place. `"xy"` exchanges the first two.
    """
    if indexing not in ("xy", "ij"):
        raise ArgumentError(f"meshgrid's indexing is 'xy' or 'ij', not {indexing!r}")
    dims = list(range(len(vectors)))
    if indexing == "xy":
        dims[:2] = reversed(dims[:2])
    lines = tuple(as_line(in_one_dim(x), dim, len(dims)) for x, dim in zip(vectors, dims))
    return lines if sparse else broadcast_arrays(*lines)


@operator
def ix_(*vectors: Operand) -> tuple[Tensor, ...]:
    """The key that selects every combination of these indices, a vector for each dim. A mask is for eager calls."""
    lines = []
    for dim, given in enumerate(vectors):
        x = as_vector(as_tensor(given), "each argument of ix_")
        index = OPERATORS["flatnonzero"](x) if x.dtype == dtypes.bool_ else x if x.size else x.astype(dtypes.int64)
        lines.append(as_line(as_indices(index), dim, len(vectors)))
    return tuple(lines)


@operator
def unravel_index(indices: Operand, shape: Any, order: str = "C") -> tuple[Tensor, ...]:
    """For flat indices into a tensor of this shape, the index along each dim. In order `"F"` dim 0 runs fastest."""
    if order not in ("C", "F"):
        raise ArgumentError(f"unravel_index's order is 'C' or 'F', not {order!r}")
    sizes, step = as_shape(shape), -1 if order == "C" else 1
    rest, found = checked(indices, math.prod(sizes), wraps=False), []
    for size in sizes[::step]:
        rest, index = divmod(rest, size or 1)
        found.append(index)
    return tuple(found[::step])
