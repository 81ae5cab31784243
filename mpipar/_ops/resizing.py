"""Resizing of signals, images and volumes, one dim at a time.

Each mode is a small matrix for each dim. Its entries are worked out as PyTorch does, in the dtype that is computed in,
since a rounding there can pick another neighbour.
"""

import math
from collections.abc import Sequence
from functools import lru_cache, reduce
from numbers import Real
from typing import Any

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError, ShapeError
from mpipar._ops.assembly import repeat, stack
from mpipar._ops.operator import operator
from mpipar._ops.pointwise import add, where
from mpipar._ops.pooling import adaptive_avg_pool
from mpipar._ops.shapes import reshaped, sliced
from mpipar._ops.sliding import DIM_NAMES, Pair, per_dim
from mpipar._ops.widening import widening
from mpipar._primitives.banded import Band, banded_dot
from mpipar._primitives.movement import along
from mpipar._primitives.pieces import assemble
from mpipar._sharding.crossing import Piece
from mpipar._tensor.operands import Operand, as_tensor
from mpipar._tensor.tensor import Tensor, read, wrap

Factors = float | Sequence[float]
"""One number for all the dims that are resized, or one for each."""
_NEAREST = "nearest", "nearest-exact"
_DIMS_OF_MODE = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
_MOST_PHASES = 8
"""Upscaling by a whole number takes calls in proportion to it. Beyond this one, the general way is used."""


