"""When Winograd's method pays for a convolution, and the arguments of its kernels in `winograd.c`."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from mpipar._backends.c.blocking import evenly, gradient_shares
from mpipar._backends.c.launch import Launch
from mpipar._backends.c.library import Fixed
from mpipar._backends.c.tiles import WIDEST_PANEL, Mode, round_up
from mpipar._base import dtypes
from mpipar._compiler.program import ALIGNMENT, View
from mpipar._ir.primitive import Op
from mpipar._primitives.convolution import FILTERS, MAKERS, Geometry, by_role
from mpipar._primitives.windows import Slide

_BAND, _PLANES = 16, 16  # as winograd.c has them
_SPAN, _CHUNK = 128, 48
_GRADIENT_DEPTH, _GRADIENT_CHUNK = 64, 64

# Below any of these, the sums and differences cost about as much as is saved.
_FEWEST_CHANNELS, _FEWEST_PATCHES, _LEAST_GAIN = 32, 48, 1.3


class _Blocks(NamedTuple):
    """The fields of these names in `winograd.c`."""

    chunk: int
    depth: int
    span: int
    block_shares: int


def may_suit(op: Op) -> bool:
    """Whether it has 3 by 3 filters that step by one, over enough channels."""
    filters = by_role(MAKERS.index(op.primitive), op.operands, op.type)[FILTERS]
    return op.params["groups"] == 1 and op.params["slides"] == (Slide(3, 1, 1),) * 2 and _has_channels(filters.shape)


def before_convolving(direct: Launch, mode: Mode, geometry: Geometry, is_transposed: bool, has_addend: bool) -> Launch:
    """`direct` as the fallback of Winograd's kernel, or alone if this rank's blocks do not suit that."""
    source, filters, target, addend = direct.views
    if not _suits(filters, target, mode):
        return direct
    inner, columns, patches, parts = source.shape[1], target.shape[1], _patches(target), direct.parts
    span = evenly(columns, _SPAN, WIDEST_PANEL)
    block_shares = parts if -(-columns // span) % parts == 0 else 1
    chunk = evenly(-(-patches * block_shares // parts), _CHUNK, 6)
    margins = [2 - before if is_transposed else before for before in geometry.before]
    numbers, scratch_bytes = _numbers(source, target, margins, _Blocks(chunk, inner, span, block_shares), mode)
    numbers += [filters.dtype == dtypes.bfloat16, is_transposed, has_addend, addend.size == columns]
    first = Launch(Fixed("winograd.c", "convolve", mode), direct.views, numbers, parts, False, parts * scratch_bytes)
    return direct._replace(first=first, is_fallback=True)


def before_gradient(direct: Launch, mode: Mode, geometry: Geometry, threads: int) -> Launch:
    """The same for the gradient of the filters."""
    images, features, filters = direct.views
    if not _suits(filters, features, mode):
        return direct
    (columns, inner, *_), patches = filters.shape, _patches(features)
    chunk, depth = evenly(patches, _GRADIENT_CHUNK, 1), evenly(inner, _GRADIENT_DEPTH, _BAND)
    span = evenly(columns, _SPAN, WIDEST_PANEL)
    parts, block_shares = gradient_shares(-(-inner // depth) * -(-columns // span), -(-patches // chunk), threads)
    numbers, scratch_bytes = _numbers(
        images, features, geometry.before, _Blocks(chunk, depth, span, block_shares), mode
    )
    copies, kernel = parts // block_shares - 1, Fixed("winograd.c", "filter_gradient", mode)
    first = Launch(
        kernel, direct.views, numbers, parts, copies > 0, parts * scratch_bytes + copies * filters.buffer.nbytes
    )
    return direct._replace(first=first, is_fallback=True)


def _has_channels(filters: Sequence[int]) -> bool:
    return all(count >= _FEWEST_CHANNELS and count % _BAND == 0 for count in filters[:2])


def _suits(filters: View, target: View, mode: Mode) -> bool:
    """Never with bfloat16 instructions, for which the sums and differences would have to be rounded."""
    patches = _patches(target)
    taps = target.shape[0] * math.prod(3 * length - 2 for length in target.shape[2:])  # padding is never multiplied
    pays = patches >= _FEWEST_PATCHES and taps >= _LEAST_GAIN * _PLANES * patches
    return pays and mode is not Mode.BFLOAT16 and _has_channels(filters.shape)


def _patches(target: View) -> int:
    return target.shape[0] * math.prod(-(-length // 2) for length in target.shape[2:])


def _numbers(source: View, target: View, margins: Sequence[int], blocks: _Blocks, mode: Mode) -> tuple[list[int], int]:
    """The start of `sizes`, and one thread's scratch bytes."""
    chunk, depth, span, _ = blocks
    row_bytes, span_bytes = depth * mode.word_bytes + ALIGNMENT, round_up(span, WIDEST_PANEL) * mode.word_bytes
    planes = chunk * row_bytes, depth * span_bytes, chunk * span_bytes
    offsets = [0, *accumulate(_PLANES * (nbytes + ALIGNMENT) for nbytes in planes)]
    images = [n for x in (source, target) for n in (*x.shape[2:], x.shape[1], x.dtype == dtypes.bfloat16)]
    return [source.shape[0], *margins, *images, *blocks, *offsets], offsets[-1]
