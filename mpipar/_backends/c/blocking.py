"""The blocks in which `product.c` works through a product, and the scratch memory that they take."""

import enum
from typing import NamedTuple

from mpipar._backends.c.matrices import Matrices
from mpipar._backends.c.processor import second_level_cache_bytes
from mpipar._backends.c.tiles import WIDEST_PANEL, Mode, round_up
from mpipar._compiler.program import aligned

DEEPEST = 1 << 16
"""The kernels add the sums of blocks in float32, which drifts in a longer contraction than this."""
_DEEPEST_WORDS = 512
"""A tile's six rows of the left operand then stay in the first-level cache."""
_CHUNK_ROWS = 1536
"""The most rows of the left operand that are packed at a time. The right one is packed again for each such chunk."""
_GROUP_COLUMNS = 512
_FAR = 128
"""Terms of a sum that lie this many elements apart crowd into few places of the cache."""


class Left(enum.IntEnum):
    """How the tiles get the left operand."""

    AS_IS = 0
    ROWS = 1
    STRIPS = 2


class Blocking(NamedTuple):
    """The fields of these names in `product.c`."""

    packing: Left
    depth: int
    span: int
    chunk: int
    group: int
    a_offset: int
    sums_offset: int
    scratch_bytes: int


def block_depth(inner: int, mode: Mode) -> int:
    """The terms that are summed at a time. It depends on nothing else, so neither do the bits of a result."""
    return evenly(inner, _DEEPEST_WORDS * mode.per_word, 16 * mode.per_word)


def blocking(matrices: Matrices, mode: Mode, left_is_half: bool, result_is_half: bool) -> Blocking:
    """For one thread."""
    rows, columns, inner = (extent.size for extent in matrices[1:])
    packing, depth = _left(matrices, mode, left_is_half), block_depth(inner, mode)
    row_bytes = mode.words(depth) * mode.word_bytes
    widest = max(1, second_level_cache_bytes() // 2 // row_bytes // WIDEST_PANEL) * WIDEST_PANEL
    keeps_sums = result_is_half and inner > depth
    chunk = evenly(rows, _CHUNK_ROWS, 48) if packing or keeps_sums else rows
    group = evenly(columns, _GROUP_COLUMNS, WIDEST_PANEL) if keeps_sums else columns
    span = evenly(group, widest, WIDEST_PANEL)
    a_offset = aligned(mode.packed_bytes(depth, span))
    sums_offset = a_offset + (aligned(chunk * (row_bytes + 16) + 64) if packing else 0)
    return Blocking(
        packing, depth, span, chunk, group, a_offset, sums_offset, sums_offset + keeps_sums * chunk * group * 4
    )


def _left(matrices: Matrices, mode: Mode, is_half: bool) -> Left:
    row, column = matrices.rows.strides[0], matrices.inner.strides[0]
    has_pairs = column == 1 and row % 2 == matrices.inner.size % 2 == 0
    is_words = has_pairs if mode is Mode.BFLOAT16 else not is_half
    if row == 1 and column != 1:
        return Left.AS_IS if is_words and column < _FAR else Left.STRIPS
    return Left.AS_IS if is_words else Left.ROWS


def gradient_shares(blocks: int, chunks: int, threads: int) -> tuple[int, int]:
    """The threads for blocks of a result that each sum chunks of terms, and how many share out the blocks."""
    if blocks % threads == 0 or blocks >= 8 * threads or chunks < blocks:
        return (min(threads, blocks),) * 2
    return min(threads, chunks), 1


def evenly(size: int, most: int, multiple: int) -> int:
    """The size of the fewest equal pieces that are no larger than `most`, rounded up to a multiple."""
    pieces = -(-size // most)
    return round_up(-(-size // pieces), multiple)
