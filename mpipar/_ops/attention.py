"""Scaled dot-product attention."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import ShapeError
from mpipar._ir.context import now, setting
from mpipar._ir.graph import Value
from mpipar._ops import activations, draws
from mpipar._ops.assembly import repeat
from mpipar._ops.autocast import lowered
from mpipar._ops.operator import operator
from mpipar._ops.pointwise import where
from mpipar._ops.products import batched_dot
from mpipar._ops.widening import product_operand, shared_half_dtype, widening
from mpipar._partition.attention import fused_unless_cut
from mpipar._partition.calls import reduced_if_known
from mpipar._partition.layouts import indices, settled
from mpipar._partition.ring import spread_attend, spread_gradients
from mpipar._partition.spread import choose_spread
from mpipar._partition.tape import with_gradient
from mpipar._primitives.attention import attend, attend_gradients
from mpipar._primitives.movement import broadcast
from mpipar._sharding.layout import Shape
from mpipar._tensor.operands import Operand, as_tensor
from mpipar._tensor.tensor import Tensor, read, wrap
from mpipar._transforms.gradients import vjp


class _Options(NamedTuple):
    """They say whether a mask, and then a random key, follow the queries, keys and values among the operands."""

    scale: float
    causal: bool
    masked: bool
    dropout: float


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
    """`softmax(q @ k.T * scale) @ v`, on [batch, heads, sequence, width], in memory that is linear in the lengths.

    Args:
        q: The queries.
        k: The keys. They may have another length, and fewer heads, each of which then serves a group of consecutive
            heads of `q`.
        v: The values, which may have another width.
        mask: Bools that are true where a query may see a key, or floats that are added to the scores. It broadcasts
            against [batch, heads, queries, keys]. A query that may see no key gives zeros.
        causal: Query i sees only keys 0 to i.
        scale: By default `1 / sqrt(width)`.
        dropout: The probability with which a weight is dropped.
    """
    q, k, v = lowered(as_tensor(q), as_tensor(k), as_tensor(v))
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ShapeError(
            "attention needs queries and keys of one width, and a value for each key, "
            f"not the shapes {q.shape}, {k.shape} and {v.shape}"
        )
    scale = float(1 / math.sqrt(q.shape[-1] or 1) if scale is None else scale)
    activations.check_dropout(dropout)
    further = [] if mask is None else [as_tensor(mask)]
    _shape_of_scores(q, k, v, *further)
    further += [draws.next_key()] if dropout else []
    options = scale, bool(causal), mask is not None, float(dropout)
    return _attention(q, k, v, further, options, shared_half_dtype(q, k, v))


def _group(q: Tensor, x: Tensor) -> int:
    """How many heads of queries share each head of keys or values, where broadcasting does not see to that."""
    is_grouped = min(q.ndim, x.ndim) >= 4 and 1 < x.shape[-3] < q.shape[-3] and q.shape[-3] % x.shape[-3] == 0
    return q.shape[-3] // x.shape[-3] if is_grouped else 1


def _shape_of_scores(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Shape:
    keys, values = ((*x.shape[:-3], q.shape[-3]) if _group(q, x) > 1 else x.shape[:-2] for x in (k, v))
    try:
        shape = (*np.broadcast_shapes(q.shape[:-2], keys), q.shape[-2], k.shape[-2])
        np.broadcast_shapes(shape[:-2], values)
    except ValueError:
        raise ShapeError(
            f"attention cannot pair queries {q.shape} with keys {k.shape} and values {v.shape}: their batch dims must "
            "be equal or 1, and in [batch, heads, sequence, width] the heads of k and v must divide those of q"
        ) from None
    try:
        return shape if mask is None else np.broadcast_shapes(shape, mask.shape)
    except ValueError:
        raise ShapeError(
            f"a mask of shape {mask.shape} does not broadcast against the scores {shape}; "  # type: ignore[union-attr]
            "give a padding mask the shape [batch, 1, 1, keys]"
        ) from None


@widening(3, real=True)
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    further: list[Tensor],
    given: tuple[float, bool, bool, float],
    half: np.dtype | None,
) -> Tensor:
    options, operands = _Options(*given), [q, k, v, *further]
    if options.masked:
        operands[3] = operands[3].astype(q.dtype if operands[3].dtype in dtypes.FLOATS else dtypes.bool_)
    shape = _shape_of_scores(*operands[: 3 + options.masked])
    if not _fits_primitive(shape, q, k, v):
        return _composed(options, half, *operands)
    ndim = max(len(shape), 3)
    operands[: 3 + options.masked] = (_with_ndim(x, ndim) for x in operands[: 3 + options.masked])

    def composed(values: list[Value]) -> Value:
        return read(_composed(options, half, *map(wrap, values)))

    result = wrap(fused_unless_cut([*map(read, operands)], partial(_fused, options, half), composed))
    return result if ndim == len(shape) else result.reshape(result.shape[1:])


def _fits_primitive(scores: Shape, q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether nothing is empty, keys and values are shaped alike, and a mask adds no heads, queries or keys."""
    heads = q.shape[-3] if q.ndim > 2 else 1
    is_plain = k.shape[:-1] == v.shape[:-1] and (1, *scores)[-3:] == (heads, q.shape[-2], k.shape[-2])
    return is_plain and 0 not in (*scores, q.size, v.size)


