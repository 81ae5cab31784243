"""Attention and its gradients in NumPy, and operands to compare them on."""

import numpy as np
from oracles import close

import mpipar as mp
from mpipar._ir.primitive import Op
from mpipar._partition.calls import emit
from mpipar._partition.requests import macro
from mpipar._primitives.rows import copy_rows
from mpipar._tensor.tensor import read, wrap


@np.errstate(all="ignore")
def formula(q, k, v, g, mask=True, causal=False, scale=None, kept=1):
    """The result and the three gradients in float64. `kept` is each weight's factor under dropout."""
    q, g, group = np.float64(q), np.float64(g), q.shape[-3] // k.shape[-3]
    k, v = (np.repeat(np.float64(x), group, -3) for x in (k, v))
    scale, mask = q.shape[-1] ** -0.5 if scale is None else scale, np.asarray(mask)
    addend = np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
    seen = (np.tri(q.shape[-2], k.shape[-2], dtype=bool) | (not causal)) & (addend != -np.inf)
    scores = np.where(seen, q @ k.swapaxes(-1, -2) * scale + addend, -np.inf)
    is_blind = ~seen.any(-1, keepdims=True)
    weights = np.exp(scores - np.where(is_blind, 0, scores.max(-1, keepdims=True)))
    weights /= np.where(is_blind, 1, weights.sum(-1, keepdims=True))
    change = g @ v.swapaxes(-1, -2) * kept
    change = np.where(seen, weights * (change - (change * weights).sum(-1, keepdims=True)) * scale, 0)
    of_keys = change.swapaxes(-1, -2) @ q, (weights * kept).swapaxes(-1, -2) @ g
    of_keys = (x.reshape(*x.shape[:-3], -1, group, *x.shape[-2:]).sum(-3) for x in of_keys)
    return weights * kept @ v, change @ k, *of_keys


def operands(batch, heads, key_heads, queries, keys, width, value_width, dtype=np.float32):
    """Queries, keys, values and a cotangent."""
    rng = np.random.default_rng(0)
    shapes = (heads, queries, width), (key_heads, keys, width), (key_heads, keys, value_width)
    return [rng.standard_normal((batch, *x)).astype(dtype) for x in (*shapes, (heads, queries, value_width))]


def masks(batch, heads, queries, keys):
    rng, key, query = np.random.default_rng(1), np.arange(keys), np.arange(queries)[:, None]
    window = abs(key - query) < 20
    return {
        "padding": key < np.linspace(keys * 0.4, keys, batch).reshape(-1, 1, 1, 1),
        "left padding": key >= keys * 0.6,
        "window": window,
        "random": rng.random((batch, heads, queries, keys)) < 0.5,
        "by head": rng.random((heads, 1, keys)) < 0.5,
        "by query": query % 3 > 0,
        "added": np.where(window, rng.standard_normal((heads, queries, keys)), -np.inf).astype(np.float32),
    }


def kept_by_dropout(p, *shape):
    """The factors that the next draw gives to weights of this shape. The stream is left where it was."""
    mp.random.seed(5)
    kept = mp.dropout(mp.ones(shape, mp.float64), p).numpy()
    mp.random.seed(5)
    return kept


def all_close(found, expected):
    """On one scale for all, since the gradient of a query that sees one key is 0 only by cancellation."""
    assert [x.shape for x in found] == [x.shape for x in expected]
    close(np.concatenate([x.numpy().ravel() for x in found]), np.concatenate([x.ravel() for x in expected]))


def with_gradients(q, k, v, g, **options):
    result, pullback = mp.vjp(lambda *operands: mp.attention(*operands, **options), q, k, v)
    return result, *pullback(g)


def copied(x):
    """`x`, through the copy that holds blocks back around a ring, which one process never needs."""
    return wrap(macro(lambda x: emit(Op(copy_rows, (), (x.type,), x.type), (x,))[0])(read(x)))
