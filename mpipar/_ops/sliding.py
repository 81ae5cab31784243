"""The arguments that convolution and pooling share: window sizes, strides and padding."""

from collections.abc import Sequence
from typing import Any

from mpipar._base.errors import ArgumentError, ShapeError
from mpipar._primitives.windows import Slide, Slides
from mpipar._tensor.operands import as_integer
from mpipar._tensor.tensor import Tensor

Pair = int | Sequence[int]
"""One number for all the dims along which a window moves, or one for each."""
Padding = Pair | Sequence[Sequence[int]] | str
Margins = list[tuple[int, ...]]
DIM_NAMES = {1: "length", 2: "height, width", 3: "depth, height, width"}


def per_dim(numbers: Any, dims: int, name: str, least: int = 1) -> tuple[int, ...]:
    """A whole number for each of `dims` dims, from as many or from one."""
    each = numbers if isinstance(numbers, tuple | list) else (numbers,) * dims
    if len(each) != dims:
        raise ArgumentError(f"{name} is one number or {'a pair' if dims == 2 else dims} of them, not {numbers!r}")
    return tuple(as_integer(number, name, least) for number in each)


def as_slides(size: Any, stride: Pair, dilation: Pair, dims: int = 2) -> Slides:
    """How a window moves along each dim."""
    named = {"kernel_size": size, "stride": stride, "dilation": dilation}
    return tuple(map(Slide, *(per_dim(numbers, dims, name) for name, numbers in named.items())))


def as_margins(x: Tensor, slides: Slides, padding: Padding) -> Margins:
    """The padding before and after each dim along which a window moves."""
    dims = len(slides)
    if x.ndim != dims + 2:
        raise ShapeError(f"images need the shape [batch, channels, {DIM_NAMES[dims]}], not {x.shape}")
    if not isinstance(padding, str):
        sides = padding if isinstance(padding, tuple | list) else (padding,) * dims
        if len(sides) != dims:
            raise ArgumentError(
                f"padding is one number, or one or a (before, after) for each of [{DIM_NAMES[dims]}], not {padding!r}"
            )
        return [per_dim(side, 2, "padding", least=0) for side in sides]
    if padding not in ("same", "valid"):
        raise ArgumentError(f"there is no padding {padding!r}; use 'same', 'valid' or numbers")
    totals = [max(s.span - 1 - (size - 1) % s.stride, 0) for size, s in zip(x.shape[2:], slides)]
    return [(total // 2, total - total // 2) if padding == "same" else (0, 0) for total in totals]


def places_of(x: Tensor, slides: Slides, margins: Margins) -> tuple[int, ...]:
    """How many windows there are along each dim."""
    padded = tuple(size + sum(margin) for size, margin in zip(x.shape[2:], margins))
    spans = tuple(slide.span for slide in slides)
    if any(span > size for span, size in zip(spans, padded)):
        raise ShapeError(f"a window that spans {spans} does not fit padded images of {padded}; pad them more")
    return tuple(map(Slide.places, slides, padded))
