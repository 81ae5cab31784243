"""Self-attention as one primitive, so that its scores need never leave the cache.

Operands are [batch, heads, sequence, width]. Results have the sequence before the heads, which is the order in
which a model joins the heads again. Operands may be half precision; results are float32.
"""

from functools import partial

import numpy as np

from mpipar._base import dtypes
from mpipar._ir.primitive import Block, Kind, Op, Primitive
from mpipar._sharding.layout import TensorType
from mpipar._sharding.rule import Result, Rule

_OPERAND = "batch", "heads", None, None


def _rule(results: int, *types: TensorType) -> Rule:
    batch, heads, sequence, width = types[0].shape
    result = Result((batch, sequence, heads, width), dtypes.float32, ("batch", None, "heads", None))
    return Rule(result.shape, result.dtype, (_OPERAND,) * len(types), result.factors, further=(result,) * (results - 1))


def _flops(products: int, op: Op) -> int:
    return 2 * products * op.operands[0].block_size * op.operands[0].shape[2]


def _hide_future(scores: np.ndarray, causal: bool, filler: float) -> np.ndarray:
    if causal:
        np.copyto(scores, filler, where=~np.tri(scores.shape[-1], dtype=bool))
    return scores


def _weights(q: np.ndarray, k: np.ndarray, scale: float, causal: bool) -> np.ndarray:
    scores = _hide_future(q @ k.swapaxes(2, 3) * scale, causal, -np.inf)
    scores -= scores.max(3, keepdims=True)
    np.exp(scores, out=scores)
    scores /= scores.sum(3, keepdims=True)
    return scores


def _attend(block: Block, q: np.ndarray, k: np.ndarray, v: np.ndarray, scale: float, causal: bool) -> np.ndarray:
    return (_weights(q, k, scale, causal) @ v).swapaxes(1, 2)


def _gradients(block: Block, *operands: np.ndarray, scale: float, causal: bool) -> tuple[np.ndarray, ...]:
    q, k, v, g = operands
    weights, change = _weights(q, k, scale, causal), g @ v.swapaxes(2, 3)
    change = _hide_future(weights * (change - (change * weights).sum(3, keepdims=True)) * scale, causal, 0)
    return tuple(x.swapaxes(1, 2) for x in (change @ k, change.swapaxes(2, 3) @ q, weights.swapaxes(2, 3) @ g))


# Neither has a gradient of its own: `mp.attention` pairs them, and takes higher derivatives of the composition.
attend = Primitive(
    "attend", lambda *types, scale, causal: _rule(1, *types), _attend, None, Kind.CONTRACTION, flops=partial(_flops, 2)
)
attend_gradients = Primitive(
    "attend_gradients",
    lambda *types, scale, causal: _rule(3, *types),
    _gradients,
    None,
    Kind.CONTRACTION,
    flops=partial(_flops, 5),
    has_several_results=True,
)
