"""Where a cache of keys or values lies, and its use without moving it. A cache is [heads, slots, width]."""

import numpy as np

from mpipar._ir.graph import Value
from mpipar._partition.calls import move
from mpipar._partition.requests import macro
from mpipar._primitives.attention import attend_spans, groups_stay_together
from mpipar._primitives.indexing import put
from mpipar._sharding.layout import Shape, TensorType, make_layout, replicated, translate


def cache_type(shape: Shape, dtype: np.dtype, heads: int, weight: Value) -> TensorType:
    """On the ranks of the [in, out] `weight` that makes its entries, and cut like that if the `heads` queries allow."""
    layout = weight.type.layout
    axes = layout.dims[1]
    fits = groups_stay_together(heads, shape[0], tuple(layout.grid.shape[axis] for axis in axes))
    return TensorType(shape, dtype, make_layout(layout.grid, (axes if fits else (), (), ())))


@macro
def written(cache: Value, slots: Value, entries: Value) -> Value:
    """`cache` with `entries` in `slots`. These are not checked, so nothing keeps a plan from writing in place."""
    layout, why = cache.type.layout, "new entries of a cache"
    return put(move(entries, layout, why), move(slots, replicated(layout.grid, 1), why), cache, axis=1)


@macro
def attended(q: Value, k: Value, v: Value, spans: Value, scale: float) -> Value:
    """Attention on [batch, heads, sequence, width], for which only the queries move. See `attend_spans`."""
    layout, why = k.type.layout, "queries go to the cache"
    heads = layout.dims[1] or translate(q.type.layout, layout.grid).dims[1]
    q = move(q, make_layout(layout.grid, ((), heads, (), ())), why)
    spans = move(spans, replicated(layout.grid, 4), why)
    return attend_spans(q, k, v, spans, scale=scale, whole_keys=not layout.dims[1])[0]
