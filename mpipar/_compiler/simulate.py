"""Plays a schedule out from a price for each step, without MPI or data."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from mpipar._compiler.compile import Compilation
from mpipar._compiler.schedule import events_of
from mpipar._compiler.steps import Step
from mpipar._machine.cost import CostModel, Price, price
from mpipar._sharding.exchange import exchanges
from mpipar._sharding.network import Network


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
    """Its time on the machine."""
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


def simulate(
    compilation: Compilation,
    machine: CostModel,
    network: Network,
    cost: Callable[[Work], float] | None = None,
    every_rank: bool = True,
) -> Simulation:
    """The timeline of every rank, or else of the first of those that take part in the same steps.

    With `cost`, a transfer takes that long from when all its ranks have started it, and slows nothing else.
    """
    prices: dict[Step, Price] = {}
    works: dict[Step, Work] = {}
    for step in dict.fromkeys(step for _, step in compilation.events):
        prices[step] = price(step.workload(network), machine)
        phase, piece = (step.scope.phase, step.scope.piece) if step.scope else (None, None)
        work = works[step] = Work(
            step.name, bool(step.legs), phase, piece, step.flops, sum(prices[step]), step.origin.where
        )
        if cost is not None:
            prices[step] = Price(0, 0, cost(work)) if step.legs else Price(cost(work))
    alike = _alike(compilation)
    spans = _played(compilation, alike, prices, works)
    duration, timelines = max((span.stop for some in spans.values() for span in some), default=0.0), []
    for first, ranks in alike.items():
        busy = sum(span.stop - span.start for span in spans[first] if span.state == "compute")
        for rank in ranks if every_rank else [first]:
            program, idle = compilation.program(rank), 1 - busy / duration if duration else 0.0
            peak = compilation.peak_bytes(program)
            timelines.append(Timeline(rank, spans[first], busy, idle, peak, program.arena_bytes))
    return Simulation(duration, sorted(timelines, key=lambda timeline: timeline.rank))


def _alike(compilation: Compilation) -> dict[int, list[int]]:
    """The ranks that take part in the same steps, by the first of them. Prices are those of the largest blocks."""
    grids = {step.grid for _, step in compilation.events}
    grids.update(leg.source.layout.grid for _, step in compilation.events for leg in step.legs)
    groups = defaultdict(list)
    for rank in range(compilation.world_size):
        groups[tuple(rank in grid.members for grid in grids)].append(rank)
    return {ranks[0]: ranks for ranks in groups.values()}


def _played(
    compilation: Compilation, alike: Mapping[int, list[int]], prices: Mapping[Step, Price], works: Mapping[Step, Work]
) -> dict[int, list[Span]]:
    programs = {rank: events_of(compilation.events, rank) for rank in alike}
    firsts = {rank: first for first, ranks in alike.items() for rank in ranks}
    started: dict[Step, dict[int, float]] = defaultdict(dict)
    flights: dict[tuple[Step, int], tuple[float, float]] = {}
    clocks, free_links, done = dict.fromkeys(alike, 0.0), dict.fromkeys(alike, 0.0), dict.fromkeys(alike, 0)
    spans: dict[int, list[Span]] = {rank: [] for rank in alike}

    @cache
    def group(step: Step, rank: int) -> set[int]:
        """Groups on different stages may share a step, but they do not wait for each other."""
        legs = step.legs if len(alike) > 1 else ()
        sides = (side for leg in legs for x in exchanges(leg, rank) for side in (x.sends, x.receives))
        return {rank, *(firsts[peer] for side in sides for peer in side.peers.tolist())}

    def depart(step: Step) -> None:
        _, link, latency = prices[step]
        for rank in started[step]:
            if (step, rank) not in flights and group(step, rank) <= started[step].keys():
                begun = max(*(started[step][x] for x in group(step, rank)), free_links[rank] * (link > 0))
                flights[step, rank] = begun, begun + link + latency
                free_links[rank] = begun + link if link else free_links[rank]

    def advance(rank: int) -> bool:
        before = done[rank]
        for action, step in programs[rank][before:]:
            time, work, core = clocks[rank], works[step], prices[step].core
            if action == "run":
                clocks[rank] += core
                spans[rank].append(Span("compute", time, clocks[rank], work))
            elif action == "start":
                started[step][rank] = time
                depart(step)
            elif (step, rank) in flights:
                begun, arrived = flights[step, rank]
                clocks[rank] = max(time, arrived) + core
                spans[rank].append(Span("transfer", begun, arrived + core, work))
                spans[rank] += [Span("wait", time, clocks[rank], work)] if clocks[rank] > time else []
            else:
                break
            done[rank] += 1
        return done[rank] > before

    while sum(map(advance, alike)):
        pass
    assert all(done[rank] == len(programs[rank]) for rank in alike), "projections of one order cannot deadlock"
    return spans
