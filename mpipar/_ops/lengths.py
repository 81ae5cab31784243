"""Norms of vectors and matrices. At zero, their gradient is 0."""

import math

from mpipar._base.errors import ArgumentError, ShapeError
from mpipar._ops.complexes import squared_size
from mpipar._ops.decompositions import svdvals
from mpipar._ops.operator import operator, operator_in
from mpipar._ops.pointwise import absolute, where
from mpipar._ops.reductions import root
from mpipar._ops.shapes import expand_dims, moveaxis
from mpipar._ops.solvers import inv
from mpipar._ops.widening import widening
from mpipar._tensor.operands import Axis, Operand, as_axes, as_tensor
from mpipar._tensor.tensor import Tensor

_SPECTRAL = {2: math.inf, -2: -math.inf, "nuc": 1}
"""The matrix norms that are vector norms of the singular values."""


@operator
def norm(x: Operand, ord: float | str | None = None, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """A norm of vectors along one axis, or of matrices along two; by default the Euclidean norm of all elements.

    Vectors take any number as `ord`. Matrices take `"fro"`, `"nuc"`, 1, -1, 2, -2, inf and -inf.
    """
    x = as_tensor(x)
    axes = as_axes(axis, x.ndim)
    if len(axes) not in (1, 2) and (ord is not None or axis is not None):
        raise ShapeError(f"this norm runs along one axis or two, not {len(axes)}; pass axis=, or flatten {x.shape}")
    return _norm(x, ord, axes, keepdims, len(axes) == 2)


@operator_in("linalg")
def vector_norm(x: Operand, *, axis: Axis = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    """The norm of the elements along `axis`, by default all, as one vector."""
    x = as_tensor(x)
    return _norm(x, ord, as_axes(axis, x.ndim), keepdims, False)


@operator_in("linalg")
def matrix_norm(x: Operand, *, keepdims: bool = False, ord: float | str = "fro") -> Tensor:
    """`norm` of the last two dims."""
    return norm(x, ord, (-2, -1), keepdims)


@operator_in("linalg")
def cond(x: Operand, p: float | str | None = None) -> Tensor:
    """The largest singular value over the smallest, or the `matrix_norm` `p` of `x` times that of its inverse."""
    if p not in (None, 2):
        return matrix_norm(x, ord=p) * matrix_norm(inv(x), ord=p) if p != -2 else 1 / cond(x)
    values = svdvals(x)
    return where(values[..., -1] == 0, math.inf, values[..., 0] / values[..., -1])


@widening(stays_wide=True)
def _norm(x: Tensor, ord: float | str | None, axes: tuple[int, ...], keepdims: bool, is_matrix: bool) -> Tensor:
    if ord is None or ord == ("fro" if is_matrix else 2):
        result = root(squared_size(x).sum(axes, keepdims=True))
    elif not is_matrix and not isinstance(ord, str):
        result = _of_sizes(absolute(x), ord, axes)
    elif is_matrix and ord in _SPECTRAL:
        result = expand_dims(_of_sizes(svdvals(moveaxis(x, axes, (-2, -1))), _SPECTRAL[ord], (-1,))[..., 0], axes)
    elif is_matrix and not isinstance(ord, str) and abs(ord) in (1, math.inf):
        summed, other = axes if abs(ord) == 1 else axes[::-1]
        result = _of_sizes(absolute(x).sum(summed, keepdims=True), math.copysign(math.inf, ord), (other,))
    else:
        raise ArgumentError(f"vectors take a number as ord, and matrices 'fro', 'nuc', ±1, ±2 or ±inf, not {ord!r}")
    return result if keepdims else result.squeeze(axes)


def _of_sizes(sizes: Tensor, ord: float, axes: tuple[int, ...]) -> Tensor:
    if ord == -math.inf:
        return sizes.min(axes, keepdims=True)
    if ord == math.inf and all(sizes.shape[axis] for axis in axes):
        return sizes.max(axes, keepdims=True)
    if ord in (0, 1, math.inf):
        return (sizes if ord else (sizes != 0).astype(sizes.dtype)).sum(axes, keepdims=True)
    powers = where(sizes == 0, 0, where(sizes == 0, 1, sizes) ** ord) if 0 < ord < 1 else sizes**ord
    total = powers.sum(axes, keepdims=True)
    return where(total == 0, 0 if ord > 0 else math.inf, where(total == 0, 1, total) ** (1 / ord))
