"""Logarithms to base 2 and 10. A quotient of natural ones would miss the whole numbers at the powers of the base."""

import math

import numpy as np

from mpipar._base import dtypes
from mpipar._graph.elementwise import divide, multiply, pointwise_rule
from mpipar._graph.primitive import Block, Primitive


def _logarithm(block: Block, x: np.ndarray, base: int) -> np.ndarray:
    return (np.log2 if base == 2 else np.log10)(x.astype(dtypes.computing(x.dtype), copy=False)).astype(x.dtype)


logarithm = Primitive(
    "logarithm",
    lambda x, base: pointwise_rule("logarithm", (x,), x.dtype),
    _logarithm,
    lambda index, g, out, x, base: divide(g, multiply(x, math.log(base))),
    c=lambda op: f"LIBM(log{op.params['base']}, {{0}})",
)
