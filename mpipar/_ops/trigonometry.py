"""Angles, the tangent, the hyperbolic functions, and the inverses of those and of the circular ones."""

import math

from mpipar._base.dtypes import FLOATS
from mpipar._ops.operator import operator
from mpipar._ops.pointwise import applied, widened
from mpipar._ops.widening import widening
from mpipar._primitives import elementwise as e
from mpipar._tensor.operands import Operand
from mpipar._tensor.tensor import Tensor

tan = widened(e.tan, "The tangent.")
arcsin = widened(e.arcsin, "The inverse sine.")
arccos = widened(e.arccos, "The inverse cosine.")
arctan = widened(e.arctan, "The inverse tangent.")
sinh = widened(e.sinh, "The hyperbolic sine.")
cosh = widened(e.cosh, "The hyperbolic cosine.")
arcsinh = widened(e.arcsinh, "The inverse hyperbolic sine.")
arccosh = widened(e.arccosh, "The inverse hyperbolic cosine.")
arctanh = widened(e.arctanh, "The inverse hyperbolic tangent.")


@operator
@widening(2, real=True)
def hypot(x: Operand, y: Operand) -> Tensor:
    """`sqrt(x**2 + y**2)`, without its overflow. At the origin, the gradient is 0."""
    return applied(e.hypot, FLOATS, x, y)


@operator
@widening(2, real=True)
def arctan2(y: Operand, x: Operand) -> Tensor:
    """The angle of the point (x, y), from -pi to pi."""
    return applied(e.arctan2, FLOATS, y, x)


@operator
def deg2rad(x: Operand) -> Tensor:
    """Degrees as radians."""
    return applied(e.multiply, FLOATS, x, math.pi / 180)


@operator
def rad2deg(x: Operand) -> Tensor:
    """Radians as degrees."""
    return applied(e.multiply, FLOATS, x, 180 / math.pi)
