"""Linear algebra under NumPy's names."""

from mpipar._tensor.ops.norms import norm

__all__ = ["norm"]
