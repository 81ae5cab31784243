"""The partitioner: from a rule and the operands' layouts, the layouts under which a call runs.

It names no operator. A call keeps its operands' cuts and invents none; bytes only settle a conflict.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mpipar._partition.route import cost
from mpipar._sharding.crossing import reads_any_block
from mpipar._sharding.grid import WORLD_AXIS, Grid, contains
from mpipar._sharding.layout import Axes, Layout, TensorType, make_layout, translate
from mpipar._sharding.rule import Factor, Factors, Result, Rule

Cuts = dict[Factor, Axes]


class Partition(NamedTuple):
    """The layout that each operand must have, and the type of each result."""

    operands: tuple[Layout, ...]
    results: tuple[TensorType, ...]
    misfits: frozenset[Factor]
    """The factors along whose cuts the blocks do not coincide, so that ranks fetch from each other."""


def choose_layouts(
    rule: Rule,
    types: Sequence[TensorType],
    parameters: Sequence[bool],
    hint: Layout | None,
    stage: Grid | None,
    defers: bool,
) -> Partition:
    """Choose the layouts of one call.

    `parameters` marks the operands that depend only on parameters. `hint` is a layout that the result should take
    where the operands leave a choice. Inside a pipeline `stage`, the call runs on that stage's ranks. If it
    `defers`, the pending sum of a lone operand passes even into a larger result, to be reduced with others later.
    """
    options = [
        _complete(rule, types, grid, cuts, defers and len(types) == 1)
        for grid in _grids(types, parameters, hint, stage)
        for cuts in _cuts(rule, types, parameters, hint, grid)
    ]
    return options[0] if len(options) == 1 else min(options, key=lambda option: _bytes(types, option))


def _grids(
    types: Sequence[TensorType], parameters: Sequence[bool], hint: Layout | None, stage: Grid | None
) -> list[Grid]:
    """The grids on which the call might run, the preferred first."""
    layouts = [t.layout for t in types] + ([hint] if hint else [])
    if stage is not None:
        layouts = [layout for layout in layouts if contains(stage, layout.grid)]
        if all(layout.grid.names == (WORLD_AXIS,) for layout in layouts):
            return [stage]
    elif any(parameters):  # data goes to the ranks that hold the parameters, not the reverse
        home = min(
            (t.layout.grid for t, is_parameter in zip(types, parameters) if is_parameter), key=lambda grid: grid.size
        )
        layouts = [layout for layout in layouts if layout.grid.members & home.members]
    grids = [layout.grid for layout in layouts if not layout.is_replicated]
    if not grids:  # replicated data follows the smaller grid, or the one that the user named
        grids = sorted((layout.grid for layout in layouts), key=lambda grid: (grid.size, grid.names == (WORLD_AXIS,)))
    return list(dict.fromkeys(grids))


def _cuts(
    rule: Rule, types: Sequence[TensorType], parameters: Sequence[bool], hint: Layout | None, grid: Grid
) -> Iterator[Cuts]:
    """For each operand in turn: its cuts, and those of the others that do not conflict with them."""
    votes = [_vote(factors, translate(t.layout, grid)) for factors, t in zip(rule.operands, types)]
    # A parameter that is cut over the axis that cuts the batch is stored that way, and gathered for use (ZeRO-3).
    batch = {
        axis: factors[0]
        for factors, vote, is_parameter in zip(rule.operands, votes, parameters)
        if factors and not is_parameter
        for axis in vote.get(factors[0], ())
    }
    for vote in (vote for vote, is_parameter in zip(votes, parameters) if is_parameter):
        for factor, axes in vote.items():
            vote[factor] = tuple(axis for axis in axes if batch.get(axis, factor) == factor)
    hinted = [_vote(rule.result, translate(hint, grid))] if hint else []
    seen = []
    for leader in [vote for vote in votes if vote] or [{}]:
        cuts: Cuts = {}
        for vote in (leader, *votes, *hinted):
            for factor, axes in vote.items():
                _extend(rule, grid, cuts, factor, axes)
        if cuts not in seen:
            seen.append(cuts)
            yield cuts


def _vote(factors: Factors, layout: Layout) -> Cuts:
    return {factor: axes for factor, axes in zip(factors, layout.dims) if axes and factor is not None}


def _extend(rule: Rule, grid: Grid, cuts: Cuts, factor: Factor, axes: Axes) -> None:
    """Give `factor` as many of `axes` as continue its present cut, are still free and that the call can work under."""
    held = cuts.get(factor, ())
    if axes[: len(held)] != held:
        return
    taken = {axis for other, used in cuts.items() if other != factor for axis in used}
    fits = rule.fits.get(factor) if rule.crossing is None or factor in rule.must_fit else None
    for length in range(len(axes), len(held), -1):
        wanted = axes[:length]
        if taken.isdisjoint(wanted) and (fits is None or fits(_counts(grid, wanted))):
            cuts[factor] = wanted
            return


def _counts(grid: Grid, axes: Axes) -> tuple[int, ...]:
    return tuple(grid.shape[axis] for axis in axes)


def _complete(rule: Rule, types: Sequence[TensorType], grid: Grid, cuts: Cuts, may_grow: bool) -> Partition:
    """Add to the cuts the pending sums that can pass through the call."""
    busy = {axis for axes in cuts.values() for axis in axes}
    passing: list[Axes] = [()] * len(types)
    for group in rule.linear:
        members = [types[index] for index in group]
        fits = may_grow or math.prod(rule.shape) <= sum(t.size for t in members)
        if fits and all(t.layout.grid is grid for t in members):
            shared = tuple(set.intersection(*(set(t.layout.pending) for t in members)) - busy)
            busy.update(shared)
            for index in group:
                passing[index] += shared

    def dims(factors: Factors) -> tuple[Axes, ...]:
        return tuple(cuts.get(factor, ()) for factor in factors)

    misfits = frozenset(
        factor
        for factor, axes in cuts.items()
        if factor in rule.fits and grid.count(axes) > 1 and not rule.fits[factor](_counts(grid, axes))
    )

    def operand(index: int) -> Layout:
        """It is not cut where that would only make ranks fetch what they had."""
        held, factors = types[index].layout, rule.operands[index]
        wanted = list(dims(factors))
        for dim, factor in enumerate(factors):
            if factor in misfits and reads_any_block(rule.crossing, index, dim) and not held.real_dims[dim]:
                is_repeated = held.grid is grid and held.cut_axes.union(held.pending).isdisjoint(wanted[dim])
                if is_repeated or (held.is_replicated and contains(held.grid, grid)):
                    wanted[dim] = ()
        return make_layout(grid, tuple(wanted), passing[index])

    def type_of(result: Result) -> TensorType:
        pending = {axis for factor, axes in cuts.items() if factor not in result.factors for axis in axes}
        layout = make_layout(grid, dims(result.factors), tuple(pending.union(*passing)), rule.reduction)
        return TensorType(result.shape, result.dtype, layout)

    return Partition(tuple(map(operand, range(len(types)))), tuple(map(type_of, rule.results)), misfits)


def _bytes(types: Sequence[TensorType], option: Partition) -> float:
    """What a rank receives to bring the operands in and, sooner or later, to settle the results."""
    settling = sum(cost(result, result.layout.settled) for result in option.results)
    return sum(cost(t, layout) for t, layout in zip(types, option.operands)) + settling
