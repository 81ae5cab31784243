"""A compiled call as all ranks see it together, with alike ranks side by side."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import NamedTuple, TypeVar

from mpipar._compiler.compile import Compilation
from mpipar._compiler.simulate import Timeline, simulate
from mpipar._machine.cost import CostModel
from mpipar._report.text import byte_size, rank_list, table
from mpipar._sharding.collective import summary
from mpipar._sharding.exchange import bytes_received
from mpipar._sharding.leg import Leg

Key = TypeVar("Key", bound=Hashable)


class Traffic(NamedTuple):
    """Equal collectives from one line."""

    times: int
    most_bytes: int
    """What the rank that gets the most receives in one of them."""
    what: str
    why: str
    where: str


class Overview:
    """The memory and the collectives of every rank."""

    def __init__(self, compilation: Compilation, machine: CostModel) -> None:
        self.compilation = compilation
        self.simulation = simulate(compilation, machine, compilation.network)

    def alike(self, key: Callable[[Timeline], Key]) -> dict[Key, list[int]]:
        """The ranks that have each value of `key`."""
        groups = defaultdict(list)
        for timeline in self.simulation.ranks:
            groups[key(timeline)].append(timeline.rank)
        return groups

    @cached_property
    def traffic(self) -> list[Traffic]:
        """Every collective, in the order in which the first of its kind starts."""
        return [
            Traffic(times, max(self._received[legs]), summary(legs), why, where)
            for (legs, why, where), times in self._starts.items()
        ]

    def memory_rows(self) -> list[list[str]]:
        """A header, and a row for each set of ranks with the same figures."""

        def figures(timeline: Timeline) -> tuple[int, int, int, int]:
            peak, temporaries = timeline.peak_bytes, timeline.activation_bytes
            received = sum(self._received[legs][timeline.rank] * times for (legs, _, _), times in self._starts.items())
            return peak, peak - temporaries, temporaries, received

        groups = self.alike(lambda timeline: tuple(map(byte_size, figures(timeline))))
        rows = [[rank_list(ranks), *sizes] for sizes, ranks in groups.items()]
        return [["ranks", "peak", "state and inputs", "temporaries", "received"], *rows]

    def __str__(self) -> str:
        return f"{table(self.memory_rows(), '<>>>>')}\n\n{traffic_table(self.traffic)}"

    @cached_property
    def _starts(self) -> Counter[tuple[tuple[Leg, ...], str, str]]:
        steps = (step for action, step in self.compilation.events if action == "start")
        return Counter((step.legs, step.origin.why, step.origin.where) for step in steps)

    @cached_property
    def _received(self) -> dict[tuple[Leg, ...], list[int]]:
        ranks = range(self.compilation.world_size)
        every = {leg for legs, _, _ in self._starts for leg in legs}
        by_leg = {leg: [bytes_received(leg, rank) for rank in ranks] for leg in every}
        return {legs: [*map(sum, zip(*map(by_leg.__getitem__, legs)))] for legs, _, _ in self._starts}


def traffic_rows(traffic: list[Traffic]) -> list[list[str]]:
    """A header, and a row for each entry, with the file's folder left out."""
    rows = [[str(x.times), byte_size(x.most_bytes), x.where.rpartition("/")[2], x.why, x.what] for x in traffic]
    return [["times", "bytes in", "line", "reason", "collective"], *rows]


def traffic_table(traffic: list[Traffic]) -> str:
    """The entries as text."""
    return table(traffic_rows(traffic), ">><<<") if traffic else "No collectives."