@operator
def interpolate(
    x: Operand,
    size: Pair | None = None,
    scale_factor: Factors | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """`x` resampled to new lengths. A cut length stays cut, and costs a halo at most.

    Args:
        x: Of shape [batch, channels, ...], with one to three lengths.
        size: The new lengths.
        scale_factor: Instead of `size`, what the lengths are multiplied by. The products are rounded down.
        mode: `"nearest"` or `"nearest-exact"`, which keep any dtype; `"linear"`, `"bilinear"` or `"trilinear"` for one,
            two or three lengths; `"bicubic"` for two; or `"area"`, which is adaptive average pooling.
        align_corners: Whether the centres of the first and last elements keep their places, and not their outer edges.
        recompute_scale_factor: Place the samples by the ratio of the lengths, and not by `scale_factor` itself.
        antialias: Widen the filter of `"bilinear"` or `"bicubic"` when shrinking, so that every element counts.
    """
    x = as_tensor(x)
    _check_mode(x, mode, align_corners, antialias)
    sizes, factors = _sizes_and_factors(x.shape[2:], size, scale_factor, bool(recompute_scale_factor))
    if mode == "area":
        return adaptive_avg_pool(x, len(sizes), sizes)
    if mode in _NEAREST:
        return _nearest(x, sizes, factors, mode == "nearest-exact")
    return _filtered(x, sizes, factors, mode == "bicubic", bool(align_corners), bool(antialias))


def _check_mode(x: Tensor, mode: str, align_corners: bool | None, antialias: bool) -> None:
    if mode not in (modes := (*_NEAREST, *_DIMS_OF_MODE, "area")):
        raise ArgumentError(f"interpolate has no mode {mode!r}; use one of {modes}")
    if not 3 <= x.ndim <= 5 or 0 in x.shape[2:]:
        raise ShapeError(f"interpolate needs [batch, channels, ...] with 1 to 3 lengths above 0, not {x.shape}")
    if (dims := _DIMS_OF_MODE.get(mode)) not in (None, x.ndim - 2):
        cure = ("linear", "bilinear", "trilinear")[x.ndim - 3]
        raise ShapeError(f"mode {mode!r} needs [batch, channels, {DIM_NAMES[dims or 0]}], not {x.shape}; use {cure!r}")
    if align_corners is not None and dims is None:
        raise ArgumentError(f"align_corners is for the linear and cubic modes; leave it out for {mode!r}")
    if antialias and dims != 2:
        raise ArgumentError(f"antialias is for the modes 'bilinear' and 'bicubic'; leave it out for {mode!r}")


def _sizes_and_factors(
    lengths: tuple[int, ...], size: Pair | None, scale_factor: Any, recomputes: bool
) -> tuple[tuple[int, ...], tuple[float | None, ...]]:
    """The new lengths, and the factors that place the samples. None is the ratio of the lengths."""
    dims = len(lengths)
    if (size is None) == (scale_factor is None):
        raise ArgumentError("interpolate takes either size or scale_factor; pass exactly one of them")
    if size is not None:
        if recomputes:
            raise ArgumentError("recompute_scale_factor has no meaning with a size; leave it out")
        return per_dim(size, dims, "size"), (None,) * dims
    factors = scale_factor if isinstance(scale_factor, tuple | list) else (scale_factor,) * dims
    if len(factors) != dims or not all(isinstance(f, Real) and 0 < float(f) < math.inf for f in factors):
        raise ArgumentError(f"scale_factor is a number above 0, or one for each of {dims} dims, not {scale_factor!r}")
    sizes = tuple(math.floor(length * float(factor)) for length, factor in zip(lengths, factors))
    if 0 in sizes:
        raise ShapeError(f"scale_factor {scale_factor} leaves nothing of the lengths {lengths}; use a larger one")
    return sizes, (None,) * dims if recomputes else tuple(map(float, factors))


def _spacing(length: int, size: int, factor: float | None, corners: bool, real: Any) -> Any:
    """How far apart the samples are, in elements of the input."""
    if corners:
        return real(length - 1) / real(size - 1) if size > 1 else real(0)
    return real(length) / real(size) if factor is None else real(1 / factor)


def _nearest_sources(
    length: int, size: int, factor: float | None, is_exact: bool, dtype: np.dtype, is_small: bool
) -> np.ndarray:
    """The element that each sample copies. For small images PyTorch has another kernel, with its own arithmetic."""
    if is_small and not is_exact and size in (length, 2 * length):
        return np.arange(size) * length // size
    real: Any = np.float64 if dtype == dtypes.float64 and not is_small else np.float32
    places = (np.arange(size) + 0.5 * is_exact) * float(_spacing(length, size, factor, False, real))
    if is_exact and not is_small:  # it finds a centre with one fused multiply-add, and then rounds that
        places = (places - 0.5).astype(real) + real(0.5)
    return np.minimum(places.astype(np.float32).astype(np.int64), length - 1)


@widening(floating=False, name="interpolate")
def _nearest(x: Tensor, sizes: tuple[int, ...], factors: tuple[float | None, ...], is_exact: bool) -> Tensor:
    is_small = len(sizes) == 2 and sum(sizes) <= 128
    for axis, size, factor in reversed([*zip(range(2, x.ndim), sizes, factors)]):
        length = x.shape[axis]
        sources = _nearest_sources(length, size, factor, is_exact, x.dtype, is_small)
        steps = set(np.diff(sources).tolist()) or {1}
        if np.array_equal(sources, np.arange(length).repeat(size // length)):
            x = repeat(x, size // length, axis)
        elif len(steps) == 1 and 0 not in steps:
            x = sliced(x, axis, range(int(sources[0]), int(sources[-1]) + 1, steps.pop()))
        else:
            x = wrap(banded_dot(read(x), band=Band.of(size, length, np.arange(size), sources, 1), axis=axis))
    return x


def _kernel(distances: np.ndarray, is_cubic: bool, slope: float) -> np.ndarray:
    """A tent, or Keys's cubic with this slope at the distance 1."""
    d = np.abs(distances).astype(np.float64)
    if not is_cubic:
        return np.maximum(1 - d, 0)
    return np.select([d < 1, d < 2], [((slope + 2) * d - slope - 3) * d * d + 1, (((d - 5) * d + 8) * d - 4) * slope])


@lru_cache(maxsize=256)
def _filter(
    length: int, size: int, factor: float | None, is_cubic: bool, corners: bool, antialias: bool, dtype: np.dtype
) -> Band:
    """The weight of each element in each sample."""
    rows, radius = np.arange(size)[:, None], 1 + is_cubic
    if size == length and (antialias or not is_cubic):
        return Band.of(size, length, rows, rows, 1)
    spacing = _spacing(length, size, factor, corners, dtype.type)
    centres = spacing * (rows + 0.5).astype(dtype)
    if antialias:  # the filter ends at the edges, and what is left of it adds up to 1
        stretch = max(float(spacing), 1)
        reach = math.ceil(radius * stretch)
        columns = centres.astype(np.int64) + np.arange(-reach, reach + 1)
        weights = _kernel((columns + 0.5 - centres) / stretch, is_cubic, -0.5) * (columns >= 0) * (columns < length)
        weights /= weights.sum(1, keepdims=True)
    else:  # the edges go on outwards
        places = spacing * rows.astype(dtype) if corners else centres - dtype.type(0.5)
        columns = np.floor(places).astype(np.int64) + np.arange(1 - radius, 1 + radius)
        weights = _kernel(columns - places, is_cubic, -0.75)
    return Band.of(size, length, rows, np.clip(columns, 0, length - 1), weights)


@widening(name="interpolate")
def _filtered(x: Tensor, sizes: tuple[int, ...], factors: tuple[float | None, ...], *options: bool) -> Tensor:
    for axis, size, factor in reversed([*zip(range(2, x.ndim), sizes, factors)]):
        band = _filter(x.shape[axis], size, factor, *options, dtypes.real_of(x.dtype))
        rows, columns, weights = band.entries(0, size)
        times, rest = divmod(size, band.width)
        if np.array_equal(rows, columns) and size == band.width and (weights == 1).all():
            continue
        if not rest and times <= _MOST_PHASES and np.abs(columns - rows // times).max() <= 2:
            x = _upscaled(x, axis, band)
        else:
            x = wrap(banded_dot(read(x), band=band, axis=axis))
    return x


def _upscaled(x: Tensor, axis: int, band: Band) -> Tensor:
    """`band` applied along a dim that it makes n times as long: n sums of shifts of `x`, which fuse, interleaved."""
    rows, columns, weights = band.entries(0, band.height)
    times = band.height // band.width
    places, phases = np.divmod(rows, times)
    offsets = columns - places
    shifted = {offset: _shifted(x, axis, offset) for offset in np.unique(offsets).tolist()}

    def term(phase: int, offset: int) -> Tensor:
        chosen, line = (phases == phase) & (offsets == offset), np.zeros(band.width, x.dtype)
        line[places[chosen]] = weights[chosen]
        line = line.reshape(-1, *(1,) * (x.ndim - axis - 1))
        reads_all = chosen.sum() == band.width - abs(offset)  # if not, a weight of 0 must not meet an infinity
        return (shifted[offset] if reads_all else where(line != 0, shifted[offset], 0)) * line

    sums = [reduce(add, (term(phase, at) for at in np.unique(offsets[phases == phase]))) for phase in range(times)]
    return reshaped(stack(sums, axis + 1), (*x.shape[:axis], band.height, *x.shape[axis + 1 :]))


def _shifted(x: Tensor, axis: int, offset: int) -> Tensor:
    """Entry i is entry i + offset, or 0. Unlike a slice it keeps the length, so the blocks stay where they are."""
    if not offset or not x.size:
        return x
    target = range(max(-offset, 0), x.shape[axis] - max(offset, 0))
    source = range(target.start + offset, target.stop + offset)
    piece = Piece(0, along(x.shape, axis, source), along(x.shape, axis, target))
    return wrap(assemble(read(x), pieces=(piece,), shape=x.shape))
