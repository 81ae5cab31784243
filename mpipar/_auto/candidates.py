"""A candidate is one way to run a step. The space gives its layouts, and the candidates near it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mpipar._auto.dims import TiedDims
from mpipar._auto.loss import Batch, Loss
from mpipar._auto.meshes import WEIGHTS, Mesh, meshes_for
from mpipar._ir.context import now
from mpipar._ir.graph import Graph
from mpipar._partition.zero import split_over
from mpipar._sharding.grid import world_grid
from mpipar._sharding.layout import Layout, TensorType, make_layout
from mpipar._sharding.placements import Placement, Replicate, Shard
from mpipar._tensor.tensor import Tensor

_LEAST_REACH = 0.2
"""A later dim of the batch is tried if its cut would be passed on to this share of the activations."""
_VARIED_KINDS = 4
_MOST_PIECES = 32


class Candidate(NamedTuple):
    """One way to run a step."""

    mesh: Mesh
    kinds: tuple[int, ...]
    """The kinds of tied dims that the axes for weights cut."""
    zero: int = 1
    """1 splits the optimizer over the data axis, and 3 the matrices too."""
    recomputed: int = 0
    """The number of blocks, from the first."""
    pieces: int = 1
    interleaves: bool = False

    @property
    def shard_over(self) -> str | None:
        """The optimizer's argument."""
        axis = self.mesh.data_axis
        return self.mesh.grid.names[axis] if self.zero and axis is not None else None

    @property
    def schedule(self) -> str:
        """Of its micro-batches."""
        return "interleave" if self.interleaves else "1f1b" if self.mesh.stages > 1 else "sequential"


def _is_pinned(tensor: Tensor, keeps: bool) -> bool:
    layout = tensor._value.type.layout
    is_unplaced = layout.is_replicated and layout.grid is world_grid(layout.grid.size)
    is_users = layout is not tensor._automatic_layout and not is_unplaced
    return is_users and (keeps or layout.grid.size < now.engine.grid.size)


