"""Scaled dot-product attention."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from mpipar._base import dtypes
from mpipar._base.errors import ShapeError
from mpipar._ir.context import now
from mpipar._ir.graph import Value
from mpipar._ops import activations
from mpipar._ops.operator import operator
from mpipar._ops.pointwise import where
from mpipar._partition.decompositions import fused_unless_cut
from mpipar._partition.layouts import indices
from mpipar._primitives.attention import attend, attend_gradients
from mpipar._tensor.operands import Operand, all_widened, as_tensor
from mpipar._tensor.tensor import Tensor, read, wrap
from mpipar._transforms.gradients import vjp, with_rule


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
        fused, composed = (partial(_on_values, function, scale, bool(causal)) for function in (_fused, _composed))
        return wrap(fused_unless_cut([read(q), read(k), read(v)], (2, 3), fused, composed)).astype(dtype)
    return _composed(q, k, v, scale, causal, mask, dropout).astype(dtype)


def _on_values(function: Callable[..., Tensor], scale: float, causal: bool, operands: list[Value]) -> Value:
    return read(function(*map(wrap, operands), scale, causal))


def _composed(
    q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, mask: Operand = None, p: float = 0
) -> Tensor:
    scores = (q @ k.swapaxes(-1, -2)) * scale
    if mask is not None:
        mask = as_tensor(mask)
        scores = scores + mask.astype(scores.dtype) if mask.dtype in dtypes.FLOATS else where(mask, scores, -math.inf)
    if causal:
        query, key = (wrap(indices(scores.shape, read(scores), scores.ndim - back)) for back in (2, 1))
        scores = where(key <= query, scores, -math.inf)
    weights = activations.softmax(scores) if mask is None else activations.masked_softmax(scores)
    return activations.dropout(weights, p) @ v


def _is_self_attention(*operands: Tensor) -> bool:
    """Whether the fused primitive applies: equal float32 shapes."""
    first = operands[0]
    alike = first.ndim == 4 and first.size > 0 and first.dtype == dtypes.float32
    return alike and all(x.shape == first.shape for x in operands)


def _fused(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool) -> Tensor:
    def compute(*operands: Tensor) -> Tensor:
        return wrap(attend(*map(read, operands), scale=scale, causal=causal)).swapaxes(1, 2)

    def gradients(g: Tensor, result: Tensor, *operands: Tensor) -> Sequence[Tensor]:
        if now.taping:  # these gradients will themselves be differentiated
            return vjp(lambda q, k, v: _composed(q, k, v, scale, causal), *operands)[1](g)
        found = attend_gradients(*map(read, (*operands, g)), scale=scale, causal=causal)
        return [wrap(gradient).swapaxes(1, 2) for gradient in found]

    return with_rule(compute, gradients, q, k, v)
