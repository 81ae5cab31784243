"""How the windows of convolutions and pooling move over images [batch, channels, *lengths].

Along a dim, tap `k` of the window at place `i` meets element `i * stride + k * dilation - before`, if that exists.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mpipar._ir.primitive import Op
from mpipar._sharding.layout import Shape, edges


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


def needs_no_halo(length: int, places: int, slide: Slide, before: int) -> Callable[[Shape], bool]:
    """A cut survives if the windows of each rank meet only its own elements, and padding."""

    def fits(counts: Shape) -> bool:
        held, own = edges(length, counts), edges(places, counts)
        start = np.clip(own[:-1] * slide.stride - before, 0, length)
        stop = np.clip((own[1:] - 1) * slide.stride - before + slide.span, 0, length)
        return bool((((held[:-1] <= start) & (stop <= held[1:])) | (own[:-1] == own[1:]) | (start == stop)).all())

    return fits


def local_margins(op: Op, first_element: Shape, first_place: Shape) -> Shape:
    """`before` for the blocks that begin at these indices. It is negative where the first window begins inside."""
    firsts = zip(op.params["before"], first_element[2:], first_place[2:], op.params["slides"])
    return tuple(margin + element - place * slide.stride for margin, element, place, slide in firsts)
