"""Scaled dot-product attention."""

import math
from collections.abc import Sequence

from mpipar._base import dtypes
from mpipar._base.errors import ShapeError
from mpipar._graph.attention import attend, attend_gradients
from mpipar._graph.context import now
from mpipar._tensor.creation import indices
from mpipar._tensor.gradients import vjp, with_rule
from mpipar._tensor.operands import Operand, all_widened, as_tensor
from mpipar._tensor.operator import operator
from mpipar._tensor.ops import activations
from mpipar._tensor.ops.pointwise import where
from mpipar._tensor.tensor import Tensor, read, wrap


@operator
def attention(
    q: Operand,
    k: Operand,
    v: Operand,
    *,
    mask: Operand = None,
    causal: bool = False,
    scale: float | None = None,
    dropout: float = 0,
) -> Tensor:
    """`softmax(q @ k.T * scale) @ v`, on [batch, heads, sequence, width].

    Args:
        q: The queries.
        k: The keys.
        v: The values.
        mask: Bools that are true where a query may see a key, or floats that are added to the scores. A query that
            may see no key gives zeros.
        causal: Query i sees only keys 0 to i.
        scale: By default `1 / sqrt(width)`.
        dropout: The probability with which a weight is dropped.
    """
    (q, k, v), dtype = all_widened(q, k, v)
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ShapeError(
            "attention needs queries and keys of one width, and a value for each key, "
            f"not the shapes {q.shape}, {k.shape} and {v.shape}"
        )
    scale = float(1 / math.sqrt(q.shape[-1] or 1) if scale is None else scale)
    if mask is None and not dropout and _is_self_attention(q, k, v):
        return _fused(q, k, v, scale, bool(causal)).astype(dtype)
    return _composed(q, k, v, scale, causal, mask, dropout).astype(dtype)


def _composed(
    q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, mask: Operand = None, p: float = 0
) -> Tensor:
    scores = (q @ k.swapaxes(-1, -2)) * scale
    if mask is not None:
        mask = as_tensor(mask)
        scores = scores + mask.astype(scores.dtype) if mask.dtype in dtypes.FLOATS else where(mask, scores, -math.inf)
    if causal:
        query, key = (wrap(indices(scores.shape, read(scores).type.layout, scores.ndim - back)) for back in (2, 1))
        scores = where(key <= query, scores, -math.inf)
    weights = activations.softmax(scores) if mask is None else activations.masked_softmax(scores)
    return activations.dropout(weights, p) @ v


def _is_self_attention(*operands: Tensor) -> bool:
    """Whether the fused primitive applies: equal float32 shapes, of which each rank holds whole heads."""
    first = operands[0]
    alike = first.ndim == 4 and first.size > 0 and first.dtype == dtypes.float32
    return alike and all(x.shape == first.shape and not any(read(x).type.layout.dims[2:]) for x in operands)


def _fused(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool) -> Tensor:
    def compute(*operands: Tensor) -> Tensor:
        return wrap(attend(*map(read, operands), scale=scale, causal=causal)).swapaxes(1, 2)

    def gradients(g: Tensor, result: Tensor, *operands: Tensor) -> Sequence[Tensor]:
        if now.taping:  # these gradients will themselves be differentiated
            return vjp(lambda q, k, v: _composed(q, k, v, scale, causal), *operands)[1](g)
        stacked = wrap(attend_gradients(*map(read, (*operands, g)), scale=scale, causal=causal))
        return [stacked[index].swapaxes(1, 2) for index in range(3)]

    return with_rule(compute, gradients, q, k, v)
