"""Matrix decompositions. The last two dims are a matrix, and the others a batch.

LAPACK's choice of signs can turn on the last bit of its input, and so on the layout. Here they follow from the matrix,
wherever the factors are unique but for them.
"""

from typing import Any, NamedTuple

from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError, ShapeError
from mpipar._ir.primitive import Primitive
from mpipar._ops.assembly import pad, positions, tril, triu
from mpipar._ops.complexes import squared_size
from mpipar._ops.diagonals import diagonal
from mpipar._ops.operator import operator_in
from mpipar._ops.pointwise import sign, sin, where
from mpipar._ops.shapes import concatenate
from mpipar._partition.tall import tall_qr
from mpipar._primitives import matrices
from mpipar._tensor.creation import arange
from mpipar._tensor.operands import Operand, promoted
from mpipar._tensor.tensor import Tensor, read, wrap
from mpipar._transforms.gradients import with_rule

operator = operator_in("linalg")
Seeds = tuple[Any, ...]
"""The cotangent of each result, or None."""


class QRResult(NamedTuple):
    """`a = Q @ R`."""

    Q: Tensor
    R: Tensor


class SVDResult(NamedTuple):
    """`a = U * S @ Vh`."""

    U: Tensor
    S: Tensor
    Vh: Tensor


class EigResult(NamedTuple):
    """`a @ eigenvectors = eigenvectors * eigenvalues`."""

    eigenvalues: Tensor
    eigenvectors: Tensor


def as_matrices(name: str, *operands: Operand, square: bool = False) -> list[Tensor]:
    """Operands in a common dtype that LAPACK takes, of which the first is a matrix or a batch of them."""
    values = promoted(*operands, floating=True)
    shape = values[0].shape
    if len(shape) < 2 or (square and shape[-1] != shape[-2]):
        raise ShapeError(f"{name} needs a {'square ' * square}matrix in the last two dims, not the shape {shape}")
    return [wrap(x).astype(dtypes.computing(x.dtype)) if x.dtype in dtypes.HALVES else wrap(x) for x in values]


def lapack(routine: Primitive, *operands: Tensor) -> tuple[Tensor, ...]:
    """The results of a routine, with no gradient."""
    return tuple(map(wrap, routine(*map(read, operands))))


def adjoint(x: Tensor) -> Tensor:
    """The conjugate transpose."""
    return x.mT.conj()


def solved(a: Tensor, b: Tensor) -> Tensor:
    """`inv(a) @ b`, for matrices of one dtype."""

    def gradients(g: Tensor, x: Tensor, a: Tensor, b: Tensor) -> list[Tensor]:
        back = solved(adjoint(a), g)
        return [-(back @ adjoint(x)), back]

    return with_rule(lambda a, b: lapack(matrices.solve, a, b)[0], gradients, a, b)


def _on_diagonal(x: Tensor) -> Tensor:
    return positions(x, x.ndim - 2) == positions(x, x.ndim - 1)


def _from_lower(x: Tensor) -> Tensor:
    """The Hermitian matrix with this lower triangle."""
    lower = tril(x, -1)
    return where(_on_diagonal(x), x.real, lower + adjoint(lower))


def _over_gaps(x: Tensor, values: Tensor) -> Tensor:
    """Entry (i, j) of `x` over value j less value i, and 0 on the diagonal."""
    is_own = _on_diagonal(x)
    return where(is_own, 0, x / where(is_own, 1, values[..., None, :] - values[..., :, None]))


def _phase(x: Tensor) -> Tensor:
    return sign(where(x == 0, 1, x))


def _turns(vectors: Tensor) -> Tensor:
    """A row of phases that make each column's product with one fixed vector positive. That vector has no symmetry."""
    place = arange(1, vectors.shape[-2] + 1, dtype=dtypes.float64)[:, None]
    probe = (1.5 + sin(place * place)).astype(dtypes.real_of(vectors.dtype))
    return _phase((probe * vectors).sum(-2, keepdims=True)).conj()


