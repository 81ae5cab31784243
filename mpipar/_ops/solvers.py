"""Linear systems, inverses, determinants and least squares."""

from typing import Any, NamedTuple

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import ShapeError
from mpipar._ops import diagonals
from mpipar._ops.complexes import squared_size
from mpipar._ops.decompositions import Seeds, adjoint, as_matrices, lapack, solved, thin_svd
from mpipar._ops.operator import operator_in
from mpipar._ops.pointwise import astype, where
from mpipar._ops.shapes import broadcast_to
from mpipar._primitives import matrices
from mpipar._tensor.creation import eye, zeros
from mpipar._tensor.operands import Operand, as_integer, as_tensor, broadcast_shape
from mpipar._tensor.tensor import Tensor
from mpipar._transforms.gradients import with_rule

operator = operator_in("linalg")


class SlogdetResult(NamedTuple):
    """The determinant is `sign * exp(logabsdet)`."""

    sign: Tensor
    logabsdet: Tensor


def _as_columns(name: str, a: Tensor, b: Tensor) -> Tensor:
    """Right-hand sides as matrices."""
    columns = b[:, None] if b.ndim == 1 else b
    if not b.ndim or columns.shape[-2] != a.shape[-2]:
        raise ShapeError(
            f"{name} needs a vector b, or matrices, with as many rows as {a.shape} has, not {b.shape}; "
            "for a batch of vectors pass b[..., None]"
        )
    broadcast_shape(f"the batches of {name}", a.shape[:-2], columns.shape[:-2])
    return columns


@operator
def solve(a: Operand, b: Operand) -> Tensor:
    """The `x` with `a @ x == b`. `b` is one vector or a batch of matrices. A singular `a` raises a LinAlgError."""
    a, b = as_matrices("solve", a, b, square=True)
    x = solved(a, _as_columns("solve", a, b))
    return x[..., 0] if b.ndim == 1 else x


@operator
def inv(a: Operand) -> Tensor:
    """The inverse. A singular matrix raises a LinAlgError."""
    (a,) = as_matrices("inv", a, square=True)
    return with_rule(
        lambda a: solved(a, eye(a.shape[-1], dtype=a.dtype)), lambda g, x, _: [-(adjoint(x) @ g @ adjoint(x))], a
    )


@operator
def det(a: Operand) -> Tensor:
    """The determinant."""
    return with_rule(
        lambda a: lapack(matrices.det, a)[0],
        lambda g, _, a: [g[..., None, None] * adjoint(_adjugate(a))],
        *as_matrices("det", a, square=True),
    )


def _adjugate(a: Tensor) -> Tensor:
    """`det(a) * inv(a)`, which a singular matrix has too. Only its gradient needs the inverse."""

    def gradient(g: Tensor, result: Tensor, a: Tensor) -> list[Tensor]:
        back = adjoint(inv(a))
        return [(g * result.conj()).sum((-2, -1), keepdims=True) * back - adjoint(result) @ g @ back]

    return with_rule(lambda a: lapack(matrices.adjugate, a)[0], gradient, a)


@operator
def slogdet(a: Operand) -> SlogdetResult:
    """The sign of the determinant and the logarithm of its size, which do not overflow."""

    def gradient(g: Seeds, results: Seeds, a: Tensor) -> list[Tensor | None]:
        total = g[1]
        if g[0] is not None and a.dtype in dtypes.COMPLEX:
            total = 1j * (g[0] * results[0].conj()).imag + (0 if total is None else total)
        return [None if total is None else total[..., None, None] * adjoint(inv(a))]

    operands = as_matrices("slogdet", a, square=True)
    return SlogdetResult(*with_rule(lambda a: lapack(matrices.slogdet, a), gradient, *operands))


@operator
def diagonal(x: Operand, *, offset: int = 0) -> Tensor:
    """`mp.diagonal` of the last two dims."""
    return diagonals.diagonal(x, offset, -2, -1)


@operator
def trace(x: Operand, *, offset: int = 0, dtype: Any = None) -> Tensor:
    """`mp.trace` of the last two dims."""
    return diagonals.trace(x, offset, -2, -1, dtype)


