"""A leg: one collective on the route of a tensor from one layout to another."""

from functools import cached_property

import numpy as np

from mpipar._base.interned import Interned
from mpipar._sharding.grid import positions_in
from mpipar._sharding.layout import Axes, Boxes, Layout, TensorType, all_boxes

LOCAL = "local"
"""The kind of a leg that needs no communication."""
HALO = "halo"
"""The kind of a leg that carries only the edges of blocks, to the ranks that read across a cut."""
KINDS = ("all_gather", "reduce_scatter", "all_to_all", "all_reduce", "send_recv", "broadcast", HALO)


class Leg(metaclass=Interned):
    """One collective. `types` holds its source, the type between its rounds if it has two, and its target."""

    def __init__(self, kind: str, types: tuple[TensorType, ...]) -> None:
        self.kind, self.types = kind, types
        self.source, self.target = types[0], types[-1]
        self.digest = hash(tuple(t.digest for t in types))

    def __str__(self) -> str:
        source, target = self.source.layout.grid, self.target.layout.grid
        if source is target:
            return f"{self.kind} {self.source} -> {self.target}"
        return f"{self.kind} {self.source} on {source} -> {self.target} on {target}"

    @cached_property
    def keeps_blocks(self) -> bool:
        """Whether the leg only renames the layout: each rank of the target keeps the array that it has."""
        return (
            self.kind == LOCAL
            and not added_pending(self.source.layout, self.target.layout)
            and all(np.array_equal(a, b) for a, b in zip(*held_and_needed(self.source, self.target.layout)))
        )


def resolved_axes(source: Layout, target: Layout) -> Axes:
    """The axes whose pending reduction is carried out on the way."""
    kept = target.pending if target.grid is source.grid else ()
    return tuple(axis for axis in source.real_pending if axis not in kept)


def added_pending(source: Layout, target: Layout) -> Axes:
    """The axes of `target` along which one rank keeps the value and the others get zeros."""
    kept = source.pending if target.grid is source.grid else ()
    return tuple(axis for axis in target.real_pending if axis not in kept)


def held_and_needed(source: TensorType, target: Layout) -> tuple[Boxes, Boxes]:
    """For each rank of the target: the block that it holds, empty outside the source's grid, and the one it needs."""
    where = positions_in(target.grid, source.layout.grid)
    start, stop = all_boxes(source.shape, source.layout)
    return (start[where], np.where(where[:, None] < 0, start[where], stop[where])), all_boxes(source.shape, target)
