"""Steps: the units that are scheduled. They are the same on every rank."""

import math
from dataclasses import dataclass, field
from functools import cached_property

from mpipar._graph.attention import attend, attend_gradients
from mpipar._graph.context import Scope
from mpipar._graph.contraction import dot
from mpipar._graph.value import Value
from mpipar._sharding.grid import Grid
from mpipar._sharding.layout import TensorType, largest_block
from mpipar._sharding.route import Leg, cost


@dataclass(eq=False)
class Step:
    """A fused loop, one other primitive, or a bucket of reshards."""

    nodes: list[Value]
    """What it computes, inputs first. A cheap node may be computed by several steps instead of being stored."""
    domain: TensorType | None = None
    """For a fused loop, the type whose elements it runs over."""
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)

    @cached_property
    def legs(self) -> tuple[Leg, ...]:
        """The reshards, if it communicates."""
        return tuple(node.op.leg for node in self.nodes if node.op and node.op.leg and node.op.communicates)

    @property
    def last(self) -> Value:
        """The node that gives the step its place in program order, its micro-batch and its line."""
        return self.nodes[-1]

    @property
    def may_fail(self) -> bool:
        """Whether it can raise for some values."""
        return self.last.op is not None and self.last.op.primitive.may_fail

    @property
    def scope(self) -> Scope | None:
        """The micro-batch that it belongs to."""
        return self.last.scope

    @property
    def grid(self) -> Grid:
        """The ranks that get its results."""
        return self.last.type.layout.grid

    @cached_property
    def name(self) -> str:
        """The primitives that it runs."""
        if self.legs:
            return self.legs[0].kind
        names = list(dict.fromkeys(node.op.primitive.name for node in self.nodes if node.op))
        return "+".join(names[:6]) + ("+..." if len(names) > 6 else "")

    @cached_property
    def flops(self) -> int:
        """Twice the multiply-adds of the largest block of a dot product or of attention; 0 for any other step."""
        op = self.last.op
        if op is not None and op.primitive in (attend, attend_gradients):
            return (4 if op.primitive is attend else 10) * op.operands[0].block_size * op.operands[0].shape[2]
        if op is None or op.primitive is not dot:
            return 0
        blocks = [largest_block(t.shape, t.layout) for t in op.operands]
        return 2 * math.prod(dict(zip(op.params["left"] + op.params["right"], blocks[0] + blocks[1])).values())

    @cached_property
    def seconds(self) -> float:
        """A rough cost, from 100 GFLOP/s, 10 GB/s of memory and a network of 1 GB/s and 10 microseconds."""
        if self.legs:
            return 1e-5 + sum(cost(leg.source, leg.target.layout) for leg in self.legs) / 1e9
        return self.flops / 1e11 + sum(x.type.block_bytes for x in self.inputs + self.outputs) / 1e10
