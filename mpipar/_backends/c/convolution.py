"""The arguments of the kernels that convolve, plain or transposed, in `convolution.c` and `depthwise.c`."""

import enum
import math
from collections.abc import Mapping, Sequence

from mpipar._backends.c import winograd
from mpipar._backends.c.blocking import DEEPEST, evenly
from mpipar._backends.c.boxes import channels_last, pixel_walk
from mpipar._backends.c.epilogue import with_epilogue
from mpipar._backends.c.launch import KernelPattern, Launch, shares
from mpipar._backends.c.library import Fixed
from mpipar._backends.c.processor import second_level_cache_bytes
from mpipar._backends.c.tiles import WIDEST_PANEL, Mode, round_up, tile_mode
from mpipar._base import dtypes
from mpipar._compiler.program import Call, View, aligned
from mpipar._ir.graph import Node, Value
from mpipar._ir.primitive import Op
from mpipar._primitives.convolution import FEATURES, FILTERS, MAKERS, by_role, convolve, local_geometry
from mpipar._sharding.layout import Shape

_CACHED_PIXELS = 256
"""Small images are walked together up to about this many pixels, so that their borders still fill tiles."""
_PIXELS_PER_PACKING = 4096
"""If the filters must be packed again for each chunk of images, a chunk has about this many."""


def _is_depthwise(op: Op) -> bool:
    """Whether each channel has one filter of its own."""
    filters = by_role(MAKERS.index(op.primitive), op.operands, op.type)[FILTERS]
    return op.params["groups"] == filters.shape[0] > 1 and filters.shape[1] == 1


def depthwise_numbers(views: Sequence[View], taps: int, has_addend: bool = False) -> tuple[list[int], int]:
    """`sizes` in depthwise.c for a source, another operand, a target and an addend, and a thread's scratch bytes."""
    channels = views[0].shape[1]
    tables_offset = aligned(8 * taps * round_up(channels, 16))
    scratch_bytes = tables_offset + aligned(16 * taps)
    numbers = [channels, *(view.dtype == dtypes.bfloat16 for view in views[:3])]
    return [*numbers, has_addend, has_addend and views[3].size > channels, tables_offset, scratch_bytes], scratch_bytes


class Method(enum.Enum):
    """How a convolution is computed."""

    DIRECT = enum.auto()
    DEPTHWISE = enum.auto()
    WINOGRAD = enum.auto()


def method_for(op: Op) -> Method:
    """The same on all ranks. One whose blocks do not suit Winograd's method goes the direct way."""
    return Method.DEPTHWISE if _is_depthwise(op) else Method.WINOGRAD if winograd.may_suit(op) else Method.DIRECT


