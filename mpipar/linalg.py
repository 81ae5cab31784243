"""Linear algebra under NumPy's names."""

from mpipar._ops.norms import norm

__all__ = ["norm"]
