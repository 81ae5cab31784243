"""MindSpore's and Paddle's spellings, in `mindspore` and `paddle`. They only translate to the public API."""

from mpipar.compat._foreign import NotCoveredError

__all__ = ["NotCoveredError"]
