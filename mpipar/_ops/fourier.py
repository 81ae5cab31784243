"""Discrete Fourier transforms, with NumPy's names and arguments."""

from collections.abc import Sequence
from typing import Any

from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError, DTypeError, ShapeError
from mpipar._ops.assembly import pad, roll
from mpipar._ops.operator import operator_in
from mpipar._ops.pointwise import where
from mpipar._ops.shapes import sliced
from mpipar._partition.fourier import transformed
from mpipar._primitives.fourier import OPPOSITE
from mpipar._tensor.creation import arange
from mpipar._tensor.mesh import ProcessMesh
from mpipar._tensor.operands import Axis, Operand, as_axes, as_integer, as_tensor, is_several, promoted
from mpipar._tensor.tensor import Tensor, read, wrap

Sizes = Sequence[int] | None
operator = operator_in("fft")


def _transform(x: Operand, sizes: Any, axes: Axis, norm: str | None, inverse: bool, is_real: bool = False) -> Tensor:
    x, norm = wrap(promoted(x, floating=True)[0]), "backward" if norm is None else norm
    if norm not in OPPOSITE:
        raise ArgumentError(f"norm is None, 'backward', 'ortho' or 'forward', not {norm!r}")
    takes_real = is_real and not inverse
    if takes_real and x.dtype in dtypes.COMPLEX:
        raise DTypeError(f"this transform takes a real signal, not {x.dtype}; use fft or fftn, or pass .real")
    sizes = sizes if sizes is None or is_several(sizes) else [sizes]
    dims = as_axes(range(-len(sizes), 0) if axes is None and sizes is not None else axes, x.ndim)
    if (sizes is not None and len(sizes) != len(dims)) or (is_real and not dims):
        raise ShapeError(f"a transform of shape {x.shape} needs one size for each of its axes {dims}, not {sizes}")
    lengths = [x.shape[dim] for dim in dims]
    if is_real and inverse:
        lengths[-1] = 2 * (lengths[-1] - 1)
    if sizes is not None:
        lengths = [old if n is None else x.shape[dim] if n == -1 else n for n, old, dim in zip(sizes, lengths, dims)]
    lengths = [as_integer(n, "the length of a transform", least=1) for n in lengths]
    x = x.astype(dtypes.computing(x.dtype) if takes_real else dtypes.complex_of(x.dtype))
    for dim, length in zip(dims, lengths):
        x = _resized(x, dim, length // 2 + 1 if is_real and inverse and dim == dims[-1] else length)
    return wrap(transformed(read(x), dims, inverse, lengths[-1] if is_real else None, norm))


def _resized(x: Tensor, axis: int, size: int) -> Tensor:
    if size < x.shape[axis]:
        return sliced(x, axis, range(size))
    return pad(x, [(0, size - have if dim == axis else 0) for dim, have in enumerate(x.shape)])


@operator
def fft(x: Operand, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    """The transform along `axis`, which is first cut short or padded with zeros to the length `n`."""
    return _transform(x, n, axis, norm, inverse=False)


@operator
def ifft(x: Operand, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    """The inverse of `fft`."""
    return _transform(x, n, axis, norm, inverse=True)


@operator
def rfft(x: Operand, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    """The `n // 2 + 1` frequencies from 0 up of a real signal."""
    return _transform(x, n, axis, norm, inverse=False, is_real=True)


@operator
def irfft(x: Operand, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    """The inverse of `rfft`. Without `n`, the signal's length is taken to be even."""
    return _transform(x, n, axis, norm, inverse=True, is_real=True)


@operator
def hfft(x: Operand, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    """The real spectrum of a Hermitian signal, of which `x` is the first half."""
    return irfft(as_tensor(x).conj(), n, axis, OPPOSITE.get(norm or "backward", norm))


@operator
def ihfft(x: Operand, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    """The inverse of `hfft`."""
    return rfft(x, n, axis, OPPOSITE.get(norm or "backward", norm)).conj()


@operator
def fftn(x: Operand, s: Sizes = None, axes: Axis = None, norm: str | None = None) -> Tensor:
    """The transform along `axes`, by default all, with the lengths `s`. A cut dim costs an all-to-all."""
    return _transform(x, s, axes, norm, inverse=False)


@operator
def ifftn(x: Operand, s: Sizes = None, axes: Axis = None, norm: str | None = None) -> Tensor:
    """The inverse of `fftn`."""
    return _transform(x, s, axes, norm, inverse=True)


@operator
def rfftn(x: Operand, s: Sizes = None, axes: Axis = None, norm: str | None = None) -> Tensor:
    """`fftn` of a real signal, with half of the frequencies along the last of `axes`."""
    return _transform(x, s, axes, norm, inverse=False, is_real=True)


@operator
def irfftn(x: Operand, s: Sizes = None, axes: Axis = None, norm: str | None = None) -> Tensor:
    """The inverse of `rfftn`. Without `s`, the last length is taken to be even."""
    return _transform(x, s, axes, norm, inverse=True, is_real=True)


@operator
def fft2(x: Operand, s: Sizes = None, axes: Axis = (-2, -1), norm: str | None = None) -> Tensor:
    """`fftn` of the last two dims."""
    return fftn(x, s, axes, norm)


@operator
def ifft2(x: Operand, s: Sizes = None, axes: Axis = (-2, -1), norm: str | None = None) -> Tensor:
    """`ifftn` of the last two dims."""
    return ifftn(x, s, axes, norm)


@operator
def rfft2(x: Operand, s: Sizes = None, axes: Axis = (-2, -1), norm: str | None = None) -> Tensor:
    """`rfftn` of the last two dims."""
    return rfftn(x, s, axes, norm)


@operator
def irfft2(x: Operand, s: Sizes = None, axes: Axis = (-2, -1), norm: str | None = None) -> Tensor:
    """`irfftn` of the last two dims."""
    return irfftn(x, s, axes, norm)


@operator
def fftshift(x: Operand, axes: Axis = None) -> Tensor:
    """The frequency 0 moved to the middle of `axes`, by default all."""
    x = as_tensor(x)
    dims = as_axes(axes, x.ndim)
    return roll(x, [x.shape[dim] // 2 for dim in dims], dims)


@operator
def ifftshift(x: Operand, axes: Axis = None) -> Tensor:
    """The inverse of `fftshift`."""
    x = as_tensor(x)
    dims = as_axes(axes, x.ndim)
    return roll(x, [-(x.shape[dim] // 2) for dim in dims], dims)


def fftfreq(
    n: int,
    d: float = 1.0,
    *,
    dtype: Any = None,
    mesh: ProcessMesh | None = None,
    placements: Any = None,
    device: Any = None,
) -> Tensor:
    """The frequencies of `fft` for `n` samples that are `d` apart."""
    turns = arange(as_integer(n, "n", least=1), dtype=dtypes.float64, mesh=mesh, placements=placements, device=device)
    return (where(2 * turns < n, turns, turns - n) / (n * d)).astype(dtypes.or_default(dtype))


def rfftfreq(
    n: int,
    d: float = 1.0,
    *,
    dtype: Any = None,
    mesh: ProcessMesh | None = None,
    placements: Any = None,
    device: Any = None,
) -> Tensor:
    """The frequencies of `rfft`."""
    turns = arange(
        as_integer(n, "n", least=1) // 2 + 1, dtype=dtypes.float64, mesh=mesh, placements=placements, device=device
    )
    return (turns / (n * d)).astype(dtypes.or_default(dtype))
