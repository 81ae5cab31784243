"""Steps: the units that are scheduled. They are the same on every rank."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from mpipar._base import dtypes
from mpipar._compiler.simplify import base
from mpipar._compiler.target import Pattern
from mpipar._ir.context import Origin, Scope
from mpipar._ir.graph import Node, Value
from mpipar._ir.primitive import Kind, Op
from mpipar._machine.cost import CACHE_BYTES, NOMINAL, Workload, price
from mpipar._machine.traffic import traffic
from mpipar._sharding.grid import Grid
from mpipar._sharding.layout import TensorType
from mpipar._sharding.leg import Leg
from mpipar._sharding.network import Network

_ONE_HOST = Network()


@dataclass(eq=False)
class Step:
    """A fused loop, a region that a back end's pattern matches, one other node, or a bucket of reshards."""

    nodes: list[Node]
    """What it computes, inputs first. A cheap node may be computed by several steps instead of being stored."""
    domain: TensorType | None = None
    """For a fused loop, the type whose elements it runs over."""
    pattern: Pattern | None = None
    inputs: list[Value] = field(default_factory=list)
    """Of a fused loop, each once and without constants. Of any other step, as its nodes take them, with only
    the first node's constants."""
    outputs: list[Value] = field(default_factory=list)
    body: Sequence["Step"] = ()
    """For control flow, the steps of its longest body."""

    @cached_property
    def legs(self) -> tuple[Leg, ...]:
        """The reshards, if it communicates."""
        return tuple(node.op.leg for node in self.nodes if node.op.communicates)

    @property
    def anchor(self) -> Node:
        """The node that it is known by: the first of a matched region, or else the last."""
        return self.nodes[0 if self.pattern else -1]

    @property
    def op(self) -> Op:
        """That of its anchor."""
        return self.anchor.op

    @property
    def origin(self) -> Origin:
        """That of its anchor."""
        return self.anchor.origin

    @property
    def scope(self) -> Scope | None:
        """The micro-batch that it belongs to."""
        return self.anchor.origin.scope

    @property
    def grid(self) -> Grid:
        """The ranks that run it, or that get its results."""
        return self.nodes[-1].op.grid

    @cached_property
    def name(self) -> str:
        """The primitives that it runs."""
        if self.legs or self.pattern:
            return self.legs[0].kind if self.legs else self.op.name
        names = list(dict.fromkeys(node.op.name for node in self.nodes))
        return "+".join(names[:6]) + ("+..." if len(names) > 6 else "")

    @cached_property
    def flops(self) -> int:
        """The arithmetic that its primitives declare, for the largest block."""
        return sum(node.op.primitive.flops(node.op) for node in self.nodes if node.op.primitive.flops)

    @cached_property
    def seconds(self) -> float:
        """Its nominal time, which decides where a plan polls."""
        return sum(price(self.workload(_ONE_HOST), NOMINAL))

    def workload(self, network: Network) -> Workload:
        """What the rank with the largest blocks does. A loop of unknown length counts as one turn."""
        if self.legs:
            return traffic(self.legs, network)
        if self.op.kind is Kind.CONTROL:
            total = Workload()
            for step in self.body:
                total = total.plus(step.workload(network), self.op.params.get("length", 1))
            return total
        touched = sum(min(x.type.block_bytes, base(x).type.block_bytes) for x in self.inputs + self.outputs)
        amounts: dict[str, float] = {"kernels": 1, "cache_bytes" if touched <= CACHE_BYTES else "memory_bytes": touched}
        if self.flops:
            is_half = any(x.dtype == dtypes.bfloat16 for x in self.inputs)
            amounts["bfloat16_flops" if is_half else self.op.primitive.arithmetic] = self.flops * _doubled(self.outputs)
        return Workload(**amounts, operations=sum(map(_operations, self.nodes)))


def _doubled(values: Sequence[Value]) -> int:
    return 2 if values[0].dtype.itemsize == 8 else 1


def _operations(node: Node) -> int:
    if node.op.is_view or node.op.is_identity or node.op.primitive.flops:
        return 0
    elements = node.op.operands[0].block_size if node.op.kind is Kind.REDUCTION else node.op.type.block_size
    return elements * _doubled(node.results) * node.op.primitive.operations
