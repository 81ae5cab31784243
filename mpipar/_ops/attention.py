"""Scaled dot-product attention."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import ShapeError
from mpipar._ir.context import now
from mpipar._ir.graph import Value
from mpipar._ops import activations, draws
from mpipar._ops.operator import operator
from mpipar._ops.pointwise import where
from mpipar._ops.products import batched_dot
from mpipar._ops.widening import product_operand, shared_half_dtype, widening
from mpipar._partition.decompositions import fused_unless_cut
from mpipar._partition.layouts import indices
from mpipar._primitives.attention import attend, attend_gradients
from mpipar._tensor.operands import Operand, as_tensor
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
    q, k, v = as_tensor(q), as_tensor(k), as_tensor(v)
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ShapeError(
            "attention needs queries and keys of one width, and a value for each key, "
            f"not the shapes {q.shape}, {k.shape} and {v.shape}"
        )
    scale = float(1 / math.sqrt(q.shape[-1] or 1) if scale is None else scale)
    activations.check_dropout(dropout)
    key = draws.next_key() if dropout else None
    return _attention(q, k, v, scale, bool(causal), shared_half_dtype(q, k, v), mask, dropout, key)


@widening(3)
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    causal: bool,
    half: np.dtype | None,
    mask: Operand,
    p: float,
    key: Tensor | None,
) -> Tensor:
    if mask is None and key is None and _fits_fused_primitive(q, k, v):
        fused, composed = (partial(_on_values, function, (scale, causal, half)) for function in (_fused, _composed))
        return wrap(fused_unless_cut([read(q), read(k), read(v)], (2, 3), fused, composed))
    weights = _weights(q, k, scale, causal, half, mask)
    return (weights if key is None else activations.dropped(weights, p, key)) @ v


def _on_values(function: Callable[..., Tensor], options: tuple[object, ...], operands: list[Value]) -> Value:
    return read(function(*map(wrap, operands), *options))


def _weights(q: Tensor, k: Tensor, scale: float, causal: bool, half: np.dtype | None, mask: Operand = None) -> Tensor:
    """The share of each key in each query's result."""
    scores = (
        wrap(batched_dot(product_operand(q, half), product_operand(k.swapaxes(-1, -2), half), dtype=q.dtype)) * scale
    )
    if mask is not None:
        mask = as_tensor(mask)
        scores = scores + mask.astype(scores.dtype) if mask.dtype in dtypes.FLOATS else where(mask, scores, -math.inf)
    if causal:
        query, key = (wrap(indices(scores.shape, read(scores), scores.ndim - back)) for back in (2, 1))
        scores = where(key <= query, scores, -math.inf)
    return activations.softmax(scores) if mask is None else activations.masked_softmax(scores)


def _composed(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, half: np.dtype | None) -> Tensor:
    return _weights(q, k, scale, causal, half) @ v


def _fits_fused_primitive(*operands: Tensor) -> bool:
    """Whether they are float32, of one shape with four dims, and not empty."""
    first = operands[0]
    alike = first.ndim == 4 and first.size > 0 and first.dtype == dtypes.float32
    return alike and all(x.shape == first.shape for x in operands)


def _fused(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, half: np.dtype | None) -> Tensor:
    def compute(*operands: Tensor) -> Tensor:
        return wrap(attend(*(product_operand(x, half) for x in operands), scale=scale, causal=causal)).swapaxes(1, 2)

    def gradients(g: Tensor, result: Tensor, *operands: Tensor) -> Sequence[Tensor]:
        if now.taping:  # these gradients will themselves be differentiated
            return vjp(lambda q, k, v: _composed(q, k, v, scale, causal, half), *operands)[1](g)
        seed = product_operand(g, None if read(result).is_weight else half)  # a weight's cotangent is never rounded
        found = attend_gradients(*(product_operand(x, half) for x in operands), seed, scale=scale, causal=causal)
        return [wrap(gradient).swapaxes(1, 2) for gradient in found]

    return with_rule(compute, gradients, q, k, v)
