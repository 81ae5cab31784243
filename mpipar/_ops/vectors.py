"""Inner, cross and Kronecker products, and any other function of vectors."""

from collections.abc import Callable
from typing import Any

from mpipar._base.errors import ShapeError
from mpipar._ops.arguments import in_common_dtype
from mpipar._ops.assembly import roll
from mpipar._ops.einsum import einsum, tensordot
from mpipar._ops.operator import operator
from mpipar._ops.shapes import in_one_dim, moveaxis, reshaped, whole_along, with_dims
from mpipar._ops.widening import widening
from mpipar._tensor.operands import Operand, as_axis, as_tensor
from mpipar._tensor.tensor import Tensor
from mpipar._transforms.vmap import vmap


@operator
def inner(x: Operand, y: Operand) -> Tensor:
    """Products summed over the last dim of both, for every pair of their other indices. Scalars multiply."""
    x, y = in_common_dtype(x, y)
    return tensordot(x, y, (-1, -1)) if x.ndim and y.ndim else x * y


@operator
def vdot(x: Operand, y: Operand) -> Tensor:
    """The sum of the products of all elements in order, with those of `x` conjugated."""
    x, y = in_common_dtype(x, y)
    if x.size != y.size:
        raise ShapeError(f"vdot needs equally many elements, not the shapes {x.shape} and {y.shape}")
    if x.shape != y.shape:
        x, y = in_one_dim(x), in_one_dim(y)
    return tensordot(x.conj(), y, x.ndim)


@operator
def vecdot(x: Operand, y: Operand, *, axis: int = -1) -> Tensor:
    """The `vdot` of each pair of vectors along `axis`. The other dims broadcast."""
    x, y = (moveaxis(operand, axis, -1) for operand in in_common_dtype(x, y))
    if x.shape[-1] != y.shape[-1]:
        raise ShapeError(f"vecdot needs vectors of one length along axis {axis}, not {x.shape[-1]} and {y.shape[-1]}")
    return einsum("...i,...i->...", x.conj(), y)


@operator
def cross(x: Operand, y: Operand, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None) -> Tensor:
    """The cross products of vectors of 3 entries, along these dims of `x`, `y` and the result, or `axis` of all."""
    if axis is not None:
        axisa = axisb = axisc = axis
    x, y = map(moveaxis, in_common_dtype(x, y), (axisa, axisb), (-1, -1))
    if (x.shape[-1], y.shape[-1]) != (3, 3):
        raise ShapeError(f"cross needs vectors of 3 entries, not {x.shape[-1]} and {y.shape[-1]}; pad them with zeros")
    return moveaxis(_cross(x, y), -1, axisc)


@widening(2, floating=False)
def _cross(x: Tensor, y: Tensor) -> Tensor:
    return roll(x * roll(y, -1, -1) - roll(x, -1, -1) * y, -1, -1)


@operator
def kron(x: Operand, y: Operand) -> Tensor:
    """The Kronecker product: a block for each element of `x`, which is `y` times it. It is cut as `x` is."""
    x, y = in_common_dtype(x, y)
    x, y = with_dims(x, y.ndim), with_dims(whole_along(y, *range(y.ndim)), x.ndim)
    blocks = reshaped(x, tuple(n for size in x.shape for n in (size, 1)))
    within = reshaped(y, tuple(n for size in y.shape for n in (1, size)))
    return reshaped(blocks * within, tuple(m * n for m, n in zip(x.shape, y.shape)))


@operator
def apply_along_axis(func1d: Callable[..., Any], axis: int, arr: Operand, *args: Any, **kwargs: Any) -> Tensor:
    """`func1d(vector, *args, **kwargs)` for each vector along `axis`, by `vmap`. Its dims replace that one."""
    x = as_tensor(arr)
    axis = as_axis(axis, x.ndim)

    def of_vector(vector: Tensor) -> Tensor:
        return as_tensor(func1d(vector, *args, **kwargs))

    mapped: Callable[..., Tensor] = of_vector
    for dim in reversed(range(x.ndim - 1)):
        mapped = vmap(mapped, int(dim >= axis))
    result = mapped(x)
    return moveaxis(result, range(x.ndim - 1, result.ndim), range(axis, axis + result.ndim - x.ndim + 1))
