"""The parts of complex numbers. A real operand is its own real part."""

from mpipar._base.dtypes import COMPLEX
from mpipar._ops.operator import operator
from mpipar._ops.pointwise import square, where
from mpipar._ops.trigonometry import arctan2, rad2deg
from mpipar._ops.widening import widening
from mpipar._primitives import elementwise as e
from mpipar._tensor.operands import Operand, as_value
from mpipar._tensor.tensor import Tensor, wrap


@operator
def real(x: Operand) -> Tensor:
    """The real part."""
    value = as_value(x)
    return wrap(e.real(value) if value.dtype in COMPLEX else value)


@operator
def imag(x: Operand) -> Tensor:
    """The imaginary part."""
    value = as_value(x)
    return wrap(e.imag(value)) if value.dtype in COMPLEX else where(False, wrap(value), value.dtype.type(0))


@operator
def conj(x: Operand) -> Tensor:
    """The complex conjugate."""
    return wrap(e.conjugated(as_value(x)))


@operator
@widening()
def angle(z: Operand, deg: bool = False) -> Tensor:
    """The argument, from -pi to pi, or in degrees."""
    radians = arctan2(imag(z), real(z))
    return rad2deg(radians) if deg else radians


def squared_size(x: Tensor) -> Tensor:
    """`abs(x) ** 2`, with no root taken."""
    return square(real(x)) + square(imag(x)) if x.dtype in COMPLEX else x * x
