"""Maxima and sums of sliding windows, and the transpose of the sum.

They relate images [batch, channels, *lengths] to results [batch, channels, *places]; `shape` is that of the one which
is made. The sum and its transpose may be given two more operands: images, and the maxima of their windows. An element
is then multiplied by 1 in the windows whose maximum it equals, and by 0 in the others.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from mpipar._base import dtypes
from mpipar._ir.graph import Value, constant
from mpipar._ir.primitive import Block, Primitive
from mpipar._primitives.elementwise import cast, divide
from mpipar._primitives.summation import LONGEST_RUN
from mpipar._primitives.windows import Slide, Slides, elements_met, local_margins, needs_no_halo, places_met
from mpipar._sharding.crossing import Halos
from mpipar._sharding.layout import Shape, TensorType
from mpipar._sharding.rule import Factor, Rule, all_but

Index = tuple[Any, ...]


def _images_position(types: tuple[TensorType, ...]) -> int:
    """Which operand of a maximum or a sum has the shape of the images. A sum's first may be a scalar."""
    return int(not types[0].ndim)


def _rule(*types: TensorType, slides: Slides, before: Shape, shape: Shape, spreads: bool, is_linear: bool) -> Rule:
    images, pooled = (shape, types[0].shape) if spreads else (types[_images_position(types)].shape, shape)
    dims = all_but(len(shape))
    fits: dict[Factor, Any] = dict(zip(dims[2:], map(needs_no_halo, images[2:], pooled[2:], slides, before)))
    operands = tuple(dims[: type.ndim] for type in types)
    reaches = [*map(places_met if spreads else elements_met, images[2:], pooled[2:], slides, before)]
    read = [at for at in (0, 2 if spreads else 1) if at < len(types) and types[at].ndim]
    halos = Halos({(at, dim): reach for at in read for dim, reach in enumerate(reaches, 2)})
    return Rule(
        shape, types[0].dtype, operands, dims, ((0,),) if is_linear else (), fits=fits, crossing=halos, examples=0
    )


def local_geometry(block: Block, shapes: Sequence[Shape]) -> tuple[Shape, Shape]:
    """The padding before this rank's block of the images, and the lengths of the one of `shapes` that is read."""
    op, at = block.op, _images_position(block.op.operands)
    starts = block.start, block.operand_starts[at]
    elements, places = starts if op.primitive is window_spread else starts[::-1]
    return local_margins(op, elements, places), shapes[at][2:]


def accumulator(dtype: np.dtype, slides: Slides) -> np.dtype:
    """The dtype in which a window is summed."""
    return dtypes.float64 if math.prod(slide.size for slide in slides) > LONGEST_RUN else dtypes.computing(dtype)


def _taps(block: Block, slides: Slides, *arrays: np.ndarray) -> Iterator[tuple[Index, Index]]:
    """For each tap, the elements that it meets and the places at which it does."""

    def along(length: int, places: int, slide: Slide, before: int) -> Iterator[tuple[slice, slice]]:
        for offset in range(-before, slide.span - before, slide.dilation):
            first, stop = max(-(offset // slide.stride), 0), min((length - 1 - offset) // slide.stride + 1, places)
            if first < stop:
                last = (stop - 1) * slide.stride + offset
                yield slice(first * slide.stride + offset, last + 1, slide.stride), slice(first, stop)

    before, read = local_geometry(block, [x.shape for x in arrays])
    sizes = (block.shape[2:], read) if block.op.primitive is window_spread else (read, block.shape[2:])
    for dims in itertools.product(*map(along, *sizes, slides, before)):
        elements, places = zip(*dims)
        yield (..., *elements), (..., *places)


def _max(block: Block, x: np.ndarray, slides: Slides, **_: Shape) -> np.ndarray:
    wide = x.astype(dtypes.computing(x.dtype), copy=False)
    peaks = np.full(block.shape, dtypes.extreme(wide.dtype, highest=False), wide.dtype)
    for elements, places in _taps(block, slides, x):
        np.maximum(peaks[places], wide[elements], out=peaks[places])
    return peaks.astype(x.dtype, copy=False)


def _sum(block: Block, x: np.ndarray, *contest: np.ndarray, slides: Slides, spreads: bool, **_: Shape) -> np.ndarray:
    total = np.zeros(block.shape, accumulator(x.dtype, slides))
    for elements, places in _taps(block, slides, x, *contest):
        source, target = (places, elements) if spreads else (elements, places)
        term = x[source] if x.ndim else x
        total[target] += term * (contest[0][elements] == contest[1][places]).astype(x.dtype) if contest else term
    return total.astype(x.dtype, copy=False)


def _max_gradient(index: int, g: Value, peaks: Value, x: Value, shape: Shape, **params: Any) -> Value:
    """Ties share the gradient equally."""
    wide = dtypes.computing(x.dtype)
    winners = window_sum(constant(1, wide), x, peaks, shape=shape, **params)
    share = divide(g if g.dtype == wide else cast(g, dtype=wide), winners)
    spread = window_spread(share, x, peaks, shape=x.shape, hint=x.type.layout, **params)
    return spread if wide == x.dtype else cast(spread, dtype=x.dtype)


def _sum_gradient(index: int, g: Value, out: Value, x: Value, *contest: Value, shape: Shape, **params: Any) -> Any:
    return None if index else window_spread(g, *contest, shape=x.shape, hint=x.type.layout, **params)


def _spread_gradient(index: int, g: Value, out: Value, x: Value, *contest: Value, shape: Shape, **params: Any) -> Any:
    return None if index else window_sum(g, *contest, shape=x.shape, **params)


window_max = Primitive(
    "window_max", partial(_rule, spreads=False, is_linear=False), _max, _max_gradient, takes_complex=False
)
window_sum = Primitive(
    "window_sum",
    partial(_rule, spreads=False, is_linear=True),
    partial(_sum, spreads=False),
    _sum_gradient,
    takes_complex=False,
)
window_spread = Primitive(
    "window_spread", partial(_rule, spreads=True, is_linear=True), partial(_sum, spreads=True), _spread_gradient
)
