"""Plays a schedule out on all ranks from a cost for each step, without MPI or data."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from mpipar._compiler.compile import Compilation
from mpipar._compiler.schedule import events_of
from mpipar._compiler.steps import Step
from mpipar._sharding.exchange import exchanges


class Work(NamedTuple):
    """A step, as a cost function and a timeline see it."""

    name: str
    """The primitives that it runs, or the kind of collective."""
    communicates: bool
    phase: str | None
    """`forward`, `backward` or `weights`; None outside `microbatch`."""
    micro_batch: int | None
    flops: int
    seconds: float
    """The default cost."""
    where: str


class Span(NamedTuple):
    """A time in which a rank is in one `state`: `compute`, `wait` (idle), or `transfer`, which overlaps the others."""

    state: str
    start: float
    stop: float
    work: Work


@dataclass(frozen=True)
class Timeline:
    """What one rank does."""

    rank: int
    spans: list[Span]
    busy: float
    idle_share: float
    """The part of the whole step in which it computes nothing."""
    peak_bytes: int
    activation_bytes: int
    """The peak of its temporaries alone, without state, inputs and results."""


@dataclass(frozen=True)
class Simulation:
    """A whole step."""

    duration: float
    ranks: list[Timeline]


def work_of(step: Step) -> Work:
    """The public description of a step."""
    phase, piece = (step.scope.phase, step.scope.piece) if step.scope else (None, None)
    return Work(step.name, bool(step.legs), phase, piece, step.flops, step.seconds, step.origin.where)


def _group(step: Step, rank: int) -> set[int]:
    """A rank and those that it exchanges with."""
    sides = (side for leg in step.legs for x in exchanges(leg, rank) for side in (x.sends, x.receives))
    return {rank}.union(*(side.peers.tolist() for side in sides))


def simulate(compilation: Compilation, cost: Callable[[Work], float]) -> Simulation:
    """A transfer takes its cost from when a rank and all its peers have started it, and slows no computation."""
    ranks = range(compilation.world_size)
    programs = [events_of(compilation.events, rank) for rank in ranks]
    works = {step: work_of(step) for _, step in compilation.events}
    costs = {step: cost(work) for step, work in works.items()}
    started: dict[Step, dict[int, float]] = {step: {} for step in works}
    clocks, done = [0.0 for _ in ranks], [0 for _ in ranks]
    spans: list[list[Span]] = [[] for _ in ranks]

    def advance(rank: int) -> bool:
        before = done[rank]
        for action, step in programs[rank][before:]:
            time, work = clocks[rank], works[step]
            if action == "run":
                clocks[rank] += costs[step]
                spans[rank].append(Span("compute", time, clocks[rank], work))
            elif action == "start":
                started[step][rank] = time
            else:
                group = _group(step, rank)
                if not group <= started[step].keys():
                    break
                begun = max(started[step][member] for member in group)
                spans[rank].append(Span("transfer", begun, begun + costs[step], work))
                clocks[rank] = max(time, begun + costs[step])
                spans[rank] += [Span("wait", time, clocks[rank], work)] if clocks[rank] > time else []
            done[rank] += 1
        return done[rank] > before

    while sum(map(advance, ranks)):
        pass
    assert done == list(map(len, programs)), "projections of one order cannot deadlock"
    duration, timelines = max(clocks), []
    for rank in ranks:
        busy = sum(span.stop - span.start for span in spans[rank] if span.state == "compute")
        program, idle = compilation.program(rank), 1 - busy / duration if duration else 0.0
        timelines.append(Timeline(rank, spans[rank], busy, idle, compilation.peak_bytes(program), program.arena_bytes))
    return Simulation(duration, timelines)
