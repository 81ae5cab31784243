"""Spreads attention over the ranks that cut its sequence, and moves blocks there and back.

Those ranks become two axes. Along one, an all-to-all trades their cut of the sequence for a cut of the heads. Along the
other, the ring, the sequence stays cut.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from mpipar._ir.context import now
from mpipar._ir.graph import Value
from mpipar._machine.cost import DEFAULT_MACHINE
from mpipar._partition.calls import move
from mpipar._primitives.attention import groups_stay_together
from mpipar._sharding.grid import Grid, contains, grid_of
from mpipar._sharding.layout import Axes, Layout, Shape, TensorType, largest_block, make_layout

_WHY = "attention over a cut sequence"


@dataclass(frozen=True, eq=False)
class Spread:
    """Where the blocks of one call of attention lie while it runs."""

    grid: Grid
    ring: int
    """An axis of the grid. The next one cuts heads."""
    outer: tuple[Axes, ...]
    """The cuts that the batch dims and the heads have already."""
    repeats: int
    """How often each head of keys must be repeated for all ranks to have those of their queries."""

    @property
    def turns(self) -> int:
        """The ranks in a ring."""
        return self.grid.shape[self.ring]

    def type_of(self, shape: Shape, dtype: np.dtype, turn: int = 0) -> TensorType:
        """The type of queries, keys or the like, once their blocks have been passed on `turn` times."""
        return TensorType(shape, dtype, self._layout(self.outer, (self.ring,), turn=turn))

    def dealt(self, x: Value) -> Value:
        """Queries, keys or the like, from any layout."""
        x = move(x, self._before(), _WHY)
        return move(x, self.type_of(x.shape, x.dtype).layout, _WHY)

    def dealt_mask(self, mask: Value, queries: Shape) -> Value:
        """A mask, with all the keys. Its rows stay whole if they are, and are otherwise dealt as the queries are."""
        outer = tuple(axes if size == full else () for axes, size, full in zip(self.outer, mask.shape, queries))
        rows = (self.ring,) if mask.shape[-2] > 1 and any(mask.type.layout.real_dims[-2:]) else ()
        return move(mask, self._layout(outer, rows, mask.shape[-3] == queries[-3]), _WHY)

    def collected(self, x: Value, layout: Layout) -> Value:
        """What `dealt` makes `x` of, under `layout`."""
        return move(move(x, self._before(), _WHY), layout, _WHY)

    def _before(self) -> Layout:
        return self._layout(self.outer, (self.ring, self.ring + 1), False)

    def _layout(self, outer: tuple[Axes, ...], sequence: Axes, cuts_heads: bool = True, turn: int = 0) -> Layout:
        heads = outer[-1] + (self.ring + 1,) * cuts_heads
        return make_layout(_rotated(self.grid, self.ring, turn), (*outer[:-1], heads, sequence, ()))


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
        row_bytes, moved = (width + value_width) * itemsize, 1 - 1 / parts
        dealing = DEFAULT_MACHINE.transfer_seconds(int((rows + key_rows) * row_bytes * moved)) if moved else 0
        passing = DEFAULT_MACHINE.transfer_seconds(int(key_rows * row_bytes))
        flops = rows * keys * (4 * width + 3 * value_width) * (1 if causal else 2)
        return 2 * dealing + 3 * (turns - 1) * passing + DEFAULT_MACHINE.compute_seconds(flops, 0)

    parts = min((n for n in range(1, min(ranks, held_heads) + 1) if ranks % n == 0), key=seconds)
    split, ring, renumbered = _split(grid, sequence, parts)
    cuts = tuple(tuple(renumbered[axis] for axis in axes) for axes in outer)
    return Spread(split, ring, cuts, repeats(parts))


def _split(grid: Grid, axes: Axes, parts: int) -> tuple[Grid, int, dict[int, int]]:
    """`grid` with a ring and an axis of size `parts` in place of `axes`; the ring; and where the other axes are."""
    before = range(min(axes))
    after = [axis for axis in range(min(axes), len(grid.shape)) if axis not in axes]
    name = ".".join(grid.names[axis] for axis in axes)
    shape = *(grid.shape[axis] for axis in before), -1, parts, *(grid.shape[axis] for axis in after)
    names = *(grid.names[axis] for axis in before), f"{name}:ring", f"{name}:heads", *(grid.names[a] for a in after)
    renumbered = {axis: axis for axis in before} | {axis: at for at, axis in enumerate(after, len(before) + 2)}
    return grid_of(grid.transposed((*before, *axes, *after)).array.reshape(shape), names), len(before), renumbered