def _completed(basis: Tensor) -> Tensor:
    """Orthonormal columns, and more of them to make a square. In a gradient those turn no more than they must."""
    height, width = basis.shape[-2:]
    if height == width:
        return basis
    rest = with_rule(
        lambda basis: lapack(matrices.complete_q, basis)[0][..., width:],
        lambda g, rest, basis: [-(rest @ (adjoint(g) @ basis))],
        basis,
    )
    return concatenate([basis, rest], -1)


@operator
def cholesky(a: Operand, *, upper: bool = False) -> Tensor:
    """The lower triangular `L` with `L @ L.conj().mT == a`. With `upper`, its conjugate transpose.

    It reads the same triangle of `a` as it fills, which so gets all of the gradient.
    """
    (a,) = as_matrices("cholesky", a, square=True)

    def gradient(g: Tensor, lower: Tensor, a: Tensor) -> list[Tensor]:
        upper = adjoint(lower)
        return [solved(upper, adjoint(solved(upper, _from_lower(upper @ g) / 2)))]

    lower = with_rule(lambda a: lapack(matrices.cholesky, a)[0], gradient, _from_lower(adjoint(a) if upper else a))
    return adjoint(lower) if upper else lower


def _positive_qr(a: Tensor) -> tuple[Tensor, Tensor]:
    q, r = map(wrap, tall_qr(read(a)))
    phases = _phase(diagonal(r, 0, -2, -1))[..., None]
    return q * phases.mT, triu(r * phases.conj())


def _qr_gradient(g: Seeds, results: Seeds, a: Tensor) -> list[Tensor]:
    """For a matrix that is not wide."""
    (for_q, for_r), (q, r) = g, results
    inner: Any = (0 if for_r is None else triu(for_r) @ adjoint(r)) - (0 if for_q is None else adjoint(q) @ for_q)
    outer = q @ _from_lower(adjoint(inner)) + (0 if for_q is None else for_q)
    return [outer @ adjoint(solved(r, _on_diagonal(r).astype(r.dtype)))]


@operator
def qr(a: Operand, mode: str = "reduced") -> Any:
    """`Q` with orthonormal columns, and an upper triangular `R` with no negative number on its diagonal.

    The rows of a tall matrix stay cut, and only a triangle travels from each rank. The `mode` may also be `"r"` for
    `R` alone, or `"complete"` for a square `Q`, which is whole on each rank. The gradient needs full rank.
    """
    (a,) = as_matrices("qr", a)
    if mode not in ("reduced", "complete", "r"):
        raise ArgumentError(f"qr has the modes 'reduced', 'complete' and 'r', not {mode!r}")
    height, width = a.shape[-2:]
    q, r = with_rule(_positive_qr, _qr_gradient, a[..., :height] if height < width else a)
    if height < width:
        r = concatenate([r, adjoint(q) @ a[..., height:]], -1)
    elif mode == "complete":
        q, r = _completed(q), pad(r, [*[(0, 0)] * (r.ndim - 2), (0, height - width), (0, 0)])
    return r if mode == "r" else QRResult(q, r)


def _tall_svd(a: Tensor) -> tuple[Tensor, ...]:
    if a.shape[-2] == a.shape[-1]:
        return lapack(matrices.svd, a)
    q, r = map(wrap, tall_qr(read(a)))
    u, s, vh = lapack(matrices.svd, r)
    return q @ u, s, vh


def _svd_gradient(g: Seeds, results: Seeds, a: Tensor) -> list[Tensor]:
    """For a matrix that is not wide, and a loss that does not depend on the phases of the vectors."""
    (for_u, for_s, for_vh), (u, s, vh) = g, results
    row, is_own = s[..., None, :], _on_diagonal(vh)
    core = 0 if for_s is None else where(is_own, for_s[..., None, :], 0)
    if for_vh is not None:
        turned = vh @ adjoint(for_vh)
        core = core + row.mT * _over_gaps(turned - adjoint(turned), s * s)
    if for_u is None:
        return [u @ (core @ vh)]
    turned = adjoint(u) @ for_u
    core = core + _over_gaps(turned - adjoint(turned), s * s) * row
    if a.dtype in dtypes.COMPLEX:
        core = core + where(is_own, 1j * turned.imag / row, 0)
    outside = 0 if a.shape[-2] == a.shape[-1] else (for_u - u @ turned) / row
    return [(u @ core + outside) @ vh]


