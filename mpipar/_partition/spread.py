"""Spreads attention over the ranks that cut its sequence, and moves blocks there and back.

Those ranks become two axes. Along one, an all-to-all trades their cut of the sequence for a cut of the heads. Along the
other, the ring, the sequence stays cut.

Under a causal mask the last block of queries would do most of the work. So a ring of n ranks then has *stripes*: rank i
has positions i, i + n, i + 2n, ..., and any two stripes make a triangle of scores. The tensors are permuted to match.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from mpipar._ir.context import now
from mpipar._ir.graph import Value
from mpipar._ir.primitive import Op, Primitive
from mpipar._ir.structural import reshard
from mpipar._machine.cost import nominal_seconds
from mpipar._partition.calls import emit, move
from mpipar._primitives.attention import groups_stay_together
from mpipar._primitives.movement import reshape, transpose
from mpipar._primitives.rows import copy_rows
from mpipar._sharding.grid import Grid, contains, grid_of
from mpipar._sharding.layout import Axes, Layout, Shape, TensorType, all_boxes, edges, largest_block, make_layout
from mpipar._sharding.ragged import tiled

_WHY = "attention over a cut sequence"


Way = tuple[tuple[Primitive, TensorType], ...]
"""Types, each with the primitive that links it to the one before, in either direction."""


@dataclass(frozen=True, eq=False)
class Spread:
    """Where the blocks of one call of attention lie while it runs."""

    grid: Grid
    ring: int
    """An axis of the grid. The next one cuts heads."""
    outer: tuple[Axes, ...]
    """The cuts of the batch dims and the heads."""
    repeats: int
    """How often each head of keys must be repeated for all ranks to have those of their queries."""
    is_striped: bool

    @property
    def turns(self) -> int:
        """The ranks in a ring."""
        return self.grid.shape[self.ring]

    def type_of(self, shape: Shape, dtype: np.dtype, turn: int = 0) -> TensorType:
        """The type of queries, keys or the like, once their blocks have been passed on `turn` times."""
        return _dealt_type(self, shape, dtype, self.outer, _rotated(self.grid, self.ring, turn))

    def dealt(self, x: Value, outer: tuple[Axes, ...] | None = None) -> Value:
        """Queries, keys or the like, from any layout."""
        for link, type in _way(self, x.shape, x.dtype, outer or self.outer, self.grid):
            x = _converted(x, link, type)
        return x

    def dealt_mask(self, mask: Value, queries: Shape) -> Value:
        """A mask, with all the keys. Its rows stay whole if they are, and are otherwise dealt as the queries are."""
        outer = tuple(axes if size == full else () for axes, size, full in zip(self.outer, mask.shape, queries))
        if mask.shape[-2] > 1 and any(mask.type.layout.real_dims[-2:]):
            return self.dealt(mask, outer)
        return move(mask, make_layout(self.grid, (*outer, (), ())), _WHY)

    def collected(self, x: Value, layout: Layout) -> Value:
        """What `dealt` makes `x` of, under `layout`. It may have been passed on since."""
        way = _way(self, x.shape, x.dtype, self.outer, x.type.layout.grid)
        for (_, type), (link, _) in zip(way[-2::-1], way[::-1]):
            x = _converted(x, link, type)
        return move(x, layout, _WHY)


@lru_cache(maxsize=4096)
def _dealt_type(spread: Spread, shape: Shape, dtype: np.dtype, outer: tuple[Axes, ...], grid: Grid) -> TensorType:
    type, turns = TensorType(shape, dtype, make_layout(grid, (*outer, (spread.ring,), ()))), spread.turns
    is_ragged = spread.is_striped and shape[-2] % turns
    return _with_rows(type, (shape[-2] - np.arange(turns) + turns - 1) // turns) if is_ragged else type


@lru_cache(maxsize=1024)
def _way(spread: Spread, shape: Shape, dtype: np.dtype, outer: tuple[Axes, ...], grid: Grid) -> Way:
    """From a sequence that both axes cut to one that only the ring of `grid` cuts.

    For stripes it is padded to whole rounds of the ring, and folded into [round, stripe] for the all-to-all.
    """
    (*batch, length, width), turns, dealt = shape, spread.turns, _dealt_type(spread, shape, dtype, outer, grid)
    ring, both, rounds = (spread.ring,), (spread.ring, spread.ring + 1), -(-length // turns)

    def before(sizes: Shape, *cuts: Axes) -> TensorType:
        heads = tuple(axis for axis in outer[-1] if axis not in both)
        return TensorType((*batch, *sizes, width), dtype, make_layout(spread.grid, (*outer[:-1], heads, *cuts, ())))

    def after(sizes: Shape, *cuts: Axes) -> TensorType:
        return TensorType((*batch, *sizes, width), dtype, make_layout(grid, (*outer, *cuts, ())))

    if not spread.is_striped:
        return (reshard, before((length,), both)), (reshard, dealt)
    ends = edges(rounds, tuple(grid.shape[axis] for axis in both)) * turns
    return (
        (reshard, _with_rows(before((length,), both), np.diff(ends.clip(max=length)))),
        (copy_rows, _with_rows(before((rounds * turns,), both), np.diff(ends))),
        (reshape, before((rounds, turns), both, ())),
        (reshard, after((rounds, turns), (), ring)),
        (transpose, after((turns, rounds), ring, ())),
        (reshape, after((turns * rounds,), ring)),
        (copy_rows, dealt),
    )


def _with_rows(type: TensorType, rows: np.ndarray) -> TensorType:
    """`type`, with blocks of these sizes along dim -2."""
    layout, (start, stop) = type.layout, all_boxes(type.shape, type.layout)
    shapes = stop - start
    shapes[:, -2] = rows[layout.grid.index_along(layout.dims[-2])]
    return tiled(shapes, type.dtype, layout)


def _converted(x: Value, link: Primitive, type: TensorType) -> Value:
    """The rules of the primitives do not know that these blocks coincide, so the calls are emitted as they are."""
    if link is reshard or type is x.type:
        return move(x, type.layout, _WHY)
    *outer, first, second, last = range(type.ndim)
    params = {reshape: (("shape", type.shape),), transpose: (("axes", (*outer, second, first, last)),), copy_rows: ()}
    return emit(Op(link, params[link], (x.type,), type), (x,))[0]


@lru_cache(maxsize=4096)
def _rotated(grid: Grid, axis: int, places: int) -> Grid:
    return grid_of(np.roll(grid.array.reshape(grid.shape), places, axis), grid.names)


def choose_spread(q: Value, k: Value, v: Value, causal: bool, itemsize: int) -> Spread | None:
    """The cheapest spread, or None unless the sequences of both queries and keys are cut."""
    queries, keys, values = (x.type.layout for x in (q, k, v))
    if not queries.real_dims[-2] or not (keys.real_dims[-2] or values.real_dims[-2]):
        return None
    if now.stage is not None and not contains(now.stage, queries.grid):
        return None
    return _cheapest(q.type, v.shape, causal, itemsize)


@lru_cache(maxsize=256)
def _cheapest(q: TensorType, values: Shape, causal: bool, itemsize: int) -> Spread:
    grid, (*outer, sequence, _) = q.layout.grid, q.layout.real_dims
    (*batch, held_heads, _, _), ranks = largest_block(q.shape, q.layout), grid.count(sequence)
    (heads, queries, width), (key_heads, keys, value_width) = q.shape[-3:], values[-3:]

    def repeats(parts: int) -> int:
        counts, group = (*(grid.shape[axis] for axis in outer[-1]), parts), heads // key_heads
        divisors = (n for n in range(1, group + 1) if group % n == 0)
        return next(n for n in divisors if groups_stay_together(heads, key_heads * n, counts))

    def seconds(parts: int) -> float:
        """Forward and backward, with the heads in so many parts. The choice is the same without gradients."""
        turns, all_heads = ranks // parts, math.prod(batch) * -(-held_heads // parts)
        rows = all_heads * -(-queries // turns)
        key_rows = all_heads * key_heads * repeats(parts) / heads * -(-keys // turns)
        row_bytes, moved = (width + value_width) * itemsize, 1 - 1 / (ranks if causal else parts)
        dealing = nominal_seconds(link_hops=1, link_bytes=(rows + key_rows) * row_bytes * moved) if moved else 0
        passing = nominal_seconds(link_hops=1, link_bytes=key_rows * row_bytes)
        flops = rows * keys * (4 * width + 3 * value_width) * (1 if causal else 2)
        return 2 * dealing + 3 * (turns - 1) * passing + nominal_seconds(flops=flops)

    parts = min((n for n in range(1, min(ranks, held_heads) + 1) if ranks % n == 0), key=seconds)
    split, ring, renumbered = _split(grid, sequence, parts)
    *cuts, by_head = (tuple(renumbered[axis] for axis in axes) for axes in outer)
    return Spread(split, ring, (*cuts, (*by_head, ring + 1)), repeats(parts), causal and parts < ranks)


def _split(grid: Grid, axes: Axes, parts: int) -> tuple[Grid, int, dict[int, int]]:
    """`grid` with a ring and an axis of size `parts` in place of `axes`; the ring; and where the other axes are."""
    before = range(min(axes))
    after = [axis for axis in range(min(axes), len(grid.shape)) if axis not in axes]
    name = ".".join(grid.names[axis] for axis in axes)
    shape = *(grid.shape[axis] for axis in before), -1, parts, *(grid.shape[axis] for axis in after)
    names = *(grid.names[axis] for axis in before), f"{name}:ring", f"{name}:heads", *(grid.names[a] for a in after)
    renumbered = {axis: axis for axis in before} | {axis: at for at, axis in enumerate(after, len(before) + 2)}
    return grid_of(grid.transposed((*before, *axes, *after)).array.reshape(shape), names), len(before), renumbered
