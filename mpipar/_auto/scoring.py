"""Scores a candidate: plans its training step with the real partitioner and compiler, and simulates that."""

from collections.abc import Callable, Mapping
from functools import partial, reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from mpipar._auto.folding import folded
from mpipar._auto.loss import Loss
from mpipar._compiler.simulate import simulate
from mpipar._ir.graph import Role, Value
from mpipar._machine.cost import CostModel
from mpipar._partition.requests import partition
from mpipar._sharding.layout import Layout
from mpipar._sharding.network import Network
from mpipar._tensor.state import assign
from mpipar._tensor.tensor import Tensor, read, wrap
from mpipar._transforms.jit import traced
from mpipar._transforms.tracing import DryRun
from mpipar.nn._module import Parameter
from mpipar.optim._clipping import clip_grad_norm
from mpipar.optim._optimizer import Optimizer


class Score(NamedTuple):
    """What a step takes on the rank that needs most."""

    seconds: float
    busy: float
    """The seconds in which it computes."""
    peak_bytes: float
    activation_bytes: float
    """The temporaries among those."""


class Scorer:
    """Plans steps for one world.

    Args:
        ranks: How many there are.
        network: Where they are.
        machine: Their rates.
        optimizer: Makes one of parameters and `shard_over=`.
        clips: Whether the step clips the gradients, for which it must keep them all.
    """

    def __init__(
        self, ranks: int, network: Network, machine: CostModel, optimizer: Callable[..., Optimizer], clips: bool
    ) -> None:
        self._ranks, self._network, self._machine = ranks, network, machine
        self._optimizer, self._clips = optimizer, clips
        self.planned_nodes = 0
        """A measure of the time spent so far that is the same on every machine."""

    def estimate(self, loss: Loss, layouts: Mapping[Value, Layout], shard_over: str | None) -> tuple[Score, bool]:
        """The score, from plans of a few of the repeated blocks; and whether that was all of them."""
        parts = list(folded(loss, layouts))
        total = sum(weight * np.array(self.score(part, layouts, shard_over)) for weight, part in parts)
        return Score(*map(float, np.maximum(total, 0))), len(parts) == 1

    def score(self, loss: Loss, layouts: Mapping[Value, Layout], shard_over: str | None) -> Score:
        """The score of the plan that `jit` would make. Inputs that are not in `layouts` keep their own."""
        world = DryRun(self._ranks, 0)
        world.network = self._network
        with world.recording(stage=None, taping=True, autocast=None):
            tensors = {x: _stand_in(world, x, layouts.get(x, x.type.layout)) for x in loss.graph.inputs}
            own = sorted(loss.state.keys() & tensors.keys(), key=loss.state.__getitem__)
            trained = [tensors[x] for x in own if x.tracked]
            update = (
                partial(self._update, self._optimizer(trained, shard_over=shard_over), trained) if trained else None
            )
            compilation = traced(_Step(loss, tensors, update))[0].compilation
        self.planned_nodes += len(compilation.graph.nodes)
        simulation = simulate(compilation, self._machine, self._network, every_rank=False)
        fullest = max(simulation.ranks, key=lambda rank: rank.peak_bytes)
        busy = max(rank.busy for rank in simulation.ranks)
        return Score(simulation.duration, busy, fullest.peak_bytes, fullest.activation_bytes)

    def _update(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        if self._clips:
            clip_grad_norm(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()


def _stand_in(world: DryRun, x: Value, layout: Layout) -> Tensor:
    tensor = wrap(world.placeholder(x.type.laid_out(layout), x.role))
    if x.role is Role.PARAMETER:
        return Parameter(tensor, x.tracked)
    tensor.requires_grad = x.tracked
    return tensor


class _Step:
    """The forward pass and, if a result has a gradient, the backward pass and the update."""

    def __init__(self, loss: Loss, tensors: Mapping[Value, Tensor], update: Callable[[], None] | None) -> None:
        self._parts = lambda: (loss, tensors, update)  # out of the sight of jit's guards, which have nothing to find

    def __call__(self) -> Any:
        loss, tensors, update = self._parts()
        outputs = [*map(wrap, partition(loss.graph, [read(tensors[x]) for x in loss.graph.inputs]))]
        for at, old in loss.writes.items():
            if old is not None:
                assign(tensors[old], outputs[at])
        results = outputs[len(loss.writes) :]
        if terms := [x.sum() if x.ndim else x for x in results if x.requires_grad]:
            reduce(add, terms).backward()
            if update is not None:
                update()
        return results
