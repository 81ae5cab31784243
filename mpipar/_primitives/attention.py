"""Attention as one primitive, so that only a block of its scores exists at a time.

Operands are [..., heads, sequence, width], all with the same batch dims, and may be half precision. Keys and values may
have fewer heads, each of which serves a group of consecutive query heads. After them come a mask, if `masked`, and the
key of a random draw, if `dropout` is not 0. A mask hides a key where it is false or -inf.

Beside its result, `attend` gives two statistics of each row: the largest score, and the reciprocal of the sum of the
exponentials. One number, their log-sum-exp, would lose the sum behind a mask of -1e9.

Around a ring, a call sees only one block of the keys. If it `suspends`, its sums are not yet divided, and its second
statistic is the sum of the exponentials. A call that `resumes` takes both results of that as its last operands.
If it is `striped`, block i of n along the sequence has positions i, i + n, i + 2n, ...
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mpipar._base import dtypes
from mpipar._ir.primitive import Block, Kind, Op, Primitive
from mpipar._primitives.elementwise import threefry
from mpipar._sharding.layout import Shape, TensorType, edges, largest_block, row_major
from mpipar._sharding.rule import Factors, Result, Rule

_SCORES_AT_ONCE = 1 << 18
_FEWEST_ROWS = 64
"""NumPy takes this many queries at a time, or more if their scores are still few."""


def groups_stay_together(heads: int, key_heads: int, counts: Shape) -> bool:
    """Whether nested splits of these counts leave each head of keys on the ranks of its queries."""
    return np.array_equal(edges(heads, counts) * key_heads, edges(key_heads, counts) * heads)


def dropout_threshold(p: float) -> int:
    """A weight is kept if the top 24 of its random bits reach this number, as in `mp.dropout`."""
    return math.ceil(float(np.float32(p)) * 2**24)


def dropout_boost(p: float) -> float:
    """The factor of a weight that is kept."""
    return 1 / (1 - p) if p < 1 else 0.0


def positions(block: Block, operand: int) -> range:
    """Where in the sequence the rows lie that this rank has of the queries (0) or the keys (1)."""
    type, first, step = block.op.operands[operand], block.operand_starts[operand][-2], 1
    if block.op.params.get("striped"):
        grid, (ring,) = type.layout.grid, type.layout.dims[-2]
        first, step = int(grid.coordinates[ring, grid.position[block.rank]]), grid.shape[ring]
    return range(first, first + step * type.local_shape(block.rank)[-2], step)


def causal_lead(block: Block) -> int:
    """Of this rank's blocks, query i may see the keys up to i plus this number."""
    queries, keys = positions(block, 0), positions(block, 1)
    return (queries.start - keys.start) // keys.step


def mask_part(block: Block) -> tuple[slice, slice]:
    """The rows and columns of this rank's block of the mask that belong to its queries and keys."""
    mask, parts = block.op.operands[3], []
    for operand, dim in enumerate((-2, -1)):
        held, is_whole = positions(block, operand), mask.shape[dim] > 1 and not mask.layout.real_dims[dim]
        parts.append(slice(held.start, held.stop, held.step) if is_whole else slice(None))
    return parts[0], parts[1]


def _rule(is_gradient: bool, *types: TensorType, masked: bool, dropout: float, whole_keys: bool, **_: Any) -> Rule:
    """With `whole_keys` each rank has all heads of keys, and where queries are cut their gradients are pending."""
    q, k, v = types[:3]
    dtype, batch = dtypes.computing(q.dtype), range(q.ndim - 3)
    queries: Factors = (*batch, "heads", "queries", None)
    keys: Factors = (*batch, None if whole_keys else "heads", None, None)
    operands = [queries, keys, keys]
    if masked:
        operands.append(tuple(f if size == full else None for f, size, full in zip(queries, types[3].shape, q.shape)))
    if dropout:
        operands.append(())
    if is_gradient:
        results = [Result(x.shape, dtype, factors) for x, factors in zip((q, k, v), operands)]
        operands += [queries] * 3
    else:
        results = [Result((*q.shape[:-1], width), dtype, queries) for width in (v.shape[-1], 2)]
    fits: Any = {} if whole_keys else {"heads": partial(groups_stay_together, q.shape[-3], k.shape[-3])}
    shape, factors, further = results[0].shape, results[0].factors, tuple(results[1:])
    return Rule(shape, dtype, tuple(operands), factors, fits=fits, counts_elements=bool(dropout), further=further)


