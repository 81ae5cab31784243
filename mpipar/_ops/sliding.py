"""The arguments that convolution and pooling share: window sizes, strides and padding."""

from collections.abc import Sequence
from typing import Any

from mpipar._base.errors import ArgumentError, ShapeError
from mpipar._ops.assembly import pad
from mpipar._primitives.windows import Slide, Slides, windows
from mpipar._tensor.operands import as_integer
from mpipar._tensor.tensor import Tensor, read, wrap

Pair = int | Sequence[int]
"""One number for the height and the width, or one for each."""
Padding = Pair | Sequence[Sequence[int]] | str
Margins = list[tuple[int, ...]]


def as_pair(numbers: Any, name: str, least: int = 1) -> tuple[int, ...]:
    """Two whole numbers, from two or from one."""
    pair = numbers if isinstance(numbers, tuple | list) else (numbers, numbers)
    if len(pair) != 2:
        raise ArgumentError(f"{name} is one number or a pair of them, not {numbers!r}")
    return tuple(as_integer(number, name, least) for number in pair)


def as_slides(size: Any, stride: Pair, dilation: Pair) -> Slides:
    """How a window moves along the height and the width."""
    return tuple(map(Slide, as_pair(size, "kernel_size"), as_pair(stride, "stride"), as_pair(dilation, "dilation")))


def as_margins(x: Tensor, slides: Slides, padding: Padding) -> Margins:
    """The padding before and after the height and the width."""
    if x.ndim != 4:
        raise ShapeError(f"images need the shape [batch, channels, height, width], not {x.shape}")
    if not isinstance(padding, str):
        sides = padding if isinstance(padding, tuple | list) else (padding, padding)
        if len(sides) != 2:
            raise ArgumentError(f"padding is a number, a pair, or ((top, bottom), (left, right)), not {padding!r}")
        return [as_pair(side, "padding", least=0) for side in sides]
    if padding not in ("same", "valid"):
        raise ArgumentError(f"there is no padding {padding!r}; use 'same', 'valid' or numbers")
    totals = [max(s.span - 1 - (size - 1) % s.stride, 0) for size, s in zip(x.shape[2:], slides)]
    return [(total // 2, total - total // 2) if padding == "same" else (0, 0) for total in totals]


def padded_windows(x: Tensor, slides: Slides, margins: Margins, fill: Any = 0) -> Tensor:
    """[batch, channels, window height, window width, windows down, windows across]."""
    x = pad(x, [(0, 0), (0, 0), *margins], constant_values=fill)
    spans = tuple(slide.span for slide in slides)
    if any(span > size for span, size in zip(spans, x.shape[2:])):
        raise ShapeError(f"a window that spans {spans} does not fit padded images of {x.shape[2:]}; pad them more")
    return wrap(windows(read(x), slides=slides))