def _with_ndim(x: Tensor, ndim: int) -> Tensor:
    return x if x.ndim == ndim else x.reshape((1,) * (ndim - x.ndim) + x.shape)


def _composed(options: _Options, half: np.dtype | None, q: Tensor, k: Tensor, v: Tensor, *further: Tensor) -> Tensor:
    k, v = (repeat(x, _group(q, x), -3) if _group(q, x) > 1 else x for x in (k, v))
    products = batched_dot(product_operand(q, half), product_operand(k.swapaxes(-1, -2), half), dtype=q.dtype)
    scores = wrap(products) * options.scale
    if options.masked:
        mask = further[0]
        is_added = mask.dtype in dtypes.FLOATS
        scores = where(mask != -math.inf, scores + mask, -math.inf) if is_added else where(mask, scores, -math.inf)
    if options.causal:
        query, key = (wrap(indices(scores.shape, read(scores), scores.ndim - back)) for back in (2, 1))
        scores = where(key <= query, scores, -math.inf)
    weights = activations.masked_softmax(scores) if options.masked else activations.softmax(scores)
    if options.dropout:
        weights = activations.dropped(weights, options.dropout, further[-1])
    return wrap(batched_dot(read(weights), read(v)))


def _fused(options: _Options, half: np.dtype | None, operands: list[Value], whole_keys: bool) -> Value:
    params = options._asdict()
    operands = [*_with_one_batch(operands[: 3 + options.masked]), *operands[3:]]
    itemsize = (operands[0].dtype if half is None else half).itemsize
    spread = choose_spread(operands[0], operands[1], operands[2], options.causal, itemsize)
    if spread is not None:
        operands = [settled(x, "an operand of attention") for x in operands]
        if spread.repeats > 1:
            operands[1:3] = (read(repeat(wrap(x), spread.repeats, -3)) for x in operands[1:3])
        passes = partial(spread_attend, spread, **params), partial(spread_gradients, spread, **params)
        return _paired(options, half, operands, *passes)

    def forward(operands: Sequence[Value]) -> Sequence[Value]:
        return attend(*operands, **params, whole_keys=whole_keys)

    def backward(operands: Sequence[Value], results: Sequence[Value], seed: Value) -> Sequence[Value]:
        return attend_gradients(*operands, *results, seed, **params, whole_keys=whole_keys)

    return _paired(options, half, operands, forward, backward)


def _paired(
    options: _Options,
    half: np.dtype | None,
    operands: list[Value],
    forward: Callable[[Sequence[Value]], Sequence[Value]],
    backward: Callable[[Sequence[Value], Sequence[Value], Value], Sequence[Value]],
) -> Value:
    """The first of `forward(operands)`, whose first derivative is `backward(operands, all of those, cotangent)`."""
    trains_mask = options.masked and operands[3].tracked

    def narrowed(operands: Sequence[Value]) -> list[Value]:
        return [*(product_operand(wrap(x), half) for x in operands[:3]), *operands[3:]]

    def gradients(seeds: dict[int, Value], results: Sequence[Value], operands: Sequence[Value]) -> list[Value | None]:
        if now.taping or trains_mask:  # the primitive has no second derivative, and none for the mask
            found = vjp(partial(_composed, options, half), *map(wrap, operands))[1](wrap(seeds[0]))
            return [None if g is None else read(g) for g in found]
        seed = product_operand(wrap(seeds[0]), None if results[0].is_weight else half)  # a weight's is never rounded
        return [*backward(narrowed(operands), results, seed), *[None] * len(operands[3:])]

    with setting(taping=False):
        results = forward(narrowed(operands))
    if now.taping and any(x.tracked for x in operands):
        results = with_gradient([*results], [*map(reduced_if_known, operands)], gradients)
    return results[0]


def _with_one_batch(operands: list[Value]) -> list[Value]:
    """The first three operands broadcast to the batch dims of all, and cut like an operand that has those."""
    if all(x.shape[:-3] == operands[0].shape[:-3] for x in operands):
        return operands[:3]
    batch = np.broadcast_shapes(*(x.shape[:-3] for x in operands))
    model = max(operands, key=lambda x: math.prod(x.shape[:-3]))
    return [x if x.shape[:-3] == batch else broadcast(x, shape=batch + x.shape[-3:], hint=model) for x in operands[:3]]