def _flops(by_key_width: int, by_value_width: int, op: Op) -> int:
    q, k, v = (largest_block(x.shape, x.layout) for x in op.operands[:3])
    hidden = max(min(q[-2], k[-2]) - _FEWEST_ROWS, 0) // 2 if op.params.get("causal") else 0  # whole blocks are skipped
    return 2 * math.prod(q[:-1]) * (k[-2] - hidden) * (by_key_width * k[-1] + by_value_width * v[-1])


class _Piece(NamedTuple):
    """Some queries, with their scores for all the keys that they need."""

    queries: tuple[Any, ...]
    keys: tuple[Any, ...]
    """Indices into the operands."""
    scores: np.ndarray
    hidden: np.ndarray | None
    kept: np.ndarray | None

    def dropped(self, x: np.ndarray, p: float) -> np.ndarray:
        return x if self.kept is None else np.where(self.kept, x * dropout_boost(p), 0)


def _head_spans(block: Block, heads: int, key_heads: int) -> Iterator[tuple[slice, slice]]:
    """This rank's heads of queries, in runs against which their heads of keys broadcast."""
    (q, k), (first, first_key) = block.op.operands[:2], (start[-3] for start in block.operand_starts[:2])
    group = q.shape[-3] // k.shape[-3]
    if group == 1 and not block.op.params.get("whole_keys"):
        yield slice(0, heads), slice(0, heads)
        return
    for head in range(key_heads):
        start = (first_key + head) * group - first
        if max(start, 0) < min(start + group, heads):
            yield slice(max(start, 0), min(start + group, heads)), slice(head, head + 1)


