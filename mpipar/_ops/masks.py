"""The arguments `where` and `initial` of reductions."""

from typing import Any

from mpipar._base import dtypes
from mpipar._base.errors import ShapeError
from mpipar._ops import pointwise
from mpipar._ops.shapes import with_dims
from mpipar._tensor.operands import Operand, as_tensor, broadcast_shape
from mpipar._tensor.tensor import Tensor


def as_mask(where: Operand, x: Operand) -> Tensor | None:
    """The argument `where` as bools with as many dims as `x`, or None if all elements count."""
    if where is None or where is True:
        return None
    mask, shape = pointwise.astype(where, dtypes.bool_), as_tensor(x).shape
    if broadcast_shape("a tensor and its mask", shape, mask.shape) != shape:
        raise ShapeError(f"where= must broadcast to the tensor's shape {shape}, which {mask.shape} does not")
    return with_dims(mask, len(shape))


def masked(x: Operand, where: Operand, neutral: Any) -> Operand:
    """`x` with `neutral` for the elements that do not count."""
    if (mask := as_mask(where, x)) is None:
        return x
    x = as_tensor(x)
    return pointwise.where(mask, x, x.dtype.type(neutral))


def as_initial(initial: Operand, x: Tensor) -> Tensor:
    """The argument `initial` as a scalar of the dtype of `x`."""
    start = pointwise.astype(initial, x.dtype)
    if start.ndim:
        raise ShapeError(f"initial= is one number, not a tensor of shape {start.shape}")
    return start
