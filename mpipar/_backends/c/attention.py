"""The arguments of the attention kernel."""

import math

import numpy as np

from mpipar._backends.c.launch import Launch, SingleCall, shares
from mpipar._backends.c.library import Fixed
from mpipar._backends.c.tiles import WIDEST_PANEL, round_up, tile_mode
from mpipar._base import dtypes
from mpipar._compiler.program import ALIGNMENT, Call
from mpipar._compiler.target import ResultOrder
from mpipar._primitives.attention import attend, attend_gradients, dropout_boost, dropout_threshold
from mpipar._sharding.layout import row_major

_PATCH_KEYS = 128
"""The keys in a patch of scores, which should stay in the first cache or close to it. A multiple of 16."""
_BYTES_OF_BLOCKS = 320 << 10
"""Blocks of queries that take this much memory go through the keys together, and should stay in the second cache."""

# As attention.c has them.
_QUERIES, _RUN, _PATCH_PIECES, _BLOCK_PIECES = 64, 4, 5, 5
_ARRAYS = "q", "k", "v", "mask", "draw", "out", "statistics", "g", "dq", "dk", "dv"

_STAGGER = 6 * ALIGNMENT
"""Added to each piece of scratch memory, so that the pieces do not compete for the same places in a cache."""


def _lower(call: Call, rank: int, threads: int) -> Launch | None:
    op, block = call.step.op, call.step.op.block(rank)
    params, is_gradient = op.params, op.primitive is attend_gradients
    absent = {"mask": not params["masked"], "draw": not params["dropout"]}
    given = dict(zip((name for name in _ARRAYS if not absent.get(name)), call.inputs + call.outputs))
    q, k, v = call.inputs[:3]
    mode = tile_mode(*(given[name].dtype for name in ("q", "k", "v", "g") if name in given))
    if mode is None or block is None:
        return None
    *batch, heads, queries, width = q.shape
    (key_heads, keys, value_width), (all_q, all_k) = v.shape[-3:], op.operands[:2]
    group, (starts, key_starts) = all_q.shape[-3] // all_k.shape[-3], block.operand_starts[:2]
    draw_steps = row_major((*all_q.shape[:-1], keys))
    real_bytes, parts = op.type.dtype.itemsize, shares(math.prod(q.shape[:-2]) * max(queries, 8) * keys, threads)
    row_bytes = round_up(max(width, value_width), WIDEST_PANEL) * real_bytes
    head_bytes, block_bytes = (rows * row_bytes + _STAGGER for rows in (round_up(keys, _RUN), _QUERIES))
    patch_bytes = _PATCH_KEYS * _QUERIES * real_bytes + _STAGGER
    blocks = max(1, min(round(_BYTES_OF_BLOCKS / _BLOCK_PIECES / block_bytes), -(-group * queries // _QUERIES)))
    share_bytes = ALIGNMENT + _PATCH_PIECES * patch_bytes + (1 + _BLOCK_PIECES * blocks) * block_bytes
    share_bytes += (4 if is_gradient else 2) * head_bytes

    mask_kind = 0 if absent["mask"] else 1 if given["mask"].dtype == dtypes.bool_ else 2
    p = params["dropout"]
    numbers = [is_gradient, mask_kind, params["causal"], bool(p), dropout_threshold(p)]
    numbers += np.array([params["scale"], dropout_boost(p)]).view(np.int64).tolist()
    numbers += [heads, key_heads, queries, keys, width, value_width]
    numbers += [group, starts[-3] - key_starts[-3] * group, starts[-2], sum(map(math.prod, zip(starts, draw_steps)))]
    numbers += [_PATCH_KEYS, blocks, share_bytes, head_bytes, block_bytes, patch_bytes, len(batch), *batch]
    views = [given.get(name, k) for name in _ARRAYS]  # the kernel does not touch one that is absent
    for name, view in zip(_ARRAYS, views):
        strides = draw_steps if name == "draw" else view.broadcast_strides(len(q.shape))
        numbers += [view.dtype == dtypes.bfloat16, *strides]
    kernel = Fixed("attention.c", "attention", mode)
    return Launch(kernel, views, numbers, parts, is_gradient and parts > 1, parts * share_bytes)


ATTENTION = SingleCall((attend, attend_gradients), _lower, ResultOrder.MATRICES)
