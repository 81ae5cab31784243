"""Clipping by the global norm."""

from collections.abc import Iterable
from functools import reduce

from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError
from mpipar._graph.context import now, setting
from mpipar._graph.primitive import move
from mpipar._graph.value import next_serial
from mpipar._sharding.layout import Layout, replicated
from mpipar._tensor.operands import as_tensor
from mpipar._tensor.ops.pointwise import add, minimum, sqrt, square
from mpipar._tensor.tensor import Tensor, read, wrap


def clip_grad_norm(params: Iterable[Tensor] | Tensor, limit: float) -> Tensor:
    """Scale the gradients down so that their joint L2 norm is at most `limit`, and return the norm that they had.

    The norm is that of the one-process program: replicas count once, and all stages count.
    """
    if not limit >= 0:
        raise ArgumentError(f"the limit of a gradient norm must be at least 0, not {limit!r}")
    given = [params] if isinstance(params, Tensor) else list({id(p): p for p in params}.values())
    gradients = [(p, gradient) for p in given if (gradient := p.grad) is not None]
    with setting(taping=False, stage=None):
        totals: dict[Layout, list[Tensor]] = {}  # sums that are pending over the same axes are reduced together
        for _, gradient in gradients:
            total = square(gradient.astype(dtypes.computing(gradient.dtype))).sum()
            totals.setdefault(read(total).type.layout, []).append(total)
        sums, everywhere = [read(reduce(add, parts)) for parts in totals.values()], replicated(now.engine.grid, 0)
        with setting(bucket=next_serial()):
            settled = [wrap(move(total, everywhere, "the gradient norm")) for total in sums]
        norm = sqrt(reduce(add, settled, as_tensor(0.0)))
        scale = minimum(limit / (norm + 1e-6), 1)
        for parameter, gradient in gradients:
            wide = dtypes.computing(gradient.dtype)
            parameter.grad = gradient.astype(wide) * scale.astype(wide)
    return norm
