"""Element-wise operators that concern how floats are stored: their signs, their neighbours and their range."""

import math

from mpipar._base import dtypes
from mpipar._base.errors import DTypeError
from mpipar._ops.operator import operator
from mpipar._ops.pointwise import binary, exp, log1p, where
from mpipar._ops.widening import widening
from mpipar._primitives import elementwise as e
from mpipar._tensor.operands import Operand, as_tensor, promoted
from mpipar._tensor.tensor import Tensor, wrap

copysign = binary(e.copysign, "`abs(x)` with the sign of `y`.", dtypes.FLOATS)


@operator
def signbit(x: Operand) -> Tensor:
    """Whether the sign is minus, also that of a zero."""
    return copysign(1, x) < 0


@operator
def nextafter(x: Operand, y: Operand) -> Tensor:
    """The float after `x` on the way to `y`, in float32 or float64."""
    values = promoted(x, y, floating=True)
    if values[0].dtype not in (dtypes.float32, dtypes.float64):
        raise DTypeError(f"neighbours are found in float32 or float64, not {values[0].dtype}; convert with .astype")
    return wrap(e.nextafter(*values))


@operator
def spacing(x: Operand) -> Tensor:
    """The step from `x` to the next float away from 0."""
    x = as_tensor(x).detach()
    return nextafter(x, where(x < 0, -math.inf, math.inf).astype(promoted(x, floating=True)[0].dtype)) - x


@operator
@widening(2, real=True)
def logaddexp(x: Operand, y: Operand) -> Tensor:
    """`log(exp(x) + exp(y))`, without its overflow."""
    larger, smaller = where(x > y, x, y), where(x > y, y, x)
    are_one_infinity = (x == y) & (abs(x) == math.inf)
    return larger + log1p(exp(where(are_one_infinity, 0, smaller - larger)))