def thin_svd(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The reduced decomposition, with any phases."""
    if a.shape[-2] >= a.shape[-1]:
        return with_rule(_tall_svd, _svd_gradient, a)
    u, s, vh = thin_svd(adjoint(a))
    return adjoint(vh), s, adjoint(u)


@operator
def svd(a: Operand, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    """`U`, the singular values from the largest down, and `Vh`; or without `compute_uv`, the values alone.

    With `full_matrices=False` the long side of the matrix stays cut. The vectors have a gradient only where the
    values are distinct.
    """
    u, s, vh = thin_svd(*as_matrices("svd", a))
    if not compute_uv:
        return s
    phases = _turns(adjoint(vh) if u.shape[-2] > vh.shape[-1] else u)
    u, v = u * phases, adjoint(vh) * phases
    return SVDResult(_completed(u), s, adjoint(_completed(v))) if full_matrices else SVDResult(u, s, adjoint(v))


@operator
def svdvals(a: Operand) -> Tensor:
    """The singular values, from the largest down."""
    return thin_svd(*as_matrices("svdvals", a))[1]


def _eigen_core(g: Seeds, values: Tensor, vectors: Tensor) -> Tensor:
    """The cotangent of `inv(vectors) @ a @ vectors`, for a loss that does not depend on the scale of the vectors."""
    core: Any = 0 if g[0] is None else where(_on_diagonal(vectors), g[0][..., None, :], 0)
    return core + (0 if g[1] is None else _over_gaps(adjoint(vectors) @ g[1], values.conj()))


def _hermitian(name: str, a: Operand, triangle: str) -> tuple[Tensor, Tensor]:
    (a,) = as_matrices(name, a, square=True)
    if triangle not in ("L", "U"):
        raise ArgumentError(f"UPLO is 'L' for the lower triangle or 'U' for the upper one, not {triangle!r}")
    return with_rule(
        lambda a: lapack(matrices.eigh, a),
        lambda g, found, _: [found[1] @ _eigen_core(g, *found) @ adjoint(found[1])],
        _from_lower(a if triangle == "L" else adjoint(a)),
    )


@operator
def eigh(a: Operand, UPLO: str = "L") -> EigResult:
    """The eigenvalues of a Hermitian matrix from the lowest up, and its eigenvectors as columns.

    It reads one triangle, which so gets all of the gradient. The vectors have one only where the values are distinct.
    """
    values, vectors = _hermitian("eigh", a, UPLO)
    return EigResult(values, vectors * _turns(vectors))


@operator
def eigvalsh(a: Operand, UPLO: str = "L") -> Tensor:
    """The eigenvalues of a Hermitian matrix, from the lowest up."""
    return _hermitian("eigvalsh", a, UPLO)[0]


def _general(name: str, a: Operand) -> tuple[Tensor, Tensor]:
    def gradient(g: Seeds, found: Seeds, a: Tensor) -> list[Tensor]:
        back = solved(adjoint(found[1]), _eigen_core(g, *found) @ adjoint(found[1]))
        return [back if a.dtype in dtypes.COMPLEX else back.real]

    return with_rule(lambda a: lapack(matrices.eig, a), gradient, *as_matrices(name, a, square=True))


@operator
def eig(a: Operand) -> EigResult:
    """The eigenvalues of any square matrix, by real and then imaginary part, and unit eigenvectors; all complex."""
    values, vectors = _general("eig", a)
    lengths = squared_size(vectors).sum(-2, keepdims=True) ** 0.5  # 1, but the gradient needs it
    return EigResult(values, vectors * (_turns(vectors) / lengths))


@operator
def eigvals(a: Operand) -> Tensor:
    """The eigenvalues of `eig`."""
    return _general("eigvals", a)[0]
