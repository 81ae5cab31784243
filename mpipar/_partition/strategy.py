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
Splits = dict[Factor, Shape]
"""The sizes of each factor's axes, outermost first."""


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
        splits: Splits = {factor: (count,) for factor, count in _counts(signature, strategy).items()}
        plain = _layouts(signature, splits, home)
    except ShardingError as error:
        raise ShardingError(f"{error}; {_repaired(signature, strategy, home.size)} would work") from None
    if out_strategy is None:
        return plain
    try:
        _check_form(out_strategy, signature.results, "result")
        return _recut(signature, splits, out_strategy, home)
    except ShardingError as error:
        cuts = tuple(map(_cuts, plain.results))
        raise ShardingError(f"in out_strategy {out_strategy}, {error}; out_strategy {cuts} would work") from None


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


def _grid(splits: Splits, home: Grid) -> tuple[Grid, dict[Factor, Axes]]:
    """The axes of each factor that is cut, then one along which the work is repeated."""
    cut = [(factor, size) for factor, sizes in splits.items() for size in sizes if size > 1]
    needed = math.prod(size for _, size in cut)
    if home.size % needed:
        grid = " x ".join(str(size) for _, size in cut)
        raise ShardingError(f"its grid of {grid} needs a multiple of {needed} ranks, and there are {home.size}")
    named = {f"cut{axis}": size for axis, (_, size) in enumerate(cut)}
    if needed < home.size:
        named["repeat"] = home.size // needed
    axes = {factor: tuple(axis for axis, (owner, _) in enumerate(cut) if owner == factor) for factor in splits}
    return Grid(home.ranks, tuple(named.values()), tuple(named)) if cut else home, axes


def _layout(grid: Grid, axes: dict[Factor, Axes], factors: Factors) -> Layout:
    """An axis can split only one dim: the first that names its factor."""
    free = dict(axes)
    return make_layout(grid, tuple(free.pop(factor, ()) for factor in factors))


def _layouts(signature: Signature, splits: Splits, home: Grid) -> Lowered:
    grid, axes = _grid(splits, home)
    return Lowered(*(tuple(_layout(grid, axes, f) for f in side) for side in (signature.operands, signature.results)))


def _cuts(layout: Layout) -> Shape:
    return tuple(map(layout.grid.count, layout.dims))


def _recut(signature: Signature, splits: Splits, out_strategy: Strategy, home: Grid) -> Lowered:
    """Results with these cuts: where possible the plain ones split further, so that a pending sum is only scattered.

    A sum over 8 ranks can be scattered as 2 x 4 only if those ranks are several axes, so that is tried next.
    """
    kept = {factor for factors in signature.results for factor in factors}
    finer = {factor: sizes if factor in kept else _primes(*sizes) for factor, sizes in splits.items()}
    for choice in splits, finer:
        operands, plain = _layouts(signature, choice, home)
        results = tuple(map(_split_further, plain, out_strategy))
        if tuple(map(_cuts, results)) == out_strategy:
            return Lowered(operands, results)
    grids = [_grid({dim: (count,) for dim, count in enumerate(cuts)}, home) for cuts in out_strategy]
    results = tuple(_layout(grid, axes, tuple(axes)) for grid, axes in grids)
    return Lowered(_layouts(signature, splits, home).operands, results)


def _split_further(layout: Layout, cuts: Shape) -> Layout:
    """`layout` with each unused axis of its grid nested in the first dim that has room for it under `cuts`."""
    for axis, size in enumerate(layout.grid.shape):
        room = [dim for dim, held in enumerate(_cuts(layout)) if cuts[dim] % (held * size) == 0]
        if room and size > 1 and axis not in layout.cut_axes:
            layout = layout.nested(room[0], (axis,))
    return layout


def _primes(count: int) -> Shape:
    least = next((divisor for divisor in range(2, count) if count % divisor == 0), None)
    return (count,) if least is None else (least, *_primes(count // least))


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
