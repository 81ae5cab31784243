"""Sliding windows over the last dims, as a strided view, and their transpose."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from mpipar._base import dtypes
from mpipar._ir.primitive import Block, Primitive
from mpipar._sharding.layout import Shape, TensorType, edges
from mpipar._sharding.rule import Factors, Rule, all_but


class Slide(NamedTuple):
    """How a window moves along one dim."""

    size: int
    stride: int
    dilation: int

    @property
    def span(self) -> int:
        """The length from a window's first element to its last."""
        return (self.size - 1) * self.dilation + 1

    def places(self, length: int) -> int:
        """How many windows a dim of this length has."""
        return (length - self.span) // self.stride + 1


Slides = tuple[Slide, ...]


def _within(length: int, slide: Slide) -> Callable[[Shape], bool]:
    """A cut survives if each block of windows lies within the same rank's block of the dim."""

    def fits(counts: Shape) -> bool:
        whole, part = edges(length, counts), edges(slide.places(length), counts)
        inside = (whole[:-1] <= part[:-1] * slide.stride) & ((part[1:] - 1) * slide.stride + slide.span <= whole[1:])
        return bool((inside | (part[:-1] == part[1:])).all())

    return fits


def _rule(x: TensorType, plain: Shape, slides: Slides, transposed: bool) -> Rule:
    lead = len(plain) - len(slides)
    slid = list(zip(plain[lead:], slides))
    shape = (*plain[:lead], *(slide.size for slide in slides), *(slide.places(length) for length, slide in slid))
    dims = all_but(len(plain))
    factors: Factors = (*dims[:lead], *(None,) * len(slides), *dims[lead:])
    fits = {dim: _within(length, slide) for dim, (length, slide) in zip(dims[lead:], slid)}
    if transposed:
        return Rule(plain, x.dtype, (factors,), dims, ((0,),), fits=fits)
    return Rule(shape, x.dtype, (dims,), factors, ((0,),), fits=fits)


def placed(plain_start: Shape, windows_start: Shape, strides: Shape, slides: Slides) -> tuple[int, Shape]:
    """The offset and strides of a block of windows within a block of the plain tensor that has these strides."""
    lead = len(strides) - len(slides)
    slid = list(zip(slides, strides[lead:]))
    firsts = zip(windows_start[lead + len(slides) :], plain_start[lead:], slid)
    offset = sum((first * slide.stride - origin) * step for first, origin, (slide, step) in firsts)
    return offset, (*strides[:lead], *(s.dilation * step for s, step in slid), *(s.stride * step for s, step in slid))


def _seen_through(plain: np.ndarray, plain_start: Shape, start: Shape, shape: Shape, slides: Slides) -> np.ndarray:
    """A block of windows, as a view of a contiguous block of the plain tensor."""
    offset, strides = placed(plain_start, start, plain.strides, slides)
    return as_strided(plain.reshape(-1)[offset // plain.itemsize :], shape, strides)


def _windows(block: Block, x: np.ndarray, slides: Slides) -> np.ndarray:
    if 0 in block.shape:
        return np.zeros(block.shape, x.dtype)
    bits = np.ascontiguousarray(x).view(f"u{x.itemsize}")  # as_strided does not know bfloat16
    return _seen_through(bits, block.operand_starts[0], block.start, block.shape, slides).view(x.dtype)


def _overlap_add(block: Block, x: np.ndarray, slides: Slides, shape: Shape) -> np.ndarray:
    total = np.zeros(block.shape, dtypes.computing(x.dtype))
    if x.size:
        target = _seen_through(total, block.start, block.operand_starts[0], x.shape, slides)
        for element in np.ndindex(*(slide.size for slide in slides)):  # one element of each window: these never overlap
            at = (..., *element, *(slice(None),) * len(slides))
            target[at] += x[at]
    return total.astype(x.dtype, copy=False)


# [..., H, W] becomes [..., window height, window width, windows down, windows across].
windows = Primitive(
    "windows",
    lambda x, slides: _rule(x, x.shape, slides, transposed=False),
    _windows,
    lambda index, g, out, x, slides: overlap_add(g, slides=slides, shape=x.shape, hint=x.type.layout),
    view=lambda block, shape, strides, slides: placed(block.operand_starts[0], block.start, strides, slides),
)

# Each element of `shape` is the sum of its places in all the windows.
overlap_add = Primitive(
    "overlap_add",
    lambda x, slides, shape: _rule(x, shape, slides, transposed=True),
    _overlap_add,
    lambda index, g, out, x, slides, shape: windows(g, slides=slides),
)
