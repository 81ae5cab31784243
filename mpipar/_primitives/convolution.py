"""Convolution in any number of dims, and its two transposes. The three are each other's gradients.

They relate images [batch, channels, *lengths], filters [out channels, channels / groups, *taps] and features
[batch, out channels, *places]. Each takes two of these, in that order, and gives the third, whose shape is `shape`.
With `dtype=float32` that is the dtype of the result, and either operand may be half precision.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mpipar._ir.graph import Value
from mpipar._ir.primitive import Block, Kind, Op, Primitive
from mpipar._primitives.summation import blocked_matmul
from mpipar._primitives.windows import Slide, Slides, elements_met, local_margins, needs_no_halo, places_met
from mpipar._sharding.crossing import Halos
from mpipar._sharding.layout import Shape, TensorType, edges, largest_block
from mpipar._sharding.rule import Factor, Factors, Rule

Item = TypeVar("Item")
IMAGES, FILTERS, FEATURES = range(3)

_UNFOLDED_ELEMENTS = 1 << 19
"""NumPy copies the windows of about this many elements at a time."""


class Geometry(NamedTuple):
    """How the blocks of one rank meet."""

    slides: Slides
    before: Shape
    groups: int


class Line(NamedTuple):
    """Along one dim, pixels of a target that are a convolution of the source with some taps of the filters."""

    pixels: range
    taps: range
    slide: Slide
    before: int


def by_role(made: int, operands: Sequence[Item], result: Item) -> list[Item]:
    """The images, filters and features of a call that makes one of them."""
    return [*operands[:made], result, *operands[made:]]


def local_geometry(block: Block, made: int, filters: int) -> Geometry:
    """The geometry on a rank that holds this many filters, at least one."""
    op = block.op
    slides, groups = op.params["slides"], op.params["groups"]
    images, _, features = by_role(made, block.operand_starts, block.start)
    all_filters = by_role(made, op.operands, op.type)[FILTERS].shape[0]
    return Geometry(slides, local_margins(op, images, features), filters * groups // all_filters if groups > 1 else 1)


def lines_of_phases(length: int, slide: Slide, before: int) -> Iterator[Line]:
    """A transposed convolution along a dim of the images, as a plain one for each remainder of the stride.

    Some remainders may have no taps.
    """
    size, stride, dilation = slide
    common = math.gcd(stride, dilation)
    for first in range(min(stride, length)):
        last = max((tap for tap in range(size) if (first + before - tap * dilation) % stride == 0), default=-1)
        taps, margin = range(last, -1, -stride // common), (last * dilation - first - before) // stride
        yield Line(range(first, length, stride), taps, Slide(len(taps), 1, dilation // common), margin)


def _keeps_groups_whole(groups: int, *channels: int) -> Callable[[Shape], bool]:
    return lambda counts: all(np.array_equal(edges(n, counts), edges(groups, counts) * n // groups) for n in channels)


def _rule(
    made: int, a: TensorType, b: TensorType, slides: Slides, before: Shape, groups: int, shape: Shape, dtype: np.dtype
) -> Rule:
    images, _, features = by_role(made, (a.shape, b.shape), shape)
    dims = range(len(slides))
    fits: dict[Factor, Callable[[Shape], bool]]
    fits = dict(zip(dims, map(needs_no_halo, images[2:], features[2:], slides, before)))
    taken, summed, given = ("in", "in", "out") if groups == 1 else ("group", None, "group")
    if groups > 1:
        fits["group"] = _keeps_groups_whole(groups, images[1], features[1])
    factors: list[Factors] = [("batch", taken, *dims), (given, summed, *(None for _ in dims)), ("batch", given, *dims)]
    result = factors.pop(made)
    operand, met = (1, places_met) if made == IMAGES else (0, elements_met)
    reaches = map(met, images[2:], features[2:], slides, before)
    halos = Halos({(operand, dim): reach for dim, reach in enumerate(reaches, 2)})
    return Rule(
        shape,
        dtype,
        tuple(factors),
        result,
        ((0,), (1,)),
        fits=fits,
        crossing=halos,
        must_fit=("group",),
        examples="batch",
    )


def _unfolded(images: np.ndarray, places: Shape, geometry: Geometry) -> Iterator[tuple[tuple[slice, ...], np.ndarray]]:
    """Bands of the features, each as its index and its windows: [groups, channels x taps, images x places]."""
    slides, dims = geometry.slides, len(places)
    depth = images.shape[1] * math.prod(slide.size for slide in slides)
    rows = max(_UNFOLDED_ELEMENTS // (depth * math.prod(places[1:])), 1)
    count = max(rows // places[0], 1)
    steps = (*(slice(None, None, s.stride) for s in slides), *(slice(None, None, s.dilation) for s in slides))
    for image, row in itertools.product(range(0, len(images), count), range(0, places[0], rows)):
        some, band = images[image : image + count], (min(rows, places[0] - row), *places[1:])
        origins = (row * slides[0].stride - geometry.before[0], *(-margin for margin in geometry.before[1:]))
        padded = _cropped(some, origins, tuple((n - 1) * s.stride + s.span for n, s in zip(band, slides)))
        windows = sliding_window_view(padded, [s.span for s in slides], range(2, 2 + dims))[(..., *steps)]  # type: ignore[call-overload]
        columns = windows.transpose(1, *range(2 + dims, 2 + 2 * dims), 0, *range(2, 2 + dims))
        index = slice(image, image + count), slice(None), slice(row, row + rows)
        yield index, columns.reshape(geometry.groups, depth // geometry.groups, -1)


def _cropped(images: np.ndarray, origins: Shape, lengths: Shape) -> np.ndarray:
    """A box of each image, with zeros where it reaches outside."""
    inside = _part(images, [slice(max(at, 0), max(at + n, 0)) for at, n in zip(origins, lengths)])
    if inside.shape[2:] == lengths:
        return inside
    box = np.zeros((*images.shape[:2], *lengths), images.dtype)
    _part(box, [slice(max(-at, 0), max(-at, 0) + n) for at, n in zip(origins, inside.shape[2:])])[...] = inside
    return box


def _part(images: np.ndarray, slices: list[slice]) -> np.ndarray:
    return images[(slice(None), slice(None), *slices)]


def _fill_features(images: np.ndarray, filters: np.ndarray, features: np.ndarray, geometry: Geometry) -> None:
    rows = filters.reshape(geometry.groups, len(filters) // geometry.groups, -1)
    for index, columns in _unfolded(images, features.shape[2:], geometry):
        band = features[index].swapaxes(0, 1)
        band[...] = blocked_matmul(rows, columns).reshape(band.shape)


def _fill_images(images: np.ndarray, filters: np.ndarray, features: np.ndarray, geometry: Geometry) -> None:
    grouped = filters.reshape(geometry.groups, -1, *filters.shape[1:])
    swapped = grouped.swapaxes(1, 2).reshape(images.shape[1], -1, *filters.shape[2:])
    for lines in itertools.product(*map(lines_of_phases, images.shape[2:], geometry.slides, geometry.before)):
        pixels, taps, slides, before = zip(*lines)
        if all(taps):
            taken, filled = ([slice(r.start, None, r.step) for r in ranges] for ranges in (taps, pixels))
            _fill_features(
                features, _part(swapped, taken), _part(images, filled), Geometry(slides, before, geometry.groups)
            )


def _fill_filters(images: np.ndarray, filters: np.ndarray, features: np.ndarray, geometry: Geometry) -> None:
    total = np.zeros(filters.shape)
    for index, columns in _unfolded(images, features.shape[2:], geometry):
        rows = features[index].swapaxes(0, 1).reshape(geometry.groups, -1, columns.shape[2])
        total += blocked_matmul(rows, columns.swapaxes(1, 2)).reshape(total.shape)
    filters[...] = total


def _evaluate(made: int, block: Block, a: np.ndarray, b: np.ndarray, **_: Any) -> np.ndarray:
    result = np.zeros(block.shape, a.dtype)
    images, filters, features = by_role(made, (a, b), result)
    if result.size and filters.size and len(images) and (made == IMAGES or features.size):
        fill = (_fill_images, _fill_filters, _fill_features)[made]
        fill(images, filters, features, local_geometry(block, made, len(filters)))
    return result


def _gradient(made: int, index: int, g: Value, _: Value, a: Value, b: Value, shape: Shape, **params: Any) -> Value:
    operands, wanted = by_role(made, (a, b), g), index + (index >= made)
    x = operands.pop(wanted)
    hint = x.type.layout if wanted == IMAGES else None
    return MAKERS[wanted](*operands, shape=x.shape, hint=hint, **params)


def _flops(made: int, op: Op) -> int:
    _, filters, features = (largest_block(t.shape, t.layout) for t in by_role(made, op.operands, op.type))
    return 2 * math.prod(features) * math.prod(filters[1:])


def _declared(name: str, made: int) -> Primitive:
    rule, evaluate, gradient = partial(_rule, made), partial(_evaluate, made), partial(_gradient, made)
    flops = partial(_flops, made)
    return Primitive(
        name,
        rule,
        evaluate,
        gradient,
        Kind.CONTRACTION,
        flops=flops,
        arithmetic="convolution_flops",
        takes_complex=False,
    )


convolve = _declared("convolve", FEATURES)
convolve_transposed = _declared("convolve_transposed", IMAGES)
filter_gradient = _declared("filter_gradient", FILTERS)
MAKERS = convolve_transposed, filter_gradient, convolve
"""The primitive that makes the images, the filters and the features."""