@operator
def matrix_power(a: Operand, n: int) -> Tensor:
    """A square matrix times itself `n` times; for a negative `n`, its inverse."""
    a, n = as_tensor(a), as_integer(n, "n")
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ShapeError(f"matrix_power needs a square matrix in the last two dims, not the shape {a.shape}")
    if n <= 0:
        return matrix_power(inv(a), -n) if n else broadcast_to(eye(a.shape[-1], dtype=a.dtype), a.shape)
    if n == 1:
        return a
    even = matrix_power(a @ a, n // 2)
    return even @ a if n % 2 else even


def _tolerance(a: Tensor, rtol: Operand) -> Tensor:
    """For each matrix, the share of its largest singular value up to which the others count as 0.

    Float32's epsilon times the number of rows would drop most of a tall matrix, so that default has float64's.
    """
    real, short, long = dtypes.real_of(a.dtype), *sorted(a.shape[-2:])
    default = max(float(np.finfo(real).eps) * max(short, 2), float(np.finfo(np.float64).eps) * long)
    return astype(default if rtol is None else rtol, real)


def _counts(values: Tensor, tolerance: Tensor) -> Tensor:
    return values > tolerance[..., None] * values[..., :1]


def _inverted(values: Tensor, tolerance: Tensor) -> Tensor:
    """As a column."""
    return where(_counts(values, tolerance), 1 / values, 0)[..., None]


@operator
def matrix_rank(a: Operand, tol: Operand = None, *, rtol: Operand = None) -> Tensor:
    """How many singular values exceed `tol`, or `rtol` times the largest: by default the longer side times epsilon."""
    (a,) = as_matrices("matrix_rank", a)
    values, rtol = thin_svd(a.detach())[1], np.finfo(a.dtype).eps * max(a.shape[-2:]) if rtol is None else rtol
    return (_counts(values, _tolerance(a, rtol)) if tol is None else values > as_tensor(tol)[..., None]).sum(-1)


@operator
def pinv(a: Operand, rcond: Operand = None, *, rtol: Operand = None) -> Tensor:
    """The pseudo-inverse. The long side stays cut.

    Singular values up to `rcond`, or `rtol`, times the largest count as 0; by default those that rounding could make.
    """
    (a,) = as_matrices("pinv", a)
    if a.shape[-2] < a.shape[-1]:
        return adjoint(pinv(adjoint(a), rcond, rtol=rtol))

    def compute(a: Tensor, tolerance: Tensor) -> Tensor:
        u, s, vh = thin_svd(a)
        return adjoint(vh) @ (_inverted(s, tolerance) * adjoint(u))

    def gradient(g: Tensor, p: Tensor, a: Tensor, _: Tensor) -> list[Tensor | None]:
        """Golub and Pereyra's, in an order that makes no matrix with two long sides."""
        ph, across = adjoint(p), p @ adjoint(g)
        outside = adjoint(g) @ (p @ ph)
        return [ph @ (across - across @ (p @ a) - adjoint(across)) + outside - a @ (p @ outside), None]

    return with_rule(compute, gradient, a, _tolerance(a, rtol if rcond is None else rcond))


@operator
def lstsq(a: Operand, b: Operand, rcond: float | None = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The shortest `x` for which `a @ x - b` is least, the squared residuals, the rank and the singular values.

    The rows of a tall `a` stay cut. There are residuals if it is tall, whatever its rank, and else none.
    """
    a, b = as_matrices("lstsq", a, b)
    columns = _as_columns("lstsq", a, b)
    tolerance = _tolerance(a, np.finfo(a.dtype).eps if rcond is not None and rcond < 0 else rcond)
    u, s, vh = thin_svd(a)

    def compute(a: Tensor, b: Tensor, tolerance: Tensor, u: Tensor, s: Tensor, vh: Tensor) -> Tensor:
        return adjoint(vh) @ (_inverted(s, tolerance) * (adjoint(u) @ b))

    def gradients(g: Tensor, x: Tensor, a: Tensor, b: Tensor, tolerance: Tensor, *_: Tensor) -> list[Tensor | None]:
        """By the pseudo-inverse, since singular vectors have no gradient where values repeat."""
        p = pinv(a, tolerance)
        back, unseen = adjoint(p) @ g, g - p @ (a @ g)
        for_a = (b - a @ x) @ adjoint(p @ back) - back @ adjoint(x) + (adjoint(p) @ x) @ adjoint(unseen)
        return [for_a, back, None, None, None, None]

    x = with_rule(compute, gradients, a, columns, tolerance, *(part.detach() for part in (u, s, vh)))
    is_tall = a.shape[-2] > a.shape[-1]
    residuals = squared_size(columns - a @ x).sum(-2) if is_tall else zeros((*x.shape[:-2], 0), s.dtype)
    return x[..., 0] if b.ndim == 1 else x, residuals, _counts(s, tolerance).sum(-1), s
