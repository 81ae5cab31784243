"""A model with its loss and batch: traces it as each candidate needs, and shares the scoring among the ranks."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mpipar._auto.blocks import blocks_of, recomputing
from mpipar._auto.candidates import Candidate, Space
from mpipar._auto.loss import Batch, Loss, trace_loss
from mpipar._auto.scoring import Score, Scorer
from mpipar._base.errors import Error
from mpipar._ir.context import now
from mpipar._ir.graph import Value
from mpipar._partition.recording import partitioned
from mpipar._runtime.consensus import from_all_ranks
from mpipar._sharding.layout import Layout, replicated
from mpipar._sharding.placements import lower
from mpipar._transforms.microbatch import microbatch
from mpipar.nn._module import Module


class Outcome(NamedTuple):
    """The score of a candidate, or the error that it gives."""

    score: Score | Error
    is_exact: bool = True
    planned_nodes: int = 0


class _Variant(NamedTuple):
    """How the loss is traced."""

    recomputed: int = 0
    pieces: int = 1
    schedule: str = "sequential"
    rows: int | None = None


class Problem:
    """What `autoshard` is asked to lay out."""

    def __init__(
        self,
        model: Module,
        loss_fn: Callable[..., Any],
        batch: Batch,
        combine: str | None,
        keeps: bool,
        hosts: np.ndarray,
        scorer: Scorer,
    ) -> None:
        self.model, self.tensors, self.blocks = model, model.state_dict(), blocks_of(model)
        self._loss_fn, self._batch, self._combine, self._scorer = loss_fn, batch, combine, scorer
        loss, world = self._trace(_Variant()), now.engine.grid
        whole = partitioned(loss.graph, [x.type.laid_out(replicated(world, x.type.ndim)) for x in loss.graph.inputs])
        self._losses: dict[_Variant, Loss | Error] = {_Variant(): loss}
        self.digest = whole.digest
        # Micro-batches would draw other random numbers, and give batch norm other statistics.
        self.may_split = combine is not None and not loss.writes
        self.space = Space(self.tensors, loss, whole, batch, hosts, len(self.blocks), self.may_split, keeps)

    def in_pieces(self, pieces: int, schedule: str) -> Callable[..., Any]:
        """The loss function, on so many micro-batches."""
        if pieces == 1 or self._combine is None:
            return self._loss_fn
        return microbatch(self._loss_fn, pieces, combine=self._combine, schedule=schedule, split="strided")

    def outcomes(self, candidates: Sequence[Candidate], exactly: bool) -> list[Outcome]:
        """Each rank plans some of them. All trace, so that the user's Python runs alike everywhere."""
        engine = now.engine
        terms = [[(weight, self._loss(variant)) for weight, variant in self._terms(x, exactly)] for x in candidates]
        mine = range(len(candidates)) if engine.records else range(engine.rank, len(candidates), engine.grid.size)
        found = {at: self._outcome(candidates[at], terms[at], exactly) for at in mine}
        for others in () if engine.records else from_all_ranks(found, "autoshard"):
            found = others | found
        return [found[at] for at in range(len(candidates))]

    def _terms(self, candidate: Candidate, exactly: bool) -> list[tuple[int, _Variant]]:
        """Traces with weights. Without stages, the time of many micro-batches follows from that of one and of two."""
        recomputed, pieces = candidate.recomputed, candidate.pieces
        if exactly or pieces <= 2 or candidate.mesh.stages > 1:
            return [(1, _Variant(recomputed, pieces, candidate.schedule if pieces > 1 else "sequential"))]
        rows = math.ceil((self._batch.rows or 0) / pieces)
        return [(2 - pieces, _Variant(recomputed, 1, rows=rows)), (pieces - 1, _Variant(recomputed, 2, rows=2 * rows))]

    def _outcome(self, candidate: Candidate, terms: list[tuple[int, Loss | Error]], exactly: bool) -> Outcome:
        before = self._scorer.planned_nodes
        try:
            scores, are_exact = zip(*(self._score(candidate, loss, exactly) for _, loss in terms))
        except Error as error:
            return Outcome(error.with_traceback(None), planned_nodes=self._scorer.planned_nodes - before)
        seconds, busy = np.dot([weight for weight, _ in terms], [score[:2] for score in scores]).tolist()
        score = scores[-1]._replace(seconds=seconds, busy=busy)
        if len(terms) > 1:  # further micro-batches take no memory but that of their rows
            further = self._batch.nbytes / candidate.mesh.batch_parts * (1 - 2 / candidate.pieces)
            score = score._replace(peak_bytes=score.peak_bytes + further)
        return Outcome(score, are_exact == (True,), self._scorer.planned_nodes - before)

    def _score(self, candidate: Candidate, loss: Loss | Error, exactly: bool) -> tuple[Score, bool]:
        if isinstance(loss, Error):
            raise loss
        arguments = loss, self._layouts(candidate, loss), candidate.shard_over
        return (self._scorer.score(*arguments), True) if exactly else self._scorer.estimate(*arguments)

    def _layouts(self, candidate: Candidate, loss: Loss) -> dict[Value, Layout]:
        layouts, placements = self.space.layouts(candidate), self.space.placements(candidate)
        of_batch = {x: lower(candidate.mesh.grid, placements, x.type.ndim) for x in loss.batch}
        return of_batch | {x: layouts[at] for x, at in loss.state.items()}

    def _loss(self, variant: _Variant) -> Loss | Error:
        if variant not in self._losses:
            try:
                self._losses[variant] = self._trace(variant)
            except Error as error:  # as when the loss is written for one size of batch
                self._losses[variant] = error
        return self._losses[variant]

    def _trace(self, variant: _Variant) -> Loss:
        with recomputing(self.blocks, variant.recomputed):
            loss_fn = self.in_pieces(variant.pieces, variant.schedule)
            return trace_loss(loss_fn, self._batch, list(self.tensors.values()), variant.rows)
