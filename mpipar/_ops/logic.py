"""Element-wise tests and logic."""

import math

from mpipar._base import dtypes
from mpipar._ops import reductions
from mpipar._ops.operator import operator
from mpipar._ops.pointwise import absolute, astype, equal, where
from mpipar._tensor.operands import Operand, as_tensor, as_tensors, for_comparison
from mpipar._tensor.tensor import Tensor, wrap


@operator
def isnan(x: Operand) -> Tensor:
    """Whether each element is NaN."""
    x = as_tensor(x)
    return x != x


@operator
def isinf(x: Operand) -> Tensor:
    """Whether each element is infinite."""
    x = as_tensor(x)
    return isinf(x.real) | isinf(x.imag) if x.dtype in dtypes.COMPLEX else absolute(x) == math.inf


@operator
def isposinf(x: Operand) -> Tensor:
    """Whether each element is plus infinity."""
    return as_tensor(x) >= math.inf


@operator
def isneginf(x: Operand) -> Tensor:
    """Whether each element is minus infinity."""
    return as_tensor(x) <= -math.inf


@operator
def isfinite(x: Operand) -> Tensor:
    """Whether each element is neither infinite nor NaN."""
    x = as_tensor(x)
    return isfinite(x.real) & isfinite(x.imag) if x.dtype in dtypes.COMPLEX else absolute(x) < math.inf


@operator
def logical_and(x: Operand, y: Operand) -> Tensor:
    """Whether neither `x` nor `y` is zero."""
    return astype(x, dtypes.bool_) & astype(y, dtypes.bool_)


@operator
def logical_or(x: Operand, y: Operand) -> Tensor:
    """Whether `x` or `y` is not zero."""
    return astype(x, dtypes.bool_) | astype(y, dtypes.bool_)


@operator
def logical_xor(x: Operand, y: Operand) -> Tensor:
    """Whether exactly one of `x` and `y` is zero."""
    return astype(x, dtypes.bool_) ^ astype(y, dtypes.bool_)


@operator
def logical_not(x: Operand) -> Tensor:
    """Whether `x` is zero."""
    return ~astype(x, dtypes.bool_)


@operator
def isclose(x: Operand, y: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """Whether `abs(x - y) <= atol + rtol * abs(y)`. An infinity is close only to itself."""
    x, y = map(wrap, for_comparison(x, y))
    if x.dtype not in dtypes.INEXACT:
        # float64 rounds integers above 2**53, while their difference in int64 is exact unless it is huge.
        exact = absolute(x.astype(dtypes.int64) - y.astype(dtypes.int64))
        x, y = x.astype(dtypes.float64), y.astype(dtypes.float64)
        return where(absolute(x - y) < 2.0**62, exact, absolute(x - y)) <= atol + rtol * absolute(y)
    near = ((absolute(x - y) <= atol + rtol * absolute(y)) & isfinite(y)) | (x == y)
    return near | (isnan(x) & isnan(y)) if equal_nan else near


@operator
def allclose(x: Operand, y: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """Whether `isclose` holds everywhere, as a scalar tensor."""
    return reductions.all(isclose(x, y, rtol, atol, equal_nan))


@operator
def array_equal(x: Operand, y: Operand, equal_nan: bool = False) -> Tensor:
    """Whether shapes and elements are equal, as a scalar tensor."""
    x, y = as_tensors(x, y)
    if x.shape != y.shape:
        return as_tensor(False)
    return reductions.all(equal(x, y) | (isnan(x) & isnan(y)) if equal_nan else equal(x, y))