class Space:
    """All candidates for a model.

    Args:
        tensors: The model's, by path.
        loss: The trace of the loss.
        partitioned: Its graph of primitives, with nothing cut.
        batch: Its arguments.
        hosts: A number for the host of each rank.
        blocks: How many modules can be recomputed.
        may_split: Whether micro-batches give the same loss.
        keeps: Whether tensors that the user has laid out stay so. Those of a pipeline stage always do.
    """

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        loss: Loss,
        partitioned: Graph,
        batch: Batch,
        hosts: np.ndarray,
        blocks: int,
        may_split: bool,
        keeps: bool,
    ) -> None:
        self.types = [x._value.type for x in tensors.values()]
        self.pinned = [_is_pinned(x, keeps) for x in tensors.values()]
        self._are_parameters = [x._is_parameter for x in tensors.values()]
        twins = dict(zip(loss.graph.inputs, partitioned.inputs))
        free = {twins[x]: at for x, at in loss.state.items() if not self.pinned[at]}
        self._dims = TiedDims(partitioned, free, list(tensors))
        lengths: dict[int, int] = {}
        for x in map(twins.__getitem__, loss.batch):
            for dim, size in enumerate(x.shape):
                if size > 1 and (not dim or self._dims.reach(x, dim) >= _LEAST_REACH):
                    lengths[dim] = max(size, lengths.get(dim, 0))
        pins = [type for type, is_kept in zip(self.types, self.pinned) if is_kept]
        self._meshes = meshes_for(pins, hosts, dict(sorted(lengths.items())))
        self._least_ndim = min(map(len, batch.shapes), default=0)
        self._rows = (batch.rows or 1) if may_split else 1
        self._is_trained = any(x.tracked for x in loss.graph.outputs[len(loss.writes) :])
        self._has_links = bool((hosts != hosts[0]).any())
        self.blocks = blocks * self._is_trained
        self._best_kinds = self._dims.cuts(self._dims.kinds)[1]

    def placements(self, candidate: Candidate) -> list[Placement]:
        """Those of the batch."""
        return [Shard(x, x >= self._least_ndim) if x >= 0 else Replicate() for x in candidate.mesh.roles]

    def layouts(self, candidate: Candidate) -> list[Layout]:
        """That of each of the model's tensors."""
        grid, axes = candidate.mesh.grid, candidate.mesh.axes(WEIGHTS)
        cuts, layouts = self._dims.cuts(candidate.kinds)[0], []
        for at, type in enumerate(self.types):
            layout = make_layout(grid, tuple(axes if cuts.get(at) == dim else () for dim in range(type.ndim)))
            if candidate.zero == 3 and self._are_parameters[at] and type.ndim > 1:
                split = split_over(type.laid_out(layout), candidate.shard_over)
                # Placements cannot say that a later axis nests outside an earlier one.
                layout = split if all(list(x) == sorted(x) for x in split.dims) else layout
            layouts.append(type.layout if self.pinned[at] else layout)
        return layouts

    def held_bytes(self, candidate: Candidate) -> int:
        """What a rank holds of the model, at least."""
        types = map(TensorType.laid_out, self.types, self.layouts(candidate))
        return sum(type.block_bytes for type in types if candidate.mesh.grid.ranks[0] in type.layout.grid.members)

    def starts(self) -> list[Candidate]:
        """Candidates that are far apart."""
        found = [Candidate(mesh, self._best_kinds) for mesh in self._meshes.starts()]
        uncut = (x._replace(kinds=()) for x in found if x.mesh.data_axis is None)
        return self._distinct([*found, *uncut])

    def near(self, candidate: Candidate) -> list[Candidate]:
        """With one thing changed that may save time."""
        return self._distinct(list(self._near(candidate)))

    def with_less_state(self, candidate: Candidate) -> list[Candidate]:
        """With the next stage of ZeRO."""
        return self._distinct([candidate._replace(zero=3 if candidate.zero else 1)])

    def with_less_activations(self, candidate: Candidate, excess: float) -> list[Candidate]:
        """With recomputation, and with more micro-batches. Its own take `excess` times the room that they have."""
        found = [candidate._replace(recomputed=self.blocks)]
        rows = self._rows // candidate.mesh.count(0)
        wanted = int(min(np.ceil(candidate.pieces * max(excess, 1.01)), rows, _MOST_PIECES))
        even = [n for n in range(max(wanted, 1), min(2 * wanted, _MOST_PIECES) + 1) if rows % n == 0]
        found.append(candidate._replace(pieces=max(min(even, default=wanted), candidate.pieces), interleaves=False))
        return self._distinct(found)

    def leanest(self, candidate: Candidate) -> list[Candidate]:
        """With all that saves memory, and with all but micro-batches, whose sums of gradients take some."""
        lean = candidate._replace(zero=3, recomputed=self.blocks, pieces=1, interleaves=False)
        return self._distinct([lean, *self.with_less_activations(lean, np.inf)])

    def _near(self, candidate: Candidate) -> Iterator[Candidate]:
        mesh, kinds = candidate.mesh, candidate.kinds
        has_weight_axis = mesh.count(WEIGHTS) > 1
        for other in self._meshes.near(mesh):
            yield candidate._replace(mesh=other, kinds=kinds if has_weight_axis else self._best_kinds)
        for kind in sorted(self._dims.kinds, key=self._dims.seconds)[-_VARIED_KINDS:] if has_weight_axis else ():
            order = [x for x in kinds if x != kind] if kind in kinds else [kind, *kinds]
            yield candidate._replace(kinds=self._dims.cuts(order)[1])
        yield candidate._replace(zero=int(candidate.zero != 1))
        yield candidate._replace(recomputed=0)
        yield candidate._replace(pieces=max(candidate.pieces // 2, 1), interleaves=False)
        if self._has_links and candidate.pieces <= 2:
            yield candidate._replace(pieces=2, interleaves=not candidate.interleaves)
        if mesh.stages > 1:
            yield candidate._replace(pieces=min(2 * candidate.pieces, _MOST_PIECES), interleaves=False)

    def _distinct(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """In one spelling each, without settings that can have no effect."""

        def plain(x: Candidate) -> Candidate:
            pieces = max(min(x.pieces, self._rows // x.mesh.count(0)), 1)
            zero = x.zero if x.mesh.data_axis is not None and (self._is_trained or x.zero == 3) else 0
            kinds = x.kinds if x.mesh.count(WEIGHTS) > 1 else ()
            return x._replace(kinds=kinds, zero=zero, pieces=pieces, interleaves=x.interleaves and pieces > 1)

        return list(dict.fromkeys(map(plain, candidates)))
