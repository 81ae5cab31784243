"""The arguments of the kernels that sum the gradient of filters over pixels, in `convolution.c` and `depthwise.c`."""

import math
from collections.abc import Sequence

from mpipar._backends.c import winograd
from mpipar._backends.c.blocking import evenly, gradient_shares
from mpipar._backends.c.boxes import DIMS, channels_last, pixel_walk
from mpipar._backends.c.convolution import Method, depthwise_numbers, images_for, method_for
from mpipar._backends.c.launch import Launch, SingleCall, shares
from mpipar._backends.c.library import Fixed
from mpipar._backends.c.processor import second_level_cache_bytes
from mpipar._backends.c.tiles import WIDEST_PANEL, Mode, round_up, tile_mode
from mpipar._base import dtypes
from mpipar._compiler.program import ALIGNMENT, Call, View, aligned
from mpipar._ir.graph import Node
from mpipar._primitives.convolution import FILTERS, Geometry, filter_gradient, local_geometry
from mpipar._primitives.windows import Slide
from mpipar._sharding.layout import Shape

_CHUNK_PIXELS = 256
"""The terms of a tile's sum."""
_DEEPEST_CHANNELS = 96
_FEW_CHANNELS = 12
"""Fewer do not fill the rows of tiles, so the taps are rows too."""


class _FilterGradient(SingleCall):
    def memory_orders(self, nodes: Sequence[Node], inputs: Sequence[View], outputs: Sequence[View]) -> dict[int, Shape]:
        return dict.fromkeys(range(2), channels_last(len(outputs[0].shape)))


def _lower(call: Call, rank: int, threads: int) -> Launch | None:
    (images, features), (filters,), block = call.inputs, call.outputs, call.step.op.block(rank)
    mode = tile_mode(images.dtype, features.dtype)
    if mode is None or block is None or not (images.size and features.size):
        return None
    views, geometry = [images, features, filters], local_geometry(block, FILTERS, filters.shape[0])
    parts = shares(features.size * -(-math.prod(filters.shape[1:]) // 32), threads)
    if (method := method_for(call.step.op)) is not Method.DEPTHWISE:
        direct = _launch(views, geometry, mode, parts)
        return winograd.before_gradient(direct, mode, geometry, parts) if method is Method.WINOGRAD else direct
    numbers, scratch_bytes = depthwise_numbers(views, math.prod(filters.shape[2:]))
    numbers += pixel_walk(images, features, geometry, False, images_for(_CHUNK_PIXELS, features))
    kernel = Fixed("depthwise.c", "filter_gradient", Mode.FLOAT64 if mode is Mode.FLOAT64 else Mode.FLOAT32)
    return Launch(kernel, views, numbers, parts, True, parts * scratch_bytes)


def _chunk(sizes: Shape) -> list[int]:
    """A box of about `_CHUNK_PIXELS`, of whole lines if they are short."""
    box: list[int] = []
    for size in reversed(sizes):
        box.insert(0, evenly(size, max(_CHUNK_PIXELS // math.prod(box), 1), 1))
    return box


def _launch(views: list[View], geometry: Geometry, mode: Mode, parts: int) -> Launch:
    """The numbers are `gradient_sizes` in convolution.c."""
    (images, features, filters), groups, absent = views, geometry.groups, DIMS - len(geometry.slides)
    slides, before = (Slide(1, 1, 1),) * absent + geometry.slides, (0,) * absent + geometry.before
    lengths, places, steps = ((1,) * absent + x[2:] for x in (images.shape, features.shape, images.strides))
    inner, columns, taps = filters.shape[1], filters.shape[0] // groups, math.prod(filters.shape[2:])
    counts = (mode.words(images.shape[0]), *places)
    chunk, *box = _chunk(counts)
    depth = evenly(inner, _DEEPEST_CHANNELS, 1) if inner % 48 and inner % 64 else 64 if inner % 48 else 48
    room = second_level_cache_bytes() // 2 // mode.word_bytes // (taps * depth)
    span = evenly(columns, max(room // WIDEST_PANEL, 1) * WIDEST_PANEL, WIDEST_PANEL)

    blocks = groups * -(-inner // depth) * -(-columns // span)
    chunks = math.prod(-(-count // size) for count, size in zip(counts, (chunk, *box)))
    parts, block_shares = gradient_shares(blocks, chunks, parts)

    met = chunk * math.prod((count - 1) * slide.stride + slide.span for count, slide in zip(box, slides))
    features_offset = aligned(met * (round_up(depth, 16) + 16) * mode.word_bytes) + ALIGNMENT
    sums_offset = features_offset + chunk * math.prod(box) * WIDEST_PANEL * mode.word_bytes + ALIGNMENT
    tables_offset = sums_offset + span * depth * taps * mode.word_bytes
    scratch_bytes = tables_offset + aligned(8 * (2 * chunk * box[0] * box[1] + depth * taps))
    numbers = [images.shape[0], images.strides[0], groups, inner, columns]
    numbers += [images.dtype == dtypes.bfloat16, features.dtype == dtypes.bfloat16, chunk, depth, span]
    numbers += [inner < _FEW_CHANNELS, block_shares]
    numbers += [features_offset, sums_offset, tables_offset, scratch_bytes]
    for length, count, slide, margin, size, step in zip(lengths, places, slides, before, box, steps):
        numbers += [length, count, *slide, margin, size, step]
    copies = parts // block_shares - 1
    kernel = Fixed("convolution.c", "filter_gradient", mode)
    return Launch(kernel, views, numbers, parts, copies > 0, parts * scratch_bytes + copies * filters.buffer.nbytes)


FILTER_GRADIENT = _FilterGradient((filter_gradient,), _lower)
