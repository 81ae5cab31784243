"""Random numbers from one stream for the whole world. They are the same on every mesh, bit for bit."""

from mpipar._ops.sampling import categorical, integers, normal, seed, uniform

__all__ = ["categorical", "integers", "normal", "seed", "uniform"]
