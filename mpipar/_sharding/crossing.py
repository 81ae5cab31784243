"""What a call reads across a cut, where its operands' blocks do not line up with its result's. Part of a `Rule`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from mpipar._sharding.layout import Shape

Reach = Callable[[Shape], tuple[np.ndarray, np.ndarray]]
"""Under nested splits of these counts: where what each block reads of a dim starts and stops."""


class Piece(NamedTuple):
    """`result[target] = operands[operand][source]`."""

    operand: int
    source: tuple[range, ...]
    target: tuple[range, ...]


class Copies(NamedTuple):
    """The result is zeros, but for pieces of the operands that do not overlap in it."""

    pieces: tuple[Piece, ...]


class Halos(NamedTuple):
    """The call works on blocks that begin anywhere, if they hold what it reaches, by operand and dim."""

    reaches: Mapping[tuple[int, int], Reach]


class Regrouping(NamedTuple):
    """The operand and the result are both reshapes of `shape`, each of whose dims begins with one dim of either."""

    shape: Shape
    operand_dims: Shape
    result_dims: Shape


class Totals(NamedTuple):
    """Of other blocks along `dim` the call needs only what `primitive` makes of each: one entry.

    Both are then given the boundaries of the blocks as `ends`, and the call gets all the entries as a last operand.
    """

    dim: int
    primitive: Any


Crossing = Copies | Halos | Regrouping | Totals


def reads_any_block(crossing: Crossing | None, operand: int, dim: int) -> bool:
    """Whether an operand that is whole along a dim can stay so, so that nothing is sent."""
    return isinstance(crossing, Copies) or (isinstance(crossing, Halos) and (operand, dim) in crossing.reaches)
