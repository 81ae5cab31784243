"""Each schedule is a priority for each step. The scheduler itself knows none of them.

A micro-batch's forward pass, backward pass and weight gradients on one stage are each a unit, and a schedule gives
every unit the time slot that it would have if all took equally long.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from mpipar._compiler.steps import Step


class Unit(NamedTuple):
    """One phase of one micro-batch on one stage."""

    phase: str
    piece: int
    pieces: int
    stage: int
    stages: int


def _sequential(unit: Unit) -> float:
    return 2 * unit.stages * unit.piece + (unit.stage if unit.phase == "forward" else 2 * unit.stages - 1 - unit.stage)


def _gpipe(unit: Unit) -> float:
    if unit.phase == "forward":
        return unit.stage + unit.piece
    return unit.pieces + 2 * unit.stages - 2 - unit.stage + unit.piece


def _one_forward_one_backward(unit: Unit) -> float:
    if unit.phase != "forward":
        return 2 * unit.stages - 1 - unit.stage + 2 * unit.piece
    warming_up = unit.piece < unit.stages - unit.stage
    return unit.stage + unit.piece * (1 if warming_up else 2)


def _zero_bubble(unit: Unit) -> float:
    """ZB-H1 (Qi et al., 2024): stage s puts weight gradients off by s micro-batches, into the gaps at the end."""
    if unit.phase == "weights":
        return _one_forward_one_backward(unit._replace(piece=unit.piece + unit.stage)) + 0.5
    return _one_forward_one_backward(unit)


def _interleave(unit: Unit) -> float:
    """Pairs of micro-batches, which take turns. On the last stage their backward pass follows without a pause."""
    phase = "backward" if unit.stage == unit.stages - 1 else unit.phase
    return _one_forward_one_backward(unit._replace(phase=phase, piece=unit.piece // 2))


SCHEDULES: dict[str, Callable[[Unit], float]] = {
    "sequential": _sequential,
    "interleave": _interleave,
    "gpipe": _gpipe,
    "1f1b": _one_forward_one_backward,
    "zero_bubble": _zero_bubble,
}

Priority = tuple[float, ...]


def priorities(steps: Sequence[Step], needs: Mapping[Step, Sequence[Step]]) -> dict[Step, Priority]:
    """The lower, the sooner. Steps outside `microbatch` keep program order."""
    result: dict[Step, Priority] = {}
    calls = defaultdict(list)
    for index, step in enumerate(steps):
        result[step] = (step.nodes[-1].serial, 0, 0, 0, index)
        if step.scope is not None:
            calls[step.scope.call].append(step)
    for members in calls.values():
        stage_of = _stages(members)
        stages = max(stage_of.values()) + 1
        turns: dict[tuple[int, int], int] = defaultdict(int)
        started: dict[Step, int] = {}
        for step in members:
            assert step.scope is not None
            call, piece, pieces, schedule, phase = step.scope
            lane = piece, stage_of[step]
            # An interleaved micro-batch gives way whenever it needs a collective that it started in this turn.
            if schedule == "interleave" and any(started.get(need) == turns[lane] for need in needs[step]):
                turns[lane] += 1
            if step.legs:
                started[step] = turns[lane]
            slot = SCHEDULES[schedule](Unit(phase, piece, pieces, stage_of[step], stages))
            result[step] = (call, slot, turns[lane], piece, result[step][-1])
    return result


def _stages(steps: Sequence[Step]) -> dict[Step, int]:
    """Stages are the smallest sets of ranks that compute, numbered in the order in which the program reaches them."""
    groups = list(dict.fromkeys(step.grid.members for step in steps if not step.legs))
    stages = [group for group in groups if not any(other < group for other in groups)]
    numbers = {members: number for number, members in enumerate(stages)}
    # What several stages compute together gets the last stage's slot, and is pulled forward by whoever needs it.
    return {step: numbers.get(step.grid.members, max(len(stages) - 1, 0)) for step in steps}
