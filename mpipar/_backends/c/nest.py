"""The loops around a generated kernel's innermost one.

Sizes and outer strides are arguments and not literals, so one compiled kernel serves every layer, rank and batch size.
"""

import math
from collections.abc import Sequence

from mpipar._backends.c.matrices import Extent, merge
from mpipar._sharding.layout import Shape

_TILE = 2048
_LITERAL_LENGTH = 1024


class Nest:
    """Walks several arrays over `shape`, an item at a time: a whole row if `by_rows`, else a tile of one.

    The dims nest in `order`, outermost first, which is by default their own.
    """

    def __init__(self, shape: Shape, strides: Sequence[Shape], by_rows: bool, order: Shape = ()) -> None:
        extents = [Extent(shape[dim], tuple(steps[dim] for steps in strides)) for dim in order or range(len(shape))]
        merged = [*merge(extents[:-1]), extents[-1]] if by_rows else merge(extents)
        *self._outer, self._inner = merged or [Extent(1, (0,) * len(strides))]
        self._is_tiled = not by_rows and (not self._outer or self._inner.size > _LITERAL_LENGTH)
        self.length = min(self._inner.size, _TILE) if self._is_tiled else self._inner.size
        self._tiles = -(-self._inner.size // _TILE) if self._is_tiled else 1
        self.items = math.prod(extent.size for extent in self._outer) * self._tiles
        self.numbers: list[int] = []

    def number(self, value: int) -> str:
        """An expression for a number that is passed at run time."""
        self.numbers.append(value)
        return f"n[{len(self.numbers) - 1}]"

    def open(self) -> list[str]:
        """Lines that open the loop over items, which defines `length` and the indices. It needs a closing brace."""
        items = self.number(self.items)
        first, last = f"{items} * part / parts", f"{items} * (part + 1) / parts"
        lines = [f"for (i64 item = {first}, last = {last}; item < last; item++) {{", "u64 rest = item;"]
        if self._is_tiled:
            lines += self._index("tile", self._tiles, bool(self._outer))
            lines.append(f"const i64 length = smaller({_TILE}, {self.number(self._inner.size)} - tile * {_TILE});")
        else:
            known = self.length <= _LITERAL_LENGTH
            lines.append(f"const i64 length = {self.length if known else self.number(self.length)};")
        for dim in reversed(range(len(self._outer))):
            lines += self._index(f"i{dim}", self._outer[dim].size, dim > 0)
        return lines

    def _index(self, name: str, size: int, has_outer: bool) -> list[str]:
        if not has_outer:
            return [f"const i64 {name} = rest;"]
        count = self.number(size)
        return [f"const i64 {name} = rest % {count};", f"rest /= {count};"]

    def step(self, array: int) -> int:
        """An array's stride in the innermost loop."""
        return self._inner.strides[array]

    def start(self, array: int) -> str:
        """An expression for the element of an array at which the item starts."""
        terms = [f"i{dim} * {self.number(e.strides[array])}" for dim, e in enumerate(self._outer) if e.strides[array]]
        if self._is_tiled and self.step(array):
            terms.append(f"tile * {_TILE * self.step(array)}")
        return " + ".join(terms) or "0"

    def visit(self, array: int) -> str:
        """An expression that counts the items which start at the same element of an array."""
        count = "0"
        for dim, extent in enumerate(self._outer):
            if not extent.strides[array]:
                count = f"({count} * {self.number(extent.size)} + i{dim})"
        return count

    def at(self, array: int) -> str:
        """An expression for the element of an array, from the item's start, at turn `j` of the innermost loop."""
        return {0: "0", 1: "j"}.get(self.step(array), f"j * {self.step(array)}")
