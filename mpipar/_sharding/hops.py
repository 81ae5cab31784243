"""The hops by which a group carries a round out on flat buffers, so that each element crosses a link once.

On every host, each member of the group has a *porter*: the one whose place among that host's members is the same,
modulo their number. A gathered piece goes to its porters, and from them to all on their hosts. Pieces that are to be
summed go the other way, and each porter adds up those of its host.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mpipar._base import dtypes


class Spans(NamedTuple):
    """Runs of a buffer in elements, one for each member of a hop."""

    starts: np.ndarray
    sizes: np.ndarray

    def of(self, members: np.ndarray) -> "Spans":
        """Those of some members."""
        return Spans(self.starts[members], self.sizes[members])


def consecutive(sizes: np.ndarray) -> Spans:
    """Runs of these sizes, one after another."""
    return Spans(np.cumsum(sizes) - sizes, sizes)


@dataclass(frozen=True, eq=False)
class Hop:
    """An exchange among `ranks`, as the one at `place` sees it. Buffers are given by their numbers."""

    ranks: np.ndarray
    place: int
    source: int
    sends: Spans
    target: int
    receives: Spans
    is_gather: bool
    """Whether each member sends one span to all."""
    total: int | None
    """The buffer for the sum of the spans that are received, if they are summed."""
    calls_library: bool
    """Whether it is a collective of MPI, or else messages."""

    @property
    def call(self) -> str:
        """The name of MPI's function. Libraries tune the all-gather of equal pieces best."""
        if not self.calls_library:
            return "Isend"
        if not self.is_gather:
            return "Ialltoallv"
        starts, sizes = self.receives
        is_regular = (sizes == sizes[0]).all() and (starts == np.arange(len(sizes)) * sizes[0]).all()
        return "Iallgather" if is_regular else "Iallgatherv"


