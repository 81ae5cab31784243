"""Sharding rules as data, in the style of einsum."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mpipar._sharding.crossing import Crossing
from mpipar._sharding.layout import Shape

Factor = Hashable
Factors = tuple[Factor | None, ...]


class Result(NamedTuple):
    """One result of a call."""

    shape: Shape
    dtype: np.dtype
    factors: Factors


@dataclass(frozen=True)
class Rule:
    """The result of one primitive call, and how cuts travel through it.

    Each dim of each operand and of the result names a factor, or None if it must be whole. With `ik,kj->ij`,
    a cut of i or j passes through. A cut of k, which the result lacks, leaves `reduction` pending.
    """

    shape: Shape
    dtype: np.dtype
    operands: tuple[Factors, ...]
    result: Factors
    linear: tuple[tuple[int, ...], ...] = ()
    """Groups of operands in which the call is jointly linear: `((0, 1),)` for a sum, `((0,), (1,))` for a product."""
    reduction: str = "sum"
    fits: Mapping[Factor, Callable[[Shape], bool]] = field(default_factory=dict)
    """For a factor whose dims differ in size: whether their blocks coincide under nested splits of these counts."""
    crossing: Crossing | None = None
    """What ranks fetch from each other where blocks do not coincide. Without it, such a cut is gathered."""
    must_fit: tuple[Factor, ...] = ()
    """The factors for which `crossing` is no help."""
    examples: Factor | None = None
    """A factor whose entries are treated alike, wherever they stand, in a call that takes only so many dims."""
    counts_elements: bool = False
    """Whether a result depends on each element's number in the whole tensor, which one more dim would change."""
    further: tuple[Result, ...] = ()
    """The results after the first, for a primitive that has several."""

    @property
    def results(self) -> tuple[Result, ...]:
        """All the results."""
        return Result(self.shape, self.dtype, self.result), *self.further


def never(counts: Shape) -> bool:
    """In `Rule.fits`: under any cut of the factor, the call reads across it."""
    return False


def broadcast_factors(shape: Shape, result: Shape) -> Factors:
    """An operand's factors when it is broadcast to `result`, whose factors are 0, 1, ..."""
    skipped = len(result) - len(shape)
    return tuple(dim if size == result[dim] else None for dim, size in enumerate(shape, skipped))


def all_but(ndim: int, *whole: int) -> Factors:
    """The factors 0, 1, ..., with the dims in `whole` marked as such."""
    return tuple(None if dim in whole else dim for dim in range(ndim))
