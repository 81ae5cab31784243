"""The walks over channels-last images that `boxes.h` reads."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from mpipar._compiler.program import View
from mpipar._primitives.convolution import Geometry, Line, lines_of_phases
from mpipar._sharding.layout import Shape, row_major

DIMS = 3
"""The kernels always walk this many dims, of which the first may have one pixel."""


class _Run(NamedTuple):
    """`run` in boxes.h."""

    pixels: int
    to: int
    to_step: int
    source: int
    source_step: int
    taps: int
    tap: int
    tap_step: int
    reach: int


def channels_last(ndim: int) -> Shape:
    """The order in memory that the kernels for images read and write."""
    return (0, *range(2, ndim), 1)


def pixel_walk(source: View, target: View, geometry: Geometry, is_transposed: bool, chunk: int) -> list[int]:
    """`pixel_walk` in boxes.h, which takes `chunk` images at a time."""
    lengths, places, taps = source.shape[2:], target.shape[2:], tuple(slide.size for slide in geometry.slides)
    steps = zip(*map(row_major, (places, lengths, taps)))
    runs = [[_Run(1, 0, 0, 0, 0, 1, 0, 0, 0)]] * (DIMS - len(taps))
    for length, count, slide, before, step in zip(lengths, places, geometry.slides, geometry.before, steps):
        plain = [Line(range(count), range(slide.size), slide, before)]
        runs.append([*_runs(lines_of_phases(count, slide, before) if is_transposed else plain, length, step)])
    sizes = [source.shape[0], chunk, *map(math.prod, (lengths, places, taps)), *map(len, runs)]
    return sizes + [number for dim in runs for run in dim for number in run]


def _runs(lines: Iterable[Line], length: int, steps: Sequence[int]) -> Iterator[_Run]:
    to, source, tap = steps
    for line in lines:
        stride, dilation, done = line.slide.stride, line.slide.dilation, 0
        for inside, count in _taps_inside(line, length):
            pixels, taps = line.pixels[done:], line.taps[inside.start :]
            first = done * stride + inside.start * dilation - line.before
            walks = pixels.start * to, pixels.step * to, first * source, stride * source
            yield _Run(count, *walks, len(inside), taps.start * tap, taps.step * tap, dilation * source)
            done += count


def _taps_inside(line: Line, length: int) -> Iterator[tuple[range, int]]:
    """The taps that meet a source of this length, and for how many pixels in a row they are the same."""
    (size, stride, dilation), count = line.slide, len(line.pixels)

    def inside(pixel: int) -> range:
        first = pixel * stride - line.before
        return range(max(-(first // dilation), 0), min((length - 1 - first) // dilation + 1, size))

    # They change only where a tap enters or leaves the source.
    crossings = (-((tap * dilation - line.before - edge) // stride) for tap in range(size) for edge in (0, length))
    bounds = sorted({0, count, *(pixel for pixel in crossings if 0 < pixel < count)})
    return ((inside(start), stop - start) for start, stop in itertools.pairwise(bounds))
