"""First values of parameters. Their random numbers are reserved now and drawn when needed, a block on each rank."""

from collections.abc import Callable
from typing import Any

from mpipar._base import dtypes
from mpipar._ir.context import now
from mpipar._ir.graph import LazyValue, Value
from mpipar._ops import draws
from mpipar._sharding.layout import TensorType, replicated
from mpipar._tensor.creation import filled
from mpipar._tensor.operands import as_shape
from mpipar._tensor.tensor import Tensor, wrap


def _later(shape: Any, dtype: Any, make: Callable[[TensorType], Value]) -> Tensor:
    shape = as_shape(shape)
    return wrap(LazyValue(TensorType(shape, dtypes.as_dtype(dtype), replicated(now.engine.grid, len(shape))), make))


def constant(shape: Any, number: float, dtype: Any = dtypes.float32) -> Tensor:
    """All `number`."""
    return _later(shape, dtype, lambda type: filled(type, number))


def normal(shape: Any, std: float, dtype: Any = dtypes.float32) -> Tensor:
    """Normal about 0."""
    key = draws.next_key()
    return _later(shape, dtype, lambda type: draws.stretched(draws.normal(key, type), std, 0, type))


def uniform(shape: Any, bound: float, dtype: Any = dtypes.float32) -> Tensor:
    """From `-bound` to `bound`."""
    key = draws.next_key()
    return _later(shape, dtype, lambda type: draws.stretched(draws.uniform(key, type), 2 * bound, -bound, type))
