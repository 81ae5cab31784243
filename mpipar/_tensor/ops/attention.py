"""Scaled dot-product attention."""

import math

from mpipar._base import dtypes
from mpipar._base.errors import ShapeError
from mpipar._tensor.creation import indices
from mpipar._tensor.operands import Operand, as_tensor, converted, promoted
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
        mask: Bools that are true where a query may see a key, or floats that are added to the scores.
        causal: Query i sees only keys 0 to i.
        scale: By default `1 / sqrt(width)`.
        dropout: The probability with which a weight is dropped.
    """
    values = promoted(q, k, v, floating=True)
    dtype = values[0].dtype
    q, k, v = (wrap(converted(value, dtypes.computing(dtype))) for value in values)
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ShapeError(
            "attention needs queries and keys of one width, and a value for each key, "
            f"not the shapes {q.shape}, {k.shape} and {v.shape}"
        )
    scores = (q @ k.swapaxes(-1, -2)) * (1 / math.sqrt(q.shape[-1] or 1) if scale is None else scale)
    if mask is not None:
        mask = as_tensor(mask)
        scores = scores + mask.astype(scores.dtype) if mask.dtype in dtypes.FLOATS else where(mask, scores, -math.inf)
    if causal:
        query, key = (wrap(indices(scores.shape, read(scores).type.layout, scores.ndim - back)) for back in (2, 1))
        scores = where(key <= query, scores, -math.inf)
    return (activations.dropout(activations.softmax(scores), dropout) @ v).astype(dtype)
