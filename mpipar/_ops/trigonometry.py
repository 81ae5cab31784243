"""Angles, the hyperbolic functions, and the inverses of those and of the circular ones."""

import math

from mpipar._base.dtypes import FLOATS
from mpipar._ops.operator import operator
from mpipar._ops.pointwise import applied, binary, unary
from mpipar._primitives import elementwise as e
from mpipar._tensor.operands import Operand
from mpipar._tensor.tensor import Tensor

arcsin = unary(e.arcsin, "The inverse sine.")
arccos = unary(e.arccos, "The inverse cosine.")
arctan = unary(e.arctan, "The inverse tangent.")
sinh = unary(e.sinh, "The hyperbolic sine.")
cosh = unary(e.cosh, "The hyperbolic cosine.")
arcsinh = unary(e.arcsinh, "The inverse hyperbolic sine.")
arccosh = unary(e.arccosh, "The inverse hyperbolic cosine.")
arctanh = unary(e.arctanh, "The inverse hyperbolic tangent.")
hypot = binary(e.hypot, "`sqrt(x**2 + y**2)`, without its overflow. At the origin, the gradient is 0.", FLOATS)


@operator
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
