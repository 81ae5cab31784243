"""The discrete Fourier transform of whole dims, by SciPy's pocketfft."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from mpipar._base import dtypes
from mpipar._ir.context import now
from mpipar._ir.graph import Value, constant
from mpipar._ir.primitive import Block, Op, Primitive
from mpipar._primitives.elementwise import bitwise_or, equal, multiply, where
from mpipar._primitives.movement import iota
from mpipar._sharding.layout import Axes, Shape, TensorType
from mpipar._sharding.rule import Rule, all_but

OPPOSITE = {"backward": "forward", "forward": "backward", "ortho": "ortho"}
"""For each of NumPy's `norm`s, the one under which the other direction has the same scale."""
_SLAB_BYTES, _SHORTEST_RUN = 1 << 20, 64
_CRITICAL_STRIDE = 512
"""Rows that lie a multiple of this apart compete for the same sets of the cache, so a slab of them is padded."""


def _rule(x: TensorType, axes: Axes, inverse: bool, length: int | None, norm: str) -> Rule:
    shape, dtype, factors = list(x.shape), dtypes.complex_of(x.dtype), all_but(x.ndim, *axes)
    if length is not None:
        shape[axes[-1]], dtype = (length, dtypes.real_of(dtype)) if inverse else (length // 2 + 1, dtype)
    return Rule(tuple(shape), dtype, (factors,), factors)


def _evaluate(block: Block, x: np.ndarray, **params: Any) -> np.ndarray:
    _fill(block, result := np.empty(block.shape, block.op.type.dtype), x, **params)
    return result


def _fill(
    block: Block, result: np.ndarray, x: np.ndarray, axes: Axes, inverse: bool, length: int | None, norm: str
) -> None:
    """A slab at a time, so that the passes along its axes stay in the cache, and so does SciPy's result."""
    from scipy import fft  # importing SciPy takes as long as starting mpipar

    function = [[fft.fftn, fft.ifftn], [fft.rfftn, fft.irfftn]][length is not None][inverse]
    sizes, threads = [(result if inverse else x).shape[axis] for axis in axes], now.engine.threads
    for slab in _slabs(x.shape, axes, threads * _SLAB_BYTES // x.itemsize) if x.size else ():
        part = x[slab]
        is_copied = length is None and axes != (x.ndim - 1,) and not x.shape[-1] * x.itemsize % _CRITICAL_STRIDE
        if is_copied:
            part = np.empty((*part.shape[:-1], part.shape[-1] + 4), x.dtype)[..., :-4]
            part[...] = x[slab]
        result[slab] = function(part, sizes, axes, norm, overwrite_x=is_copied, workers=threads)


def _slabs(shape: Shape, axes: Axes, elements: int) -> Iterator[tuple[slice, ...]]:
    """Parts of about so many elements, with `axes` whole. Runs along the last dim stay long."""
    parts, size = [[slice(None)] for _ in shape], math.prod(shape)
    for dim in range(len(shape)):
        if dim not in axes and size > elements:
            size //= shape[dim]
            step = max(elements // size, _SHORTEST_RUN if dim == len(shape) - 1 else 1)
            parts[dim], size = [slice(at, at + step) for at in range(0, shape[dim], step)], size * step
    return itertools.product(*parts)


def _gradient(
    _: int, g: Value, out: Value, x: Value, axes: Axes, inverse: bool, length: int | None, norm: str
) -> Value:
    """The adjoint is the other direction. In half a spectrum, most entries also stand for their mirror images."""
    if length is not None and not inverse:
        g = _weighted(g, axes[-1], length, 0.5)
    back = fourier(g, axes=axes, inverse=not inverse, length=length, norm=OPPOSITE[norm])
    return _weighted(back, axes[-1], length, 2) if length is not None and inverse else back


def _weighted(half: Value, axis: int, length: int, weight: float) -> Value:
    """`half`, with a weight on the entries that are not their own mirror images."""
    line = tuple(size if dim == axis else 1 for dim, size in enumerate(half.shape))
    place = iota(shape=line, axis=axis, dtype=dtypes.int64, hint=half)
    is_own_image = bitwise_or(equal(place, 0), equal(multiply(place, 2), length))
    return multiply(half, where(is_own_image, constant(1, half.dtype), weight))


def _flops(op: Op) -> int:
    points = math.prod(op.type.shape[axis] for axis in op.params["axes"])
    return round(5 * op.type.block_size * math.log2(max(points, 2)))


# Along all `axes`. With a `length`, the signal is real, has that length along the last of them, and half a spectrum.
fourier = Primitive("fourier", _rule, _evaluate, _gradient, fill=_fill, flops=_flops)