class Hops:
    """One member's hops and buffers. The pieces go into the first buffer, and come out of the last.

    Args:
        ranks: The group.
        hosts: A number for the host of each.
        rank: The member.
        dtype: Of the pieces.
        largest_direct: Hops among more ranks call MPI's collectives.
    """

    def __init__(self, ranks: np.ndarray, hosts: np.ndarray, rank: int, dtype: np.dtype, largest_direct: float) -> None:
        self.hops: list[Hop | None] = []
        """None where only others have something to do."""
        self.buffers: list[tuple[int, np.dtype]] = []
        self.place = me = int(np.flatnonzero(ranks == rank)[0])
        self._ranks, self._dtype, self._largest_direct = ranks, dtype, largest_direct
        self._all = np.arange(len(ranks))
        _, host, counts = np.unique(hosts, return_inverse=True, return_counts=True)
        self.is_staged = 1 < len(counts) < len(ranks)
        seat = self._seat = np.empty_like(self._all)
        seat[np.argsort(host, kind="stable")] = self._all - np.repeat(consecutive(counts).starts, counts)
        self._home = np.flatnonzero(host == host[me])
        self._porter_seats = seat % len(self._home)
        self._ports_mine = seat == seat[me] % counts[host]
        self._is_even = counts.min() == counts.max()
        self._abroad = np.flatnonzero(seat == seat[me]) if self._is_even else self._all
        self._most_partners = min(len(counts) * -(-counts.max() // counts.min()), len(ranks))

    def gather(self, sizes: np.ndarray) -> np.ndarray:
        """Give all members the pieces of these sizes. Returns where they start in the last buffer."""
        me, size = self.place, sizes[self.place]
        self._buffer(size)
        if not self.is_staged:
            pieces = consecutive(sizes)
            self._hop(self._all, _same(size, self._all), pieces, self._buffer(sizes.sum()), is_gather=True)
            return pieces.starts
        pieces, loads, ported = self._by_porters(sizes)
        team, whole = self._abroad, self._buffer(sizes.sum())
        sends = Spans(np.zeros_like(team), size * self._ports_mine[team])
        self._hop(team, sends, ported.of(team), whole, self._is_even, partners=self._most_partners)
        self._hop(self._home, loads.of(np.full_like(self._home, self._seat[me])), loads, whole, True, source=whole)
        return pieces.starts

    def shuffle(self, given: np.ndarray, taken: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Exchange pieces of these sizes, none of which goes to two members. Returns their starts on either side."""
        sends, receives = consecutive(given), consecutive(taken)
        self._buffer(given.sum())
        self._hop(self._all, sends, receives, self._buffer(taken.sum()), False)
        return sends.starts, receives.starts

    def scatter(self, sizes: np.ndarray) -> np.ndarray:
        """Give each member the sum of its piece. Returns where the pieces start in the first buffer."""
        me = self.place
        self._buffer(sizes.sum())
        if not self.is_staged:
            pieces = consecutive(sizes)
            self._sum(self._all, pieces, np.full_like(sizes, sizes[me]), self._dtype)
            return pieces.starts
        pieces, loads, ported = self._by_porters(sizes)
        team, seat = self._abroad, self._seat[me]
        self._sum(self._home, loads, np.full_like(self._home, loads.sizes[seat]), dtypes.computing(self._dtype))
        sends = Spans((ported.starts - loads.starts[seat]) * (ported.sizes > 0), ported.sizes).of(team)
        self._sum(team, sends, sizes[me] * self._ports_mine[team], self._dtype, partners=self._most_partners)
        return pieces.starts

    def sum(self, size: int) -> None:
        """Give all members the sum of pieces of one size. They are small, so one member of each host does the work."""
        self._buffer(size)
        if not self.is_staged:
            self._sum(self._all, _same(size, self._all), np.full_like(self._all, size), self._dtype, True)
            return
        home, leaders, leads = self._home, np.flatnonzero(self._seat == 0), not self._seat[self.place]
        first = Spans(np.zeros_like(home), size * (self._seat[home] == 0))
        self._sum(home, first, np.full_like(home, size * leads), dtypes.computing(self._dtype))
        if leads:
            self._sum(leaders, _same(size, leaders), np.full_like(leaders, size), self._dtype, True)
        else:
            self.hops.append(None)
            self._buffer(size)
        last = len(self.buffers) - 1
        self._hop(home, _same(size * leads, home), first, last, True, source=last)

    def _by_porters(self, sizes: np.ndarray) -> tuple[Spans, Spans, Spans]:
        """Lays pieces out by their porters on this host: the pieces, each porter's load, and this member's pieces."""
        order, starts = np.argsort(self._porter_seats, kind="stable"), np.empty_like(sizes)
        starts[order] = consecutive(sizes[order]).starts
        loads = np.zeros_like(self._home)
        np.add.at(loads, self._porter_seats, sizes)
        ported = sizes * (self._porter_seats == self._seat[self.place])
        return Spans(starts, sizes), consecutive(loads), Spans(starts, ported)

    def _buffer(self, size: int, dtype: np.dtype | None = None) -> int:
        self.buffers.append((int(size), self._dtype if dtype is None else dtype))
        return len(self.buffers) - 1

    def _sum(
        self,
        team: np.ndarray,
        sends: Spans,
        sizes: np.ndarray,
        dtype: np.dtype,
        is_gather: bool = False,
        partners: int = 0,
    ) -> None:
        """A hop from the latest buffer, whose arrivals of these `sizes` are summed into a new one of `dtype`."""
        source = len(self.buffers) - 1
        target, total = self._buffer(sizes.sum(), self.buffers[source][1]), self._buffer(sizes.max(), dtype)
        self._hop(team, sends, consecutive(sizes), target, is_gather, source, total, partners)

    def _hop(
        self,
        team: np.ndarray,
        sends: Spans,
        receives: Spans,
        target: int,
        is_gather: bool,
        source: int = 0,
        total: int | None = None,
        partners: int = 0,
    ) -> None:
        """`partners` is the most members that any exchanges with, if that is not all."""
        place, calls_library = int(np.searchsorted(team, self.place)), (partners or len(team)) > self._largest_direct
        self.hops.append(
            Hop(self._ranks[team], place, source, sends, target, receives, is_gather, total, calls_library)
        )


def _same(size: int, team: np.ndarray) -> Spans:
    return Spans(np.zeros_like(team), np.full_like(team, size))
