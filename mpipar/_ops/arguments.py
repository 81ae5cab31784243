"""Arguments that are often given as Python's lists, such as edges, weights and coefficients, and checks of them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import ShapeError
from mpipar._ir.context import now
from mpipar._ops.pointwise import astype
from mpipar._tensor.operands import Operand, as_tensor, has_tensors, promoted
from mpipar._tensor.tensor import Tensor, wrap


def unrounded(x: Operand) -> Tensor:
    """`x` as a tensor in which Python's floats are float64, so that comparing with them is exact."""
    tensor = as_tensor(x)
    return astype(x, dtypes.float64) if tensor.dtype in dtypes.FLOATS and not hasattr(x, "dtype") else tensor


def in_common_dtype(*operands: Operand, floating: bool = False) -> list[Tensor]:
    """`promoted`, as tensors."""
    return [*map(wrap, promoted(*operands, floating=floating))]


def as_vector(x: Tensor, what: str, least: int = 0) -> Tensor:
    """`x`, which must have one dim of at least `least` entries."""
    if x.ndim != 1 or x.size < least:
        entries = f" of at least {least} entries" if least else ""
        raise ShapeError(f"{what} must be a vector{entries}, not of shape {x.shape}")
    return x


def is_known_to(test: Callable[[Any], Any], x: Operand) -> bool:
    """Whether `test(x)` holds anywhere. Under `jit` a tensor has no values yet, and the answer for one is no."""
    if not has_tensors(x):
        return bool(np.any(test(np.asarray(x))))
    return not now.engine.records and bool(test(as_tensor(x)).any())
