"""Operators on sampled functions: filters, derivatives, integrals, phases and polynomials."""

import math
from typing import Any

from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError, ShapeError
from mpipar._ops.arguments import as_vector, in_common_dtype, unrounded
from mpipar._ops.assembly import diff, flip, pad
from mpipar._ops.convolution import conv1d
from mpipar._ops.grids import as_line
from mpipar._ops.operator import operator
from mpipar._ops.pointwise import absolute, ceil, sign, where
from mpipar._ops.reductions import cumsum
from mpipar._ops.shapes import concatenate, ravel, sliced, whole_along, with_dims
from mpipar._ops.widening import widening
from mpipar._tensor import creation
from mpipar._tensor.operands import Axis, Operand, as_axes, as_axis, as_tensor
from mpipar._tensor.tensor import Tensor


def _part(x: Tensor, axis: int, start: int | None, stop: int | None) -> Tensor:
    return sliced(x, axis, range(x.shape[axis])[start:stop] or range(0))


@operator
def polyval(p: Operand, x: Operand) -> Tensor:
    """The polynomial with the coefficients `p`, highest power first, at each element of `x`."""
    p, x = in_common_dtype(p, x)
    if not p.ndim:
        raise ShapeError("polyval needs a vector of coefficients, not a scalar")
    return _polyval(p, x)


@widening(2, floating=False)
def _polyval(p: Tensor, x: Tensor) -> Tensor:
    y = creation.zeros_like(x)
    for coefficient in whole_along(p, 0):
        y = y * x + coefficient
    return y


def _signals(x: Operand, v: Operand) -> list[Tensor]:
    return [as_vector(with_dims(signal, 1), "a signal", least=1) for signal in in_common_dtype(x, v)]


