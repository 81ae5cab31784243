"""The public random functions."""

from numbers import Integral
from typing import Any

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError, DTypeError
from mpipar._ir.context import now
from mpipar._ops import draws
from mpipar._ops.pointwise import log
from mpipar._ops.reductions import argmax
from mpipar._primitives import elementwise
from mpipar._runtime.consensus import agree
from mpipar._sharding.layout import TensorType
from mpipar._sharding.placements import Placements
from mpipar._tensor.mesh import ProcessMesh, layout_from
from mpipar._tensor.operands import Operand, as_shape, as_value, converted
from mpipar._tensor.state import assign_all
from mpipar._tensor.tensor import Tensor, wrap


def seed(n: int) -> None:
    """Start the stream again from `n`, which must be the same on every rank. A program starts from 0."""
    if not isinstance(n, Integral) or not 0 <= int(n) < 2**64:
        raise ArgumentError(f"a seed is a whole number from 0 to 2**64 - 1, not {n!r}")
    if not now.engine.records:
        agree(hash(int(n)), "the seed", "use one seed: ranks draw different blocks of one stream")
    assign_all(list(draws.stream().values()), [int(n), 0], "seed")


def _type(
    shape: Any, dtype: Any, allowed: frozenset[np.dtype], mesh: ProcessMesh | None, placements: Any
) -> TensorType:
    shape, dtype = as_shape(shape), dtypes.or_default(dtype)
    if dtype not in allowed:
        raise DTypeError(f"this draw gives {'floats' if allowed is dtypes.FLOATS else 'integers'}, not {dtype}")
    return TensorType(shape, dtype, layout_from(mesh, placements, len(shape)))


def normal(
    shape: Any,
    mean: float = 0.0,
    std: float = 1.0,
    dtype: Any = None,
    *,
    mesh: ProcessMesh | None = None,
    placements: Placements | None = None,
) -> Tensor:
    """Draws from a normal distribution."""
    type = _type(shape, dtype, dtypes.FLOATS, mesh, placements)
    return wrap(draws.stretched(draws.normal(draws.next_key(), type), std, mean, type))


def uniform(
    shape: Any,
    low: float = 0.0,
    high: float = 1.0,
    dtype: Any = None,
    *,
    mesh: ProcessMesh | None = None,
    placements: Placements | None = None,
) -> Tensor:
    """Draws from `low` up to but not including `high`."""
    type = _type(shape, dtype, dtypes.FLOATS, mesh, placements)
    return wrap(draws.between(draws.next_key(), low, high, type))


def integers(
    shape: Any,
    low: int,
    high: int | None = None,
    dtype: Any = dtypes.int64,
    *,
    mesh: ProcessMesh | None = None,
    placements: Placements | None = None,
) -> Tensor:
    """Whole numbers from `low` up to but not including `high`; with one bound, from 0."""
    type = _type(shape, dtype, dtypes.INTEGERS, mesh, placements)
    low, high = (0, low) if high is None else (low, high)
    if not np.iinfo(type.dtype).min <= low < high <= min(np.iinfo(type.dtype).max + 1, 2**63 - 1):
        raise ArgumentError(f"integers needs low < high, both within {type.dtype}, not {low} and {high}")
    offsets = elementwise.remainder(draws.bits(draws.next_key(), type), int(high) - int(low))
    return wrap(draws.stretched(converted(offsets, dtypes.int64), 1, low, type))


def categorical(logits: Operand, axis: int = -1) -> Tensor:
    """An index along `axis` for each row, with the probabilities `softmax(logits)`. The axis may be cut."""
    scores = as_value(logits, dtypes.float64)
    chance = wrap(draws.uniform(draws.next_key(), scores))
    return argmax(wrap(scores) - log(-log(chance)), axis)  # Gumbel's trick
