"""Float sums in NumPy whose error does not grow with their length."""

import math

import numpy as np

from mpipar._sharding.layout import Axes

LONGEST_RUN = 256
"""The most terms that are added one after another in float32. Longer sums are blocked, or made in float64."""
_PAIRWISE_TERMS = 8192
"""NumPy adds this many contiguous terms pairwise."""
_PRODUCT_DEPTH = 2048
"""BLAS may add all the terms of a matrix product one after another."""


def blocked_sum(x: np.ndarray, axes: Axes) -> np.ndarray:
    """The sum over `axes`, which stay with size 1."""
    terms = math.prod([x.shape[axis] for axis in axes])
    is_contiguous = x.flags.c_contiguous and min(axes, default=0) == x.ndim - len(axes)
    if x.dtype.kind not in "fc" or terms <= (_PAIRWISE_TERMS if is_contiguous else LONGEST_RUN):
        return np.add.reduce(x, axes, x.dtype, keepdims=True)
    axis = max(axes, key=x.shape.__getitem__)
    blocks = x.shape[axis] // LONGEST_RUN
    whole, rest = np.split(x, [blocks * LONGEST_RUN], axis)
    sums = whole.reshape(*x.shape[:axis], blocks, LONGEST_RUN, *x.shape[axis + 1 :]).sum(axis + 1)
    return blocked_sum(np.concatenate([sums, rest.sum(axis, keepdims=True)], axis), axes)


def blocked_matmul(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """`x @ y`. A long contraction in single precision is cut into pieces, whose products are added in double."""
    if x.shape[-1] <= _PRODUCT_DEPTH or x.dtype not in (np.float32, np.complex64):
        return x @ y
    total = np.zeros((*x.shape[:-1], y.shape[-1]), np.promote_types(x.dtype, np.float64))
    for start in range(0, x.shape[-1], _PRODUCT_DEPTH):
        total += x[..., start : start + _PRODUCT_DEPTH] @ y[..., start : start + _PRODUCT_DEPTH, :]
    return total.astype(x.dtype)
