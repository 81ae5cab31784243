"""Linear algebra under NumPy's names."""

from mpipar._base.errors import LinAlgError
from mpipar._ops.decompositions import cholesky, eig, eigh, eigvals, eigvalsh, qr, svd, svdvals
from mpipar._ops.einsum import outer, tensordot
from mpipar._ops.lengths import cond, matrix_norm, norm, vector_norm
from mpipar._ops.products import matmul
from mpipar._ops.shapes import matrix_transpose
from mpipar._ops.solvers import det, diagonal, inv, lstsq, matrix_power, matrix_rank, pinv, slogdet, solve, trace
from mpipar._ops.vectors import cross, vecdot

__all__ = [
    "LinAlgError", "cholesky", "cond", "cross", "det", "diagonal", "eig", "eigh", "eigvals", "eigvalsh", "inv", "lstsq",
    "matmul", "matrix_norm", "matrix_power", "matrix_rank", "matrix_transpose", "norm", "outer", "pinv", "qr",
    "slogdet", "solve", "svd", "svdvals", "tensordot", "trace", "vecdot", "vector_norm",
]  # fmt: skip
