"""The search: from a few starts it goes to faster candidates nearby, and to leaner ones where memory is short."""

import math
from collections.abc import Iterable

from mpipar._auto.candidates import Candidate
from mpipar._auto.problem import Problem
from mpipar._auto.scoring import Score
from mpipar._base.errors import Error

_BUDGET_NODES = 80_000
"""No further neighbours are tried once so many nodes have been planned, which takes one core some 20 seconds."""
_LEAST_GAIN = 0.01
"""A later candidate must be this much faster, so that of near ties the plainer one wins."""
_NEAR_MISS = 1.15
"""An estimate of memory may be too high by so much."""


class Search:
    """Candidates and their scores. Given the same machine, it takes the same path on every rank and in every run."""

    def __init__(self, problem: Problem, memory: float) -> None:
        self._problem, self._space, self._memory = problem, problem.space, memory
        self.estimates: dict[Candidate, Score] = {}
        self.exact: dict[Candidate, Score] = {}
        """From plans of the whole step."""
        self.errors: dict[Candidate, Error] = {}
        self._spent = 0

    def fastest(self) -> Candidate | None:
        """The fastest candidate found whose whole plan fits the memory, if any."""
        self._climb()
        for _ in range(3):
            if (best := self._best()) is None:
                break
            if best in self.exact:
                return self._with_less_recomputation(self._or_near_miss(best))
            self._try([best], exactly=True)
            if self._fits(best):
                return self._with_less_recomputation(self._or_near_miss(best))
        leanest = self.leanest()
        return leanest if leanest in self.exact and self._fits(leanest) else None

    def leanest(self) -> Candidate:
        """The candidate found to need least memory. That does not depend on how much there is."""
        space, best = self._space, None
        tried, stop = [x for start in space.starts() for x in space.leanest(start)], 0
        while stop < len(tried):
            self._try(tried)
            stop = len(tried)
            if not (scored := [x for x in tried if x in self.estimates]):
                tried += [x for x in space.starts() if x not in tried]
                continue
            best = min(scored, key=lambda x: self.estimates[x].peak_bytes)
            tried += [x for near in space.near(best) for x in (near, *space.leanest(near)[-1:]) if x not in tried]
        if best is None:
            raise next(iter(self.errors.values()))
        self._try([best], exactly=True)
        if best in self.errors:
            raise self.errors[best]
        return best

    def peak_bytes(self, candidate: Candidate) -> float:
        """As far as that is known."""
        return self.exact.get(candidate, self.estimates[candidate]).peak_bytes

    def _climb(self) -> None:
        self._try(map(self._with_room_for_weights, self._space.starts()))
        lightened: set[Candidate] = set()
        while self._spent < _BUDGET_NODES:
            best, known = self._best(), len(self.estimates) + len(self.errors)
            bar = self.estimates[best].seconds if best else math.inf
            heavy = [x for x, score in self.estimates.items() if score.seconds < bar and not self._fits(x)]
            heavy = [x for x in heavy if x not in lightened]
            if heavy:  # first to anything that fits, and then from those that might beat it
                chosen = min(heavy, key=lambda x: self.estimates[x].seconds if best else self.peak_bytes(x))
                lightened.add(chosen)
                self._try(self._leaner(chosen))
            if best is not None or self.errors:
                self._try(self._space.near(best or next(iter(self.errors))))
            if not heavy and known == len(self.estimates) + len(self.errors):
                return

    def _with_room_for_weights(self, candidate: Candidate) -> Candidate:
        is_hopeless = self._space.held_bytes(candidate) > self._memory and candidate.mesh.data_axis is not None
        return candidate._replace(zero=3) if is_hopeless else candidate

    def _or_near_miss(self, best: Candidate) -> Candidate:
        """A faster candidate, if it only seemed not to fit."""
        bar = self.estimates[best].seconds * (1 - _LEAST_GAIN)
        close = [x for x in self.estimates if x not in self.exact and self.peak_bytes(x) <= self._memory * _NEAR_MISS]
        other = min(close, key=self.estimates.__getitem__, default=best)
        if self.estimates[other].seconds >= bar:
            return best
        self._try([other], exactly=True)
        return other if other in self.exact and self._fits(other) else best

    def _with_less_recomputation(self, best: Candidate) -> Candidate:
        """Only as many blocks as are needed, if each saves the same."""
        plain = best._replace(recomputed=0)
        self._try([plain])
        if not best.recomputed or plain not in self.estimates or self.peak_bytes(plain) <= self.peak_bytes(best):
            return best
        share = (self.peak_bytes(plain) - self._memory) / (self.peak_bytes(plain) - self.peak_bytes(best))
        fewer = best._replace(recomputed=max(math.ceil(share * best.recomputed), 0) + 1)
        if fewer.recomputed >= best.recomputed:
            return best
        self._try([fewer], exactly=True)
        return fewer if fewer in self.exact and self._fits(fewer) else best

    def _best(self) -> Candidate | None:
        best, bar = None, math.inf
        for candidate, score in self.estimates.items():
            if score.seconds < bar and self._fits(candidate):
                best, bar = candidate, score.seconds * (1 - _LEAST_GAIN)
        return best

    def _fits(self, candidate: Candidate) -> bool:
        return candidate not in self.errors and self.peak_bytes(candidate) <= self._memory

    def _leaner(self, candidate: Candidate) -> list[Candidate]:
        score = self.estimates[candidate]
        room = self._memory - (score.peak_bytes - score.activation_bytes)
        found = self._space.with_less_state(candidate)
        return (
            found + self._space.with_less_activations(candidate, score.activation_bytes / room) if room > 0 else found
        )

    def _try(self, candidates: Iterable[Candidate], exactly: bool = False) -> None:
        known = self.exact if exactly else self.estimates
        new = [x for x in dict.fromkeys(candidates) if x not in known and x not in self.errors]
        for candidate, (score, is_exact, nodes) in zip(new, self._problem.outcomes(new, exactly) if new else ()):
            self._spent += nodes
            if isinstance(score, Error):
                self.errors[candidate] = score
                continue
            self.estimates.setdefault(candidate, score)
            if is_exact:
                self.exact[candidate] = score
