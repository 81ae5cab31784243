"""How the windows of convolutions and pooling move over images [batch, channels, *lengths].

Along a dim, tap `k` of the window at place `i` meets element `i * stride + k * dilation - before`, if that exists.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mpipar._ir.primitive import Op
from mpipar._sharding.crossing import Reach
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


def elements_met(length: int, places: int, slide: Slide, before: int) -> Reach:
    """The elements that the windows of each block of places meet."""

    def reach(counts: Shape) -> tuple[np.ndarray, np.ndarray]:
        own = edges(places, counts)
        start = np.clip(own[:-1] * slide.stride - before, 0, length)
        stop = np.clip((own[1:] - 1) * slide.stride - before + slide.span, 0, length)
        return start, np.where(own[:-1] < own[1:], stop, start)

    return reach


def places_met(length: int, places: int, slide: Slide, before: int) -> Reach:
    """The places whose windows meet each block of elements."""

    def reach(counts: Shape) -> tuple[np.ndarray, np.ndarray]:
        own = edges(length, counts)
        start = np.clip((own[:-1] + before - slide.span) // slide.stride + 1, 0, places)
        stop = np.clip((own[1:] - 1 + before) // slide.stride + 1, 0, places)
        return start, np.where(own[:-1] < own[1:], stop, start)

    return reach


def needs_no_halo(length: int, places: int, slide: Slide, before: int) -> Callable[[Shape], bool]:
    """Nothing is sent if the windows of each rank meet only its own elements, and padding."""

    def fits(counts: Shape) -> bool:
        held, (start, stop) = edges(length, counts), elements_met(length, places, slide, before)(counts)
        return bool((((held[:-1] <= start) & (stop <= held[1:])) | (start == stop)).all())

    return fits


def local_margins(op: Op, first_element: Shape, first_place: Shape) -> Shape:
    """`before` for the blocks that begin at these indices. It is negative where the first window begins inside."""
    firsts = zip(op.params["before"], first_element[2:], first_place[2:], op.params["slides"])
    return tuple(margin + element - place * slide.stride for margin, element, place, slide in firsts)
