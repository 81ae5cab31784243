"""The methods of NumPy's ufuncs, and their `where=`, in terms of operators."""

from collections.abc import Callable
from functools import partial
from typing import Any

from mpipar._base import dtypes
from mpipar._ops.cumulative import running
from mpipar._ops.pointwise import astype, where
from mpipar._ops.shapes import reshaped
from mpipar._tensor.operands import Axis, Operand, as_axis, as_tensor, as_tensors
from mpipar._tensor.registry import OPERATORS
from mpipar._tensor.tensor import Tensor

_REDUCTIONS = {
    "add": "sum",
    "multiply": "prod",
    "maximum": "max",
    "minimum": "min",
    "fmax": "nanmax",
    "fmin": "nanmin",
    "logical_and": "all",
    "logical_or": "any",
    "logaddexp": "logsumexp",
}
_ACCUMULATIONS = {"add": "cumsum", "multiply": "cumprod"}
_IDEMPOTENT = "maximum", "minimum", "fmax", "fmin", "logical_and", "logical_or", "bitwise_and", "bitwise_or"


def method_of(ufunc: str, method: str) -> Callable[..., Tensor] | None:
    """What stands for a method of the ufunc of this name, such as `np.add.reduce`, if anything does."""
    if method == "reduce" and ufunc in _REDUCTIONS:
        return partial(OPERATORS[_REDUCTIONS[ufunc]], axis=0)
    if method == "accumulate" and ufunc in _ACCUMULATIONS:
        return partial(OPERATORS[_ACCUMULATIONS[ufunc]], axis=0)
    if method == "accumulate" and ufunc in _IDEMPOTENT and ufunc in OPERATORS:
        return partial(_accumulate, ufunc)
    return partial(_outer, ufunc) if method == "outer" and ufunc in OPERATORS else None


def _accumulate(name: str, x: Operand, axis: Axis = 0) -> Tensor:
    x = astype(x, dtypes.bool_) if name.startswith("logical") else as_tensor(x)
    return running(OPERATORS[name], x, as_axis(axis, x.ndim))


def _outer(name: str, x: Operand, y: Operand) -> Tensor:
    x, y = as_tensors(x, y)
    return OPERATORS[name](reshaped(x, x.shape + (1,) * y.ndim), y)


def only_where(mask: Operand, function: Callable[..., Tensor], *operands: Operand, **options: Any) -> Tensor:
    """An element-wise function where `mask` holds, and 0 elsewhere. What it would give there spoils no gradient."""
    result = function(*(where(mask, x, x.dtype.type(1)) if isinstance(x, Tensor) else x for x in operands), **options)
    return where(mask, result, result.dtype.type(0))
