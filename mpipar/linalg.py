"""Linear algebra under NumPy's names."""

from mpipar._base.errors import LinAlgError
from mpipar._ops.decompositions import cholesky, eig, eigh, eigvals, eigvalsh, qr, svd, svdvals
from mpipar._ops.lengths import cond, matrix_norm, norm, vector_norm
from mpipar._ops.solvers import det, inv, lstsq, matrix_power, matrix_rank, pinv, slogdet, solve

__all__ = [
    "LinAlgError", "cholesky", "cond", "det", "eig", "eigh", "eigvals", "eigvalsh", "inv", "lstsq", "matrix_norm",
    "matrix_power", "matrix_rank", "norm", "pinv", "qr", "slogdet", "solve", "svd", "svdvals", "vector_norm",
]  # fmt: skip