def _pieces(
    block: Block, operands: Sequence[np.ndarray], scale: float, causal: bool, masked: bool, dropout: float, **_: Any
) -> Iterator[_Piece]:
    """Keys after the last query are left out, unless a NaN or an infinity must spread through a weight of 0."""
    (q, k), lead = operands[:2], causal_lead(block)
    length, total = q.shape[-2], k.shape[-2]
    whole_mask = operands[3][(..., *mask_part(block))] if masked else None
    for heads, key_heads in _head_spans(block, q.shape[-3], k.shape[-3]) if q.size else ():
        step = max(_FEWEST_ROWS, _SCORES_AT_ONCE // (math.prod(q[..., heads, :, :].shape[:-2]) * max(total, 1)))
        skips = causal and step < total and _are_finite(operands, masked)
        for first in range(0, length, step):
            rows = slice(first, min(first + step, length))
            count = min(total, max(0, lead + rows.stop)) if skips else total
            queries, keys = (..., heads, rows, slice(None)), (..., key_heads, slice(count), slice(None))
            scores, hidden, kept = q[queries] @ k[keys].swapaxes(-1, -2), None, None
            scores *= scale
            if whole_mask is not None:
                down, across = (at if n > 1 else slice(None) for at, n in zip((heads, rows), whole_mask.shape[-3:]))
                mask = whole_mask[..., down, across, :count]
                hidden = ~mask if mask.dtype == bool else mask == -np.inf
                if mask.dtype != bool:
                    scores += mask
            if causal:
                future = np.arange(count) > np.arange(rows.start, rows.stop)[:, None] + lead
                hidden = future if hidden is None else hidden | future
            if hidden is not None:
                np.copyto(scores, -np.inf, where=hidden)
            if dropout:
                kept = _kept(block, operands[3 + masked], (heads, rows, slice(count)), dropout)
            yield _Piece(queries, keys, scores, hidden, kept)


def _are_finite(operands: Sequence[np.ndarray], masked: bool) -> bool:
    return all(np.isfinite(x).all() for x in (*operands[:3], *operands[3 + masked :]))


def _kept(block: Block, key: np.ndarray, part: tuple[slice, slice, slice], p: float) -> np.ndarray:
    """Which weights dropout keeps, of these among this rank's heads, queries and keys."""
    q, k = block.op.operands[:2]
    steps = row_major((*q.shape[:-1], k.shape[-2]))
    *batch, heads = (range(at, at + size) for at, size in zip(block.operand_starts[0], block.shape[:-2]))
    taken = *batch, heads[part[0]], positions(block, 0)[part[1]], positions(block, 1)[part[2]]
    lines = (np.array(indices, np.uint64) * np.uint64(step) for indices, step in zip(taken, steps))
    assert threefry.evaluate is not None
    return threefry.evaluate(block, key, sum(np.ix_(*lines))) >> np.uint64(40) >= dropout_threshold(p)


def _attend(
    block: Block, *operands: np.ndarray, resumes: bool = False, suspends: bool = False, **params: Any
) -> tuple[np.ndarray, ...]:
    (q, _, v), earlier = operands[:3], operands[-2:]
    result, statistics = (np.empty((*q.shape[:-1], width), q.dtype) for width in (v.shape[-1], 2))
    for piece in _pieces(block, operands[:-2] if resumes else operands, **params):
        top = piece.scores.max(-1, keepdims=True, initial=-np.inf)
        if resumes:
            old_top, old_total = np.split(earlier[1][piece.queries], 2, -1)
            top = np.maximum(top, old_top)
        shift = np.where(top == -np.inf, 0, top)
        powers = np.exp(np.subtract(piece.scores, shift, out=piece.scores), out=piece.scores)
        total, sums = powers.sum(-1, keepdims=True), piece.dropped(powers, params["dropout"]) @ v[piece.keys]
        if resumes:
            factor = np.exp(old_top - shift)
            total += old_total * factor
            sums += earlier[0][piece.queries] * factor
        share = np.where((total == 0) & params["masked"], 0, 1 / total)
        result[piece.queries] = sums if suspends else sums * share
        statistics[piece.queries] = np.concatenate([top, total] if suspends else [shift, share], -1)
    return result, statistics


def _gradients(block: Block, *operands: np.ndarray, **params: Any) -> tuple[np.ndarray, ...]:
    q, k, v, *_, result, statistics, g = operands
    dq, dk, dv = (np.zeros(x.shape, q.dtype) for x in (q, k, v))

    def add(total: np.ndarray, part: np.ndarray) -> None:
        total += part if part.shape == total.shape else part.sum(-3, keepdims=True)

    for piece in _pieces(block, operands, **params):
        seed, known = g[piece.queries], statistics[piece.queries]
        weights = np.exp(np.subtract(piece.scores, known[..., :1], out=piece.scores), out=piece.scores)
        weights *= known[..., 1:]
        add(dv[piece.keys], piece.dropped(weights, params["dropout"]).swapaxes(-1, -2) @ seed)
        change = piece.dropped(seed @ v[piece.keys].swapaxes(-1, -2), params["dropout"])
        change -= (seed * result[piece.queries]).sum(-1, keepdims=True)
        change *= weights
        if piece.hidden is not None:
            np.copyto(change, 0, where=piece.hidden)
        dq[piece.queries] = change @ k[piece.keys]
        add(dk[piece.keys], change.swapaxes(-1, -2) @ q[piece.queries])
    dq *= params["scale"]
    dk *= params["scale"]
    return dq, dk, dv


# Neither has a gradient of its own: `mp.attention` pairs them, and takes higher derivatives of the composition.
attend = Primitive(
    "attend",
    partial(_rule, False),
    _attend,
    None,
    Kind.CONTRACTION,
    flops=partial(_flops, 1, 1),
    arithmetic="attention_flops",
    takes_complex=False,
    has_several_results=True,
)

# Its operands are those of `attend`, then both results of that, and then the cotangent.
attend_gradients = Primitive(
    "attend_gradients",
    partial(_rule, True),
    _gradients,
    None,
    Kind.CONTRACTION,
    flops=partial(_flops, 3, 2),
    arithmetic="attention_flops",
    takes_complex=False,
    has_several_results=True,
)


def _spans_rule(q: TensorType, k: TensorType, v: TensorType, spans: TensorType, scale: float, whole_keys: bool) -> Rule:
    rule = _rule(False, q, k, v, masked=False, dropout=0, whole_keys=whole_keys)
    return replace(rule, operands=(*rule.operands, (0, None, None, None)))


def _attend_spans(
    block: Block, q: np.ndarray, k: np.ndarray, v: np.ndarray, spans: np.ndarray, scale: float, whole_keys: bool
) -> tuple[np.ndarray, ...]:
    result, statistics = (np.empty((*q.shape[:-1], width), q.dtype) for width in (v.shape[-1], 2))
    options: dict[str, Any] = {"scale": scale, "causal": False, "masked": False, "dropout": 0}
    for row, (first, stop) in enumerate(spans[:, 0, 0].tolist()):
        result[row], statistics[row] = _attend(block, q[row], k[row, :, first:stop], v[row, :, first:stop], **options)
    return result, statistics


# `attend` on [batch, heads, sequence, width], for a cache. Its last operand, int64 [batch, 1, 1, 2], has for each row
# the first key that its queries see and the one after their last. No other key or value is read.
attend_spans = Primitive(
    "attend_spans",
    _spans_rule,
    _attend_spans,
    None,
    Kind.CONTRACTION,
    flops=partial(_flops, 1, 1),
    arithmetic="attention_flops",
    takes_complex=False,
    has_several_results=True,
)
