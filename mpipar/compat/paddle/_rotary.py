"""The rotary position embedding of `paddle.incubate`."""

from typing import Any

import mpipar as mp


def fused_rotary_position_embedding(
    q: Any,
    k: Any = None,
    v: Any = None,
    sin: Any = None,
    cos: Any = None,
    position_ids: Any = None,
    use_neox_rotary_style: bool = True,
    time_major: bool = False,
    rotary_emb_base: float = 10000.0,
) -> tuple[mp.Tensor | None, ...]:
    """Rotate pairs of elements of `q`, `k` and `v`, which are [batch, sequence, heads, width] or None.

    Args:
        q: The queries.
        k: The keys.
        v: The values.
        sin: A row of `width` for each position, as has `cos`. By default they are computed from `rotary_emb_base`.
        cos: See `sin`.
        position_ids: For each token, its row of `sin` and `cos`.
        use_neox_rotary_style: Pair neighbours. With False, pair each element with the one half a width away.
        time_major: The sequence comes before the batch.
        rotary_emb_base: The frequencies fall from 1 towards its inverse.
    """
    length, width = q.shape[0 if time_major else 1], q.shape[-1]
    wide = mp.float64 if q.dtype == mp.float64 else mp.float32
    if q.ndim != 4 or width % 2:
        raise mp.ShapeError(f"rotary embeddings need [batch, sequence, heads, an even width], not {q.shape}")
    if sin is None or cos is None:
        if position_ids is not None or not use_neox_rotary_style:
            raise mp.ArgumentError("position_ids and use_neox_rotary_style=False need both sin and cos")
        frequencies = rotary_emb_base ** (mp.arange(width, dtype=mp.float64) // 2 * (-2 / width))
        angles = mp.outer(mp.arange(length, dtype=mp.float64), frequencies)
        sin, cos = mp.sin(angles), mp.cos(angles)

    def by_token(table: Any) -> mp.Tensor:
        rows = mp.reshape(table, (-1, width))
        rows = rows[None, :length] if position_ids is None else mp.take(rows, position_ids, 0)
        rows = mp.astype(mp.swapaxes(rows, 0, 1) if time_major else rows, wide)
        return mp.expand_dims(rows, 2)

    def rotated(x: Any) -> mp.Tensor:
        if use_neox_rotary_style:
            turned = mp.reshape(mp.stack([-x[..., 1::2], x[..., ::2]], -1), x.shape)
        else:
            turned = mp.concatenate([-x[..., width // 2 :], x[..., : width // 2]], -1)
        return mp.astype(x * cos + turned * sin, x.dtype)

    sin, cos = by_token(sin), by_token(cos)
    return tuple(None if x is None else rotated(x) for x in (q, k, v))
