"""Clipping by the global norm."""

from collections.abc import Iterable

from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError
from mpipar._ir.context import setting
from mpipar._ops.complexes import squared_size
from mpipar._ops.pointwise import minimum, sqrt
from mpipar._partition.layouts import total_on_all_ranks
from mpipar._tensor.tensor import Tensor, read, wrap
from mpipar.optim._optimizer import as_list


def clip_grad_norm(params: Iterable[Tensor] | Tensor, limit: float) -> Tensor:
    """Scale the gradients down so that their joint L2 norm is at most `limit`, and return the norm that they had.

    The norm is that of the one-process program: replicas count once, and all stages count.
    """
    if not limit >= 0:
        raise ArgumentError(f"the limit of a gradient norm must be at least 0, not {limit!r}")
    given = {id(p): p for p in as_list(params, "clip_grad_norm")}.values()
    gradients = [(p, gradient) for p in given if (gradient := p.grad) is not None]
    with setting(taping=False, stage=None):
        squares = [
            read(squared_size(gradient.astype(dtypes.computing(gradient.dtype))).sum()) for _, gradient in gradients
        ]
        norm = sqrt(wrap(total_on_all_ranks(squares, "the gradient norm")) if squares else 0.0)
        scale = minimum(limit / (norm + 1e-6), 1)
        for parameter, gradient in gradients:
            wide = dtypes.computing(gradient.dtype)
            parameter.grad = gradient.astype(wide) * scale.astype(wide)
    return norm
