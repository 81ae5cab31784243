"""What `autoshard` returns: the layouts, the prediction, and the reasons."""

from collections.abc import Callable
from typing import Any

from mpipar._auto.candidates import Candidate
from mpipar._auto.loss import is_data
from mpipar._auto.meshes import WEIGHTS
from mpipar._auto.problem import Problem
from mpipar._auto.script import Plan, plan_on, script_of
from mpipar._auto.search import Search
from mpipar._report.text import byte_size, duration, table
from mpipar._sharding.placements import Placement
from mpipar._tensor.distribute import shard_tensor
from mpipar._tensor.mesh import ProcessMesh, mesh_of
from mpipar._transforms.trees import plain_mappings, tree_map

_RUNNERS_UP = 7


class Choice:
    """How a model has been laid out. `str(choice)` is a table with the runners-up and why they lost.

    Attributes:
        mesh: Its axis `dp` cuts the rows of the batch, `sp` a later dim, and `tp` the weights.
        placements: For each tensor of a batch.
        shard_over: For the optimizer.
        plan: The dict that `mp.parallelize` takes with `mesh`.
        recomputed: The paths of the modules that now recompute their activations.
        micro_batches: How many there are. That is 1 unless `autoshard` was given `combine`.
        loss_fn: The loss function, in those micro-batches.
        seconds: The predicted time of a step.
        peak_bytes: That of its plan, on the rank that needs most.
        script: Python that lays a `model` out like this, without a search.
    """

    def __init__(self, problem: Problem, search: Search, chosen: Candidate, combine: str | None, memory: float) -> None:
        space, score = problem.space, search.exact[chosen]
        self.mesh: ProcessMesh = mesh_of(chosen.mesh.grid)
        self.placements: list[Placement] = space.placements(chosen)
        self.shard_over: str | None = chosen.shard_over
        layouts = dict(zip(problem.tensors, space.layouts(chosen)))
        self.plan: Plan = plan_on(chosen.mesh.grid, layouts)
        self.recomputed: list[str] = list(problem.blocks)[: chosen.recomputed]
        self.micro_batches: int = chosen.pieces
        self.loss_fn: Callable[..., Any] = problem.in_pieces(chosen.pieces, chosen.schedule)
        self.seconds: float = score.seconds
        self.peak_bytes: int = int(score.peak_bytes)
        self.script: str = script_of(problem, chosen, combine)
        self._table = _table(problem, search, chosen, memory)

    def shard(self, *batch: Any) -> tuple[Any, ...]:
        """The arguments, with each array and tensor in them laid out as chosen. Mappings become dicts."""
        batch = plain_mappings(batch)
        return tree_map(lambda x: shard_tensor(x, self.mesh, self.placements) if is_data(x) else x, batch)

    def __str__(self) -> str:
        return self._table

    def __repr__(self) -> str:
        return f"<Choice of {self.mesh}: {duration(self.seconds)} a step, {byte_size(self.peak_bytes)} at the peak>"


def _table(problem: Problem, search: Search, chosen: Candidate, memory: float) -> str:
    """Estimates are scaled to the winner's whole plan, so that all rows compare."""
    won = search.estimates[chosen]
    scale = search.exact[chosen].seconds / won.seconds if won.seconds else 1

    def verdict(candidate: Candidate) -> str:
        score = search.estimates[candidate]
        if candidate == chosen or candidate in search.errors:
            return "chosen" if candidate == chosen else str(search.errors[candidate]).partition(";")[0]
        if search.peak_bytes(candidate) > memory:
            return f"needs more than {byte_size(memory)}"
        slower = score.seconds / won.seconds - 1 if won.seconds else 0
        cause = "computes more" if score.busy - won.busy > (score.seconds - won.seconds) / 2 else "communicates longer"
        return f"{slower:.0%} slower: {cause}" if slower >= 0.015 else "no faster"

    def row(candidate: Candidate) -> list[str]:
        score, mesh = search.estimates[candidate], candidate.mesh
        axes = ", ".join(f"{name}={size}" for name, size in zip(mesh.grid.names, mesh.grid.shape))
        times = duration(score.seconds * scale), duration(max(score.seconds - score.busy, 0) * scale)
        return [
            axes,
            _measures(problem, candidate),
            *times,
            byte_size(search.peak_bytes(candidate)),
            verdict(candidate),
        ]

    ranked = sorted(search.estimates, key=lambda x: (x != chosen, search.estimates[x].seconds))
    best_of_each: dict[object, Candidate] = {}
    for candidate in ranked:  # the fastest of each mesh tells more than the winner's near twins
        best_of_each.setdefault((candidate.mesh, search.peak_bytes(candidate) > memory), candidate)
    shown = list(dict.fromkeys([*best_of_each.values(), *ranked]))[: 1 + _RUNNERS_UP]
    rows = [["mesh", "layout", "step", "communicating", "peak", ""], *(row(x) for x in ranked if x in shown)]
    note = f"\nNo micro-batches were tried, since {problem.unsplittable}." if problem.unsplittable else ""
    return f"{table(rows, '<<>>><')}\nLayouts planned: {len(search.estimates)}{note}"


def _measures(problem: Problem, candidate: Candidate) -> str:
    mesh, space = candidate.mesh, problem.space
    words = [
        f"dim {dim} cut" if dim else "rows cut" for dim in sorted(set(mesh.roles)) if dim >= 0 and mesh.count(dim) > 1
    ]
    if mesh.count(WEIGHTS) > 1:
        names = {mesh.grid.names[axis] for axis in mesh.axes(WEIGHTS)}
        cut = [not names.isdisjoint(x.grid.names[axis] for axis in x.cut_axes) for x in space.layouts(candidate)]
        sizes = [type.size for type in space.types]
        share = sum(size for size, is_cut in zip(sizes, cut) if is_cut) / max(sum(sizes), 1)
        words += [f"{share:.0%} of weights cut"] * bool(share)
    words += [f"ZeRO-{candidate.zero}"] * bool(candidate.zero)
    words += [f"{candidate.recomputed} of {space.blocks} blocks recomputed"] * bool(candidate.recomputed)
    words += [f"{candidate.pieces} micro-batches{' interleaved' * candidate.interleaves}"] * (candidate.pieces > 1)
    return ", ".join(words) or "nothing cut"
