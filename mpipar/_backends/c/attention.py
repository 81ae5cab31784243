"""The arguments of the attention kernel, and the copies that it needs around a ring."""

import math

import numpy as np

from mpipar._backends.c.launch import Launch, SingleCall, shares
from mpipar._backends.c.library import Fixed
from mpipar._backends.c.loops import copy_launch, zero_launch
from mpipar._backends.c.tiles import WIDEST_PANEL, round_up, tile_mode
from mpipar._base import dtypes
from mpipar._compiler.program import ALIGNMENT, Call, View
from mpipar._compiler.target import ResultOrder
from mpipar._primitives.attention import (
    attend,
    attend_gradients,
    attend_spans,
    causal_lead,
    dropout_boost,
    dropout_threshold,
    mask_part,
    positions,
)
from mpipar._primitives.rows import copy_rows
from mpipar._sharding.layout import row_major

_PATCH_KEYS = 128
"""The keys in a patch of scores, which should stay in the first cache or close to it. A multiple of 16."""
_BYTES_OF_BLOCKS = 320 << 10
"""Blocks of queries that take this much memory go through the keys together, and should stay in the second cache."""

# As attention.c has them.
_QUERIES, _RUN, _PATCH_PIECES, _BLOCK_PIECES = 64, 4, 5, 5
_ARRAYS = "q", "k", "v", "mask", "draw", "old_out", "old_statistics", "out", "statistics", "g", "dq", "dk", "dv"

_STAGGER = 6 * ALIGNMENT
"""Added to each piece of scratch memory, so that the pieces do not compete for the same places in a cache."""


def _lower_attention(call: Call, rank: int, threads: int) -> Launch | None:
    op, block = call.step.op, call.step.op.block(rank)
    is_gradient, has_spans = op.primitive is attend_gradients, op.primitive is attend_spans
    params = {"masked": False, "causal": False, "dropout": 0} | op.params
    resumes, suspends = params.get("resumes", False), params.get("suspends", False)
    absent = {"mask": not (params["masked"] or has_spans), "draw": not params["dropout"]}
    absent["old_out"] = absent["old_statistics"] = not resumes
    given = dict(zip((name for name in _ARRAYS if not absent.get(name)), call.inputs + call.outputs))
    q, k, v = call.inputs[:3]
    mode = tile_mode(*(given[name].dtype for name in ("q", "k", "v", "g") if name in given))
    if mode is None or block is None:
        return None
    *batch, heads, queries, width = q.shape
    (key_heads, keys, value_width), (all_q, all_k) = v.shape[-3:], op.operands[:2]
    group, (starts, key_starts) = all_q.shape[-3] // all_k.shape[-3], block.operand_starts[:2]
    *outer_steps, row_step, _ = row_major((*all_q.shape[:-1], all_k.shape[-2]))
    rows, columns = positions(block, 0), positions(block, 1)
    first_draw = sum(map(math.prod, zip(starts, outer_steps))) + rows.start * row_step + columns.start
    draw_steps = *outer_steps, rows.step * row_step, columns.step
    if params["masked"]:
        given["mask"] = _part(given["mask"], *mask_part(block))
    real_bytes, parts = op.type.dtype.itemsize, shares(math.prod(q.shape[:-2]) * max(queries, 8) * keys, threads)
    row_bytes = round_up(max(width, value_width), WIDEST_PANEL) * real_bytes
    head_bytes, block_bytes = (count * row_bytes + _STAGGER for count in (round_up(keys, _RUN), _QUERIES))
    patch_bytes = _PATCH_KEYS * _QUERIES * real_bytes + _STAGGER
    blocks = max(1, min(round(_BYTES_OF_BLOCKS / _BLOCK_PIECES / block_bytes), -(-group * queries // _QUERIES)))
    share_bytes = ALIGNMENT + _PATCH_PIECES * patch_bytes + (1 + _BLOCK_PIECES * blocks) * block_bytes
    share_bytes += (4 if is_gradient else 2) * head_bytes

    mask_kind = 0 if not params["masked"] else 1 if given["mask"].dtype == dtypes.bool_ else 2
    p = params["dropout"]
    numbers = [is_gradient, mask_kind, params["causal"], bool(p), dropout_threshold(p), resumes, suspends, has_spans]
    numbers += np.array([params["scale"], dropout_boost(p)]).view(np.int64).tolist()
    numbers += [heads, key_heads, queries, keys, width, value_width]
    numbers += [group, starts[-3] - key_starts[-3] * group, causal_lead(block), first_draw]
    numbers += [_PATCH_KEYS, blocks, share_bytes, head_bytes, block_bytes, patch_bytes, len(batch), *batch]
    views = [given.get(name, k) for name in _ARRAYS]  # the kernel does not touch one that is absent
    for name, view in zip(_ARRAYS, views):
        strides = draw_steps if name == "draw" else view.broadcast_strides(len(q.shape))
        numbers += [view.dtype == dtypes.bfloat16, *strides]
    kernel = Fixed("attention.c", "attention", mode)
    return Launch(kernel, views, numbers, parts, is_gradient and parts > 1, parts * share_bytes)


def _part(view: View, rows: slice, columns: slice = slice(None)) -> View:
    """`view[..., rows, columns]`."""
    down, across, (*outer, row, column) = range(view.shape[-2])[rows], range(view.shape[-1])[columns], view.strides
    return view._replace(
        shape=(*view.shape[:-2], len(down), len(across)),
        strides=(*outer, row * down.step, column * across.step),
        offset=view.offset + row * down.start + column * across.start,
    )


def _lower_copy(call: Call, threads: int) -> Launch:
    source, (target,) = call.inputs[0], call.outputs
    shared = slice(min(source.shape[-2], target.shape[-2]))
    zeros = zero_launch(target, threads) if source.size < target.size else None
    if zeros is not None and not source.size:
        return zeros
    return copy_launch(_part(source, shared), _part(target, shared), threads)._replace(first=zeros)


def _lower(call: Call, rank: int, threads: int) -> Launch | None:
    return _lower_copy(call, threads) if call.step.op.primitive is copy_rows else _lower_attention(call, rank, threads)


ATTENTION = SingleCall((attend, attend_gradients, attend_spans, copy_rows), _lower, ResultOrder.MATRICES)
