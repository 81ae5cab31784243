"""Normalisations. They are compositions, so the dims that they reduce may be cut."""

from mpipar._base import dtypes
from mpipar._base.errors import ShapeError
from mpipar._tensor.gradients import with_rule
from mpipar._tensor.operands import Axis, Operand, as_tensor
from mpipar._tensor.operator import operator
from mpipar._tensor.ops.pointwise import rsqrt
from mpipar._tensor.ops.reductions import widened
from mpipar._tensor.tensor import Tensor


def standardized(x: Tensor, axis: Axis, eps: float) -> Tensor:
    """`x` with mean 0 and variance 1 along `axis`."""

    def spread(x: Tensor) -> tuple[Tensor, Tensor]:
        centred = x - x.mean(axis, keepdims=True)
        return centred, rsqrt((centred * centred).mean(axis, keepdims=True) + eps)

    def compute(x: Tensor) -> Tensor:
        centred, scale = spread(x)
        return centred * scale

    def gradient(g: Tensor, result: Tensor, x: Tensor) -> list[Tensor]:
        _, scale = spread(x)  # under jit, this is found to be the forward pass's
        return [(g - g.mean(axis, keepdims=True) - result * (g * result).mean(axis, keepdims=True)) * scale]

    return with_rule(compute, gradient, x)


@operator
def layer_norm(x: Operand, scale: Operand = None, shift: Operand = None, eps: float = 1e-5) -> Tensor:
    """`x` standardised over its last dims, as many as `scale` has, then multiplied by `scale` and moved by `shift`."""
    x, dtype = widened(x)
    affine = [as_tensor(a) for a in (scale, shift) if a is not None]
    dims = max([1, *(a.ndim for a in affine)])
    if x.ndim < dims or any(a.shape != x.shape[x.ndim - a.ndim :] for a in affine):
        raise ShapeError(f"layer_norm needs a scale and shift shaped like the last dims of {x.shape}")
    result = standardized(x, tuple(range(-dims, 0)), eps)
    if scale is not None:
        result = result * affine[0]
    if shift is not None:
        result = result + affine[-1]
    return result.astype(dtypes.promote([dtype, *(a.dtype for a in affine)]))