def _slid(signal: Tensor, taps: Tensor, mode: str) -> Tensor:
    """The sum of products at each place of `taps`, which is no longer, along `signal`."""
    size = taps.size
    margins = {"valid": (0, 0), "same": (size // 2, (size - 1) // 2), "full": (size - 1, size - 1)}
    if mode not in margins:
        raise ArgumentError(f"there is no mode {mode!r}; use 'full', 'same' or 'valid'")
    if signal.dtype in dtypes.FLOATS:
        return ravel(conv1d(with_dims(signal, 3), with_dims(taps, 3), padding=(margins[mode],)))
    signal, taps = pad(signal, margins[mode]), whole_along(taps, 0)  # conv1d would round integers
    places = signal.size - size + 1
    total = signal[:places] * taps[0]
    for tap in range(1, size):
        total = total + signal[tap : tap + places] * taps[tap]
    return total


@operator
def convolve(x: Operand, v: Operand, mode: str = "full") -> Tensor:
    """The convolution of two vectors: wherever they overlap, as long as the longer (`"same"`), or only `"valid"`."""
    longer, shorter = sorted(_signals(x, v), key=len, reverse=True)
    return _slid(longer, flip(shorter), mode)


@operator
def correlate(x: Operand, v: Operand, mode: str = "valid") -> Tensor:
    """`convolve`, but `v` is conjugated and not reversed."""
    x, v = _signals(x, v)
    return _slid(x, v.conj(), mode) if x.size >= v.size else flip(_slid(v.conj(), x, mode))


@operator
def unwrap(x: Operand, discont: float | None = None, axis: int = -1, *, period: float = 2 * math.pi) -> Tensor:
    """Phases moved by whole periods, so that no step along `axis` is larger than `discont` or half a period."""
    x = as_tensor(x)
    axis = as_axis(axis, x.ndim)
    if x.dtype in dtypes.INTEGERS and isinstance(period, int):
        return x + (_turns(x.astype(dtypes.float64), discont, axis, period) * period).astype(x.dtype)
    return _unwrap(x, discont, axis, period)


@widening(real=True)
def _unwrap(x: Tensor, discont: float | None, axis: int, period: float) -> Tensor:
    return x + _turns(x.detach(), discont, axis, period) * period


def _turns(x: Tensor, discont: float | None, axis: int, period: float) -> Tensor:
    """How many periods each phase must move by. They are whole, so their running sum does not drift."""
    steps = diff(x, axis=axis, prepend=_part(x, axis, 0, 1))
    turns = sign(steps) * ceil(absolute(steps) / period - 0.5)  # a step of just half a period stays
    return -cumsum(where(absolute(steps) < (discont or 0), 0, turns), axis)


@operator
def gradient(x: Operand, *spacings: Operand, axis: Axis = None, edge_order: int = 1) -> Any:
    """The slopes of samples by central differences, along each dim of `axis`. Several come as a tuple.

    Args:
        x: The samples.
        spacings: One distance between samples for all dims, or for each dim a distance or the samples' coordinates.
        axis: By default all dims.
        edge_order: 1 or 2, the order of the one-sided differences at the ends.
    """
    x = as_tensor(x)
    axes, given = as_axes(axis, x.ndim), [unrounded(spacing) for spacing in spacings or [1]]
    given *= len(axes) if len(given) == 1 and not given[0].ndim else 1
    if len(given) != len(axes) or edge_order not in (1, 2):
        raise ArgumentError(f"gradient takes one distance or {len(axes)} spacings, and an edge_order of 1 or 2")
    for dim, spacing in zip(axes, given):
        if x.shape[dim] <= edge_order or spacing.shape not in ((), (x.shape[dim],)):
            raise ShapeError(
                f"dim {dim} of {x.shape} needs more than {edge_order} samples, and one distance or a coordinate for "
                f"each; its spacing has the shape {spacing.shape}"
            )
    slopes = tuple(_slopes(x, spacing, dim, edge_order) for dim, spacing in zip(axes, given))
    return slopes[0] if len(slopes) == 1 else slopes


def _widths(coordinates: Tensor, axis: int) -> Tensor:
    """The distances between coordinates, taken before any rounding to the dtype of the samples."""
    return diff(coordinates.astype(dtypes.promote([coordinates.dtype, dtypes.float64])), axis=axis)


@widening(name="gradient")
def _slopes(x: Tensor, spacing: Tensor, axis: int, edge_order: int) -> Tensor:
    if spacing.ndim:
        widths = as_line(_widths(spacing, 0), axis, x.ndim).astype(x.dtype)
        chords, left, right = diff(x, axis=axis) / widths, _part(widths, axis, 0, -1), _part(widths, axis, 1, None)
        inside = (_part(chords, axis, 0, -1) * right + _part(chords, axis, 1, None) * left) / (left + right)
        first, last = _part(chords, axis, 0, 1), _part(chords, axis, -1, None)
    else:
        width = spacing.astype(x.dtype)
        inside = (_part(x, axis, 2, None) - _part(x, axis, 0, -2)) / (2 * width)
        first, last = (diff(_part(x, axis, *ends), axis=axis) / width for ends in ((0, 2), (-2, None)))
    if edge_order == 2:  # a parabola's chord has the mean of the slopes at its ends
        first, last = 2 * first - _part(inside, axis, 0, 1), 2 * last - _part(inside, axis, -1, None)
    return concatenate([first, inside, last], axis)


@operator
def trapezoid(y: Operand, x: Operand = None, dx: Operand = 1.0, axis: int = -1) -> Tensor:
    """The integral of the straight lines through samples `y`, which lie at `x`, or `dx` apart, along `axis`."""
    y = as_tensor(y)
    dim = as_axis(axis, y.ndim)
    if x is None:
        return _trapezoid(y, unrounded(dx), dim)
    x = unrounded(x)
    x = as_line(x, dim, y.ndim) if x.ndim == 1 else with_dims(x, y.ndim)
    if x.ndim != y.ndim or x.shape[dim] != y.shape[dim]:
        raise ShapeError(f"trapezoid needs a coordinate for each sample along dim {dim} of {y.shape}, not {x.shape}")
    return _trapezoid(y, _widths(x, dim), dim)


@widening()
def _trapezoid(y: Tensor, widths: Tensor, axis: int) -> Tensor:
    return (widths.astype(y.dtype) * (_part(y, axis, 1, None) + _part(y, axis, 0, -1))).sum(axis) / 2
