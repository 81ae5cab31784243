"""The modes in which `tiles.h` is compiled, as the kernels that include it see them."""

import enum

import numpy as np

from mpipar._backends.c import processor
from mpipar._base import dtypes

WIDEST_PANEL = 64
"""The width of a packed panel divides this many columns, on every instruction set."""


class Mode(enum.Enum):
    """What a tile multiplies. The value is the bytes of a word, and the elements in it."""

    FLOAT32 = 4, 1
    FLOAT64 = 8, 1
    BFLOAT16 = 4, 2

    def __init__(self, word_bytes: int, per_word: int) -> None:
        self.word_bytes, self.per_word = word_bytes, per_word

    def words(self, elements: int) -> int:
        """The words that hold this many terms of a sum."""
        return -(-elements // self.per_word)

    def packed_bytes(self, inner: int, columns: int) -> int:
        """Room for what `pack` makes of a right operand."""
        return self.words(inner) * round_up(columns, WIDEST_PANEL) * self.word_bytes


def tile_mode(*factors: np.dtype) -> Mode | None:
    """The mode for multiplying operands of these dtypes, if there is one."""
    if all(dtype == dtypes.float64 for dtype in factors):
        return Mode.FLOAT64
    if all(dtype == dtypes.bfloat16 for dtype in factors) and processor.gains_from_bfloat16():
        return Mode.BFLOAT16
    return Mode.FLOAT32 if {dtypes.float32, dtypes.bfloat16}.issuperset(factors) else None


def round_up(number: int, multiple: int) -> int:
    """The least multiple that is not below `number`."""
    return -(-number // multiple) * multiple
