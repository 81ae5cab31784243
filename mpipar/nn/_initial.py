"""First values of parameters. Their random numbers are reserved now and drawn when needed, a block on each rank."""

from collections.abc import Callable
from typing import Any

from mpipar._base import dtypes
from mpipar._ir.context import now
from mpipar._ir.graph import LazyValue, Value
from mpipar._ops import draws
from mpipar._ops.pointwise import where
from mpipar._partition.layouts import indices
from mpipar._primitives.elementwise import from_parts
from mpipar._sharding.layout import TensorType, replicated
from mpipar._tensor.creation import filled
from mpipar._tensor.operands import as_shape
from mpipar._tensor.tensor import Tensor, read, wrap


def _later(shape: Any, dtype: Any, make: Callable[[TensorType], Value]) -> Tensor:
    shape = as_shape(shape)
    return wrap(LazyValue(TensorType(shape, dtypes.or_default(dtype), replicated(now.engine.grid, len(shape))), make))


def constant(shape: Any, number: float, dtype: Any = None) -> Tensor:
    """All `number`."""
    return _later(shape, dtype, lambda type: filled(type, number))


def _drawn(shape: Any, dtype: Any, draw: Callable[[Tensor, TensorType], Value]) -> Tensor:
    """What `draw` makes of a key and a real type. Each part of a complex number is a draw of its own."""
    keys = [draws.next_key() for _ in range(1 + (dtypes.or_default(dtype) in dtypes.COMPLEX))]

    def make(type: TensorType) -> Value:
        parts = [draw(key, TensorType(type.shape, dtypes.real_of(type.dtype), type.layout)) for key in keys]
        return from_parts(*parts) if parts[1:] else parts[0]

    return _later(shape, dtype, make)


def normal(shape: Any, std: float, dtype: Any = None, zero_row: int | None = None) -> Tensor:
    """Normal about 0, but for a row of zeros if one is named."""
    spread = std / 2**0.5 if dtypes.or_default(dtype) in dtypes.COMPLEX else std

    def make(key: Tensor, type: TensorType) -> Value:
        draw = draws.normal(key, type)
        if zero_row is not None:
            draw = read(where(wrap(indices(type.shape, type.layout, 0)) == zero_row, 0, wrap(draw)))
        return draws.stretched(draw, spread, 0, type)

    return _drawn(shape, dtype, make)


def uniform(shape: Any, bound: float, dtype: Any = None) -> Tensor:
    """From `-bound` to `bound`."""
    return _drawn(shape, dtype, lambda key, type: draws.stretched(draws.uniform(key, type), 2 * bound, -bound, type))
