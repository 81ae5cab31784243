"""Strategies: the spelling of layouts that gives a number of cuts for each dim of each operand of one call."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from mpipar._base.errors import ShardingError
from mpipar._sharding.grid import Grid
from mpipar._sharding.layout import Axes, Layout, Shape, make_layout
from mpipar._sharding.rule import Factor, Factors

Strategy = tuple[Shape, ...]
Counts = dict[Factor, int]


class Signature(NamedTuple):
    """The factors of one call of an operator. Dims that name the same factor are cut alike, and None is never cut."""

    shapes: tuple[Shape, ...]
    operands: tuple[Factors, ...]
    results: tuple[Factors, ...]
    order: tuple[Factor, ...]
    """The factors as axes of the call's grid, outermost first."""


class Lowered(NamedTuple):
    """The layout that each operand is given, and that in which each result is left."""

    operands: tuple[Layout, ...]
    results: tuple[Layout, ...]


@lru_cache(maxsize=4096)
def lower(signature: Signature, strategy: Any, out_strategy: Any, home: Grid) -> Lowered:
    """The layouts that a strategy spells on the ranks of `home`. An error names the fault and a way out."""
    try:
        _check_form(strategy, signature.operands, "operand")
        counts = _counts(signature, strategy)
        grid, axes = _grid(counts, home)
    except ShardingError as error:
        raise ShardingError(f"{error}; {_repaired(signature, strategy, home.size)} would work") from None
    operands = tuple(_layout(grid, axes, factors) for factors in signature.operands)
    results = tuple(_layout(grid, axes, factors) for factors in signature.results)
    if out_strategy is None:
        return Lowered(operands, results)
    try:
        _check_form(out_strategy, signature.results, "result")
        return Lowered(operands, tuple(_recut(layout, cuts, home) for layout, cuts in zip(results, out_strategy)))
    except ShardingError as error:
        plain = tuple(tuple(map(grid.count, layout.dims)) for layout in results)
        raise ShardingError(f"in out_strategy {out_strategy}, {error}; out_strategy {plain} would work") from None


def _is_cut(count: Any) -> bool:
    return isinstance(count, int) and count >= 1


def _check_form(strategy: Any, tensors: Sequence[Factors], noun: str) -> None:
    if not isinstance(strategy, tuple) or not all(isinstance(cuts, tuple) for cuts in strategy):
        raise ShardingError(f"there must be a tuple of cuts for each {noun}")
    if len(strategy) != len(tensors):
        raise ShardingError(f"it lists {len(strategy)} {noun}s, but the call has {len(tensors)}")
    for index, (cuts, factors) in enumerate(zip(strategy, tensors)):
        if len(cuts) != len(factors):
            raise ShardingError(f"{noun} {index} has {len(factors)} dims, but {cuts} cuts {len(cuts)}")
        if not all(map(_is_cut, cuts)):
            raise ShardingError(f"a cut is a whole number of at least 1, but {noun} {index} has {cuts}")


def _counts(signature: Signature, strategy: Strategy) -> Counts:
    """The cuts of each factor. A dim of size 1 gives way to the others."""
    claims: dict[Factor, list[tuple[int, int, int]]] = {factor: [] for factor in signature.order}
    for index, factors in enumerate(signature.operands):
        for dim, factor in enumerate(factors):
            if factor is not None:
                claims[factor].append((strategy[index][dim], index, dim))
    counts = {}
    for factor, found in claims.items():
        first, *others = [c for c in found if signature.shapes[c[1]][c[2]] != 1] or [max(found)]
        for other in others:
            if other[0] != first[0]:
                sides = ("dim {2} of operand {1} is cut in {0}".format(*claim) for claim in (first, other))
                raise ShardingError(f"{' and '.join(sides)}, but they must be cut alike")
        counts[factor] = first[0]
    return counts


def _grid(counts: Counts, home: Grid) -> tuple[Grid, dict[Factor, Axes]]:
    """An axis for each factor that is cut, then one along which the work is repeated."""
    cut = {factor: count for factor, count in counts.items() if count > 1}
    needed = math.prod(cut.values())
    if home.size % needed:
        grid = " x ".join(map(str, cut.values()))
        raise ShardingError(f"its grid of {grid} needs a multiple of {needed} ranks, and there are {home.size}")
    if not cut:
        return home, {}
    sizes = {f"cut{axis}": count for axis, count in enumerate(cut.values())}
    if needed < home.size:
        sizes["repeat"] = home.size // needed
    return Grid(home.ranks, tuple(sizes.values()), tuple(sizes)), {factor: (axis,) for axis, factor in enumerate(cut)}


def _layout(grid: Grid, axes: dict[Factor, Axes], factors: Factors) -> Layout:
    """An axis can split only one dim: the first that names its factor."""
    free = dict(axes)
    return make_layout(grid, tuple(free.pop(factor, ()) for factor in factors))


def _recut(layout: Layout, cuts: Shape, home: Grid) -> Layout:
    """A layout with these cuts: if it can be, `layout` split further, so that a pending sum is only scattered."""
    grid = layout.grid
    for axis, size in enumerate(grid.shape):
        room = [dim for dim, count in enumerate(cuts) if count % (grid.count(layout.dims[dim]) * size) == 0]
        if room and axis not in layout.cut_axes:
            layout = layout.nested(room[0], (axis,))
    if tuple(map(grid.count, layout.dims)) == cuts:
        return layout
    return _layout(*_grid(dict(enumerate(cuts)), home), tuple(range(len(cuts))))


def _repaired(signature: Signature, strategy: Any, ranks: int) -> Strategy:
    """A valid strategy that keeps what it can of a bad one, or else cuts the first factor."""
    asked: Counts = {}
    for factors, cuts in zip(signature.operands, strategy if isinstance(strategy, tuple) else ()):
        for factor, count in zip(factors, cuts if isinstance(cuts, tuple) else ()):
            if _is_cut(count):
                asked.setdefault(factor, count)
    counts, left = {}, ranks
    for factor in signature.order:
        counts[factor] = math.gcd(asked.get(factor, 1), left)
        left //= counts[factor]
    if left == ranks and signature.order:
        counts[signature.order[0]] = ranks
    return tuple(tuple(counts.get(factor, 1) for factor in factors) for factors in signature.operands)