class Convolution(KernelPattern):
    """A convolution or its transpose, with its epilogue. The addend is a bias, or as large as the result."""

    def __init__(self, method: Method) -> None:
        self._method = method
        # Depthwise vectors overlap, and Winograd's work may be done over. Either would add twice.
        self.overwritable = (2,) if method is Method.DIRECT else ()

    def match(self, node: Node, uses: Mapping[Value, int]) -> Sequence[Node] | None:
        """The call, and what follows it."""

        def is_taken(op: Op) -> bool:
            return op.primitive in MAKERS and op.primitive is not MAKERS[FILTERS] and method_for(op) is self._method

        def can_add(addend: Value, op: Op) -> bool:
            shape = op.type.shape
            return addend.shape in (shape, (shape[1], *(1,) * (len(shape) - 2)))

        return with_epilogue(node, uses, is_taken, can_add)

    def result_orders(self, nodes: Sequence[Node]) -> dict[int, Shape]:
        """Channels last."""
        return {0: channels_last(nodes[0].op.type.ndim)}

    def memory_orders(self, nodes: Sequence[Node], inputs: Sequence[View], outputs: Sequence[View]) -> dict[int, Shape]:
        """Channels last, but for the filters and a bias."""
        filters, ndim = int(nodes[0].op.primitive is convolve), len(outputs[0].shape)
        return {
            at: channels_last(ndim) if at != filters and len(view.shape) == ndim else tuple(range(len(view.shape)))
            for at, view in enumerate(inputs)
        }

    def lower(self, call: Call, rank: int, threads: int) -> Launch | None:
        """None for integers, and for sums that are empty or very long."""
        op, block, (target,) = call.step.op, call.step.op.block(rank), call.outputs
        made = MAKERS.index(op.primitive)
        source, filters = call.inputs[:2] if made == FEATURES else call.inputs[1::-1]
        mode = tile_mode(source.dtype, filters.dtype)
        if mode is None or block is None or not (source.size and filters.size):
            return None
        geometry, taps = local_geometry(block, made, filters.shape[0]), math.prod(filters.shape[2:])
        terms = taps * source.shape[1] // geometry.groups
        if terms > DEEPEST and mode is not Mode.FLOAT64:
            return None
        views, has_addend = [source, filters, target, call.inputs[-1]], len(call.inputs) > 2
        parts = shares(target.size * -(-terms // 32), threads)
        is_depthwise = self._method is Method.DEPTHWISE
        if is_depthwise:
            mode, chunk = Mode.FLOAT64 if mode is Mode.FLOAT64 else Mode.FLOAT32, images_for(_CACHED_PIXELS, target)
            numbers, scratch_bytes = depthwise_numbers(views, taps, has_addend)
        else:
            numbers, scratch_bytes, chunk = _numbers(views, mode, geometry.groups, made != FEATURES, has_addend, parts)
        numbers += pixel_walk(source, target, geometry, made != FEATURES, chunk)
        kernel = Fixed("depthwise.c" if is_depthwise else "convolution.c", "convolve", mode)
        direct = Launch(kernel, views, numbers, parts, scratch_bytes=parts * scratch_bytes)
        if self._method is Method.WINOGRAD:
            return winograd.before_convolving(direct, mode, geometry, made != FEATURES, has_addend)
        return direct


CONVOLUTIONS = tuple(map(Convolution, Method))


def images_for(pixels: int, images: View) -> int:
    """How many images to take at a time, for about this many pixels."""
    return evenly(images.shape[0], max(1, pixels // max(math.prod(images.shape[2:]), 1)), 1)


def _numbers(
    views: Sequence[View], mode: Mode, groups: int, is_transposed: bool, has_addend: bool, parts: int
) -> tuple[list[int], int, int]:
    """`sizes` in convolution.c, one thread's scratch bytes, and the images of a chunk."""
    source, filters, target, addend = views
    inner, columns, taps = source.shape[1] // groups, target.shape[1] // groups, math.prod(filters.shape[2:])
    is_half = [view.dtype == dtypes.bfloat16 for view in views[:3]]
    room = second_level_cache_bytes() // 2 // mode.word_bytes // taps
    deepest = inner if is_half[2] else max(room // WIDEST_PANEL // 16, 1) * 16 * mode.per_word  # rounded only once
    depth = inner if inner <= deepest else evenly(inner, deepest, 16 * mode.per_word)
    span = evenly(columns, max(room // mode.words(depth) // WIDEST_PANEL, 1) * WIDEST_PANEL, WIDEST_PANEL)
    is_packed_once = groups == 1 and depth >= inner and span >= columns
    chunk = images_for(_CACHED_PIXELS if is_packed_once else _PIXELS_PER_PACKING, target)

    units = groups * -(-columns // WIDEST_PANEL)
    column_shares = parts if units % parts == 0 and target.size // target.shape[1] < 8 * columns else 1
    converts = inner % 2 == 1 if mode is Mode.BFLOAT16 else is_half[0]
    converted_offset = aligned(taps * mode.packed_bytes(depth, span))
    converted_words = converts * chunk * math.prod(source.shape[2:]) * groups * mode.words(inner)
    tables_offset = converted_offset + aligned(converted_words * mode.word_bytes)
    scratch_bytes = tables_offset + aligned(16 * taps)
    filter_steps = (columns * taps, taps) if is_transposed else (taps, inner * taps)
    numbers = [groups, inner, columns, *is_half, *filter_steps, has_addend, addend.size > target.shape[1]]
    numbers += [depth, span, column_shares, converts, converted_offset, tables_offset, scratch_bytes]
    return numbers, scratch_bytes, chunk
