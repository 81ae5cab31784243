"""The keys and values that a block keeps while it generates."""

import math
from typing import NamedTuple

from mpipar._base import dtypes
from mpipar._ir.context import now
from mpipar._ops.assembly import stack
from mpipar._ops.attention import attention
from mpipar._ops.pointwise import maximum
from mpipar._partition.caches import attended, cache_type, written
from mpipar._runtime.state import uninitialized
from mpipar._tensor.creation import arange, zeros_like
from mpipar._tensor.state import assign
from mpipar._tensor.tensor import Tensor, peek, read, wrap


class Cache(NamedTuple):
    """Both are [key heads, rows * capacity, width]: each row of the batch has a slot for each of its positions."""

    keys: Tensor
    values: Tensor


def empty_cache(weight: Tensor, heads: int, key_heads: int, slots: int) -> Cache:
    """For the block whose keys `weight` makes. float16 is kept as float32, since the kernel would convert all of it."""
    dtype = weight.dtype if now.autocast is None or weight.dtype == dtypes.float64 else now.autocast
    dtype = dtypes.float32 if dtype == dtypes.float16 else dtype
    type = cache_type((key_heads, slots, weight.shape[1] // key_heads), dtype, heads, peek(weight))
    return Cache(wrap(uninitialized(type)), wrap(uninitialized(type)))


def self_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: Cache | None,
    at: Tensor | None,
    *,
    window: int | None = None,
    scale: float | None = None,
    dropout: float = 0,
) -> Tensor:
    """Causal attention on [batch, heads, sequence, width], in which a token sees the last `window` at most.

    The keys and values are written to `cache`. With `at`, [batch, 1], each row is one token at that position, and the
    tokens before it are in the cache. Without, the rows start at position 0.
    """
    rows, key_heads, length, width = k.shape
    if cache is not None:
        capacity = cache.keys.shape[1] // rows
        slots = (capacity * arange(rows)[:, None] + (arange(length) if at is None else at)).reshape(-1)
        for kept, new in zip(cache, (k, v)):
            entries = new.astype(kept.dtype).swapaxes(0, 1).reshape(key_heads, -1, width)
            assign(kept, wrap(written(read(kept), read(slots), read(entries))))
    if cache is None or at is None:
        mask = None if window is None or window >= length else arange(length)[:, None] - window < arange(length)
        return attention(q, k, v, mask=mask, causal=True, scale=scale, dropout=dropout)
    first = zeros_like(at) if window is None else maximum(at + 1 - window, 0)
    spans = stack([first, at + 1], -1)[:, None]
    keys, values = (read(kept.reshape(key_heads, rows, capacity, width).swapaxes(0, 1)) for kept in cache)
    scale = 1 / math.sqrt(width) if scale is None else scale
    return wrap(attended(read(q.astype(keys.dtype)), keys, values, read(spans), scale)).astype(v.dtype)
