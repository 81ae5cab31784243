"""The hyperbolic functions, and their inverses and those of the circular functions."""

import math

from mpipar._ops.operator import operator
from mpipar._ops.pointwise import exp, expm1, log1p, rsqrt, sign, sqrt, where
from mpipar._ops.shapes import broadcast_to
from mpipar._ops.widening import widening
from mpipar._primitives import elementwise as e
from mpipar._tensor.operands import broadcast_shape
from mpipar._tensor.tensor import Tensor, read, wrap
from mpipar._transforms.gradients import with_rule


@operator
@widening()
def arctan(x: Tensor) -> Tensor:
    """The inverse tangent."""
    return wrap(e.arctan(read(x)))


@operator
@widening()
def arcsin(x: Tensor) -> Tensor:
    """The inverse sine."""

    def cosine(x: Tensor) -> Tensor:
        return sqrt((1 - x) * (1 + x))

    return with_rule(lambda x: arctan(x / cosine(x)), lambda g, _, x: [g / cosine(x)], x)


@operator
@widening()
def arccos(x: Tensor) -> Tensor:
    """The inverse cosine."""
    return with_rule(lambda x: 2 * arctan(sqrt((1 - x) / (1 + x))), lambda g, _, x: [-g / sqrt(1 - x * x)], x)


def is_negative(x: Tensor) -> Tensor:
    """Also for -0.0."""
    return (x < 0) | (1 / x < 0)


@operator
@widening(2)
def arctan2(y: Tensor, x: Tensor) -> Tensor:
    """The angle of the point (x, y), from -pi to pi."""

    def compute(y: Tensor, x: Tensor) -> Tensor:
        size = where(abs(y) == abs(x), sign(abs(y)), abs(y / x))  # both may be 0, or infinite
        angle = where(is_negative(x), math.pi - arctan(size), arctan(size))
        return where(is_negative(y), -angle, angle)

    def gradients(g: Tensor, _: Tensor, y: Tensor, x: Tensor) -> list[Tensor]:
        square = x * x + y * y
        scale = where(square == 0, 0, g / square)
        return [scale * x, -scale * y]

    shape = broadcast_shape("the operands of arctan2", y.shape, x.shape)
    return with_rule(compute, gradients, broadcast_to(y, shape), broadcast_to(x, shape))


@operator
@widening()
def sinh(x: Tensor) -> Tensor:
    """The hyperbolic sine."""
    return (expm1(x) - expm1(-x)) / 2


@operator
@widening()
def cosh(x: Tensor) -> Tensor:
    """The hyperbolic cosine."""
    return (exp(x) + exp(-x)) / 2


@operator
@widening()
def arcsinh(x: Tensor) -> Tensor:
    """The inverse hyperbolic sine."""

    def compute(x: Tensor) -> Tensor:
        size = abs(x)
        return sign(x) * log1p(size + size / (1 / size + sqrt(1 + 1 / (x * x))))

    return with_rule(compute, lambda g, _, x: [g * rsqrt(x * x + 1)], x)


@operator
@widening()
def arccosh(x: Tensor) -> Tensor:
    """The inverse hyperbolic cosine."""
    return log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1))


@operator
@widening()
def arctanh(x: Tensor) -> Tensor:
    """The inverse hyperbolic tangent."""
    return (log1p(x) - log1p(-x)) / 2
