"""Finds the dims that the sharding rules tie together, and from those, ways to cut the weights over one axis.

In a transformer the hidden units of a feed-forward net are one group: the columns of one matrix, a bias, and the rows
of the next. Cutting a whole group keeps each call's operands in agreement, which is all that tensor parallelism is.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from mpipar._ir.graph import Graph, Node, Value
from mpipar._ir.primitive import Kind as PrimitiveKind
from mpipar._machine.cost import nominal_seconds

Dim = tuple[Value, int]

_PASSES_OVER_WEIGHTS = 10
"""How often a step reads or writes as many bytes as a weight has, with its gradient and its optimizer."""
_LEAST_SHARE = 0.005
"""Kinds that would save less of the whole are left uncut."""


@dataclass(eq=False)
class _Group:
    weights: dict[int, int] = field(default_factory=dict)
    """By the position of a tensor, its first dim that is in the group."""
    seconds: float = 0.0
    """The work that cutting it divides."""
    summed: set[Value] = field(default_factory=set)
    """The values that must then be summed over ranks, or whose cotangents must."""
    rivals: set["_Group"] = field(default_factory=set)
    """The groups of other dims of the same values, which one axis cannot cut too."""
    nbytes: int = 0
    """Of the values that have it."""


class TiedDims:
    """The groups of a partitioned graph. Those of one *kind* differ only in the numbers in their weights' paths.

    Args:
        graph: The forward pass.
        weights: The inputs that may be cut, each with its position among `paths`.
        paths: Of the model's tensors.
    """

    def __init__(self, graph: Graph, weights: Mapping[Value, int], paths: Sequence[str]) -> None:
        self._parents: dict[Dim, Dim] = {}
        self._calls: list[tuple[Node, int]] = []
        self._tie_graph(graph, 1)
        self._groups: dict[Dim, _Group] = defaultdict(_Group)
        self._weigh(graph.inputs)
        traits: dict[_Group, list[Hashable]] = defaultdict(list)
        for x, position in weights.items():
            for dim, group in self._groups_of(x):
                group.weights.setdefault(position, dim)
                group.seconds += nominal_seconds(memory_bytes=_nbytes(x) * (_PASSES_OVER_WEIGHTS if x.tracked else 2))
                traits[group].append((re.sub(r"\d+", "", paths[position]), dim, x.shape))
        alike = defaultdict(list)
        for group, found in traits.items():
            alike[frozenset(found)].append(group)
        least = _LEAST_SHARE * max(map(_seconds, alike.values()), default=0)
        self._kinds = sorted((kind for kind in alike.values() if _seconds(kind) >= least), key=_traffic_for_work)

    @property
    def kinds(self) -> range:
        """Their numbers. The lower, the less is sent for the work that is saved."""
        return range(len(self._kinds))

    def seconds(self, kind: int) -> float:
        """Roughly, the work that cutting a kind divides."""
        return _seconds(self._kinds[kind])

    def cuts(self, kinds: Iterable[int]) -> tuple[dict[int, int], tuple[int, ...]]:
        """Cut each group of these kinds in turn, unless a rival is cut. Gives each weight's dim, and the kinds used."""
        taken: set[_Group] = set()
        dims, used = dict[int, int](), dict[int, None]()
        for kind in kinds:
            for group in self._kinds[kind]:
                if taken.isdisjoint(group.rivals):
                    taken.add(group)
                    dims.update(group.weights)
                    used[kind] = None
        return dims, tuple(used)

    def reach(self, value: Value, dim: int) -> float:
        """The share of all computed bytes that a cut of this dim is passed on to."""
        return self._groups[self._root((value, dim))].nbytes / max(self._total_bytes, 1)

    def _tie_graph(self, graph: Graph, turns: int) -> None:
        for node in graph.nodes:
            op = node.op
            if op.kind is PrimitiveKind.CONTROL:
                for body in op.bodies:
                    self._tie_graph(body, turns * op.params.get("length", 1))
                    self._tie_alike(node.inputs[::-1], body.inputs[::-1])
                    self._tie_alike(node.results, body.outputs)
                    self._tie_alike(body.inputs[: op.params.get("carries", 0)], body.outputs)
            elif op.primitive.rule is not None:
                self._tie_by_rule(node, turns)
            elif op.kind is not PrimitiveKind.CALLBACK:
                self._tie_alike(node.inputs, node.results)

    def _tie_by_rule(self, node: Node, turns: int) -> None:
        assert node.op.primitive.rule is not None
        rule, first = node.op.primitive.rule(*node.op.operands, **node.op.params), dict[Hashable, Dim]()
        for x, factors in zip((*node.inputs, *node.results), (*rule.operands, *(x.factors for x in rule.results))):
            for dim, factor in enumerate(factors):
                if factor is not None and x.shape[dim] > 1:
                    self._tie((x, dim), first.setdefault(factor, (x, dim)))
        self._calls.append((node, turns))

    def _tie_alike(self, some: Sequence[Value], others: Sequence[Value]) -> None:
        """Each pair's last dims, since a loop's body gets its sequences without their first."""
        for a, b in zip(some, others):
            for back in range(1, min(a.type.ndim, b.type.ndim) + 1):
                if a.shape[-back] == b.shape[-back] > 1:
                    self._tie((a, a.type.ndim - back), (b, b.type.ndim - back))

    def _tie(self, a: Dim, b: Dim) -> None:
        a, b = self._root(a), self._root(b)
        if a != b:
            self._parents[a] = b

    def _root(self, dim: Dim) -> Dim:
        path = []
        while dim in self._parents:
            path.append(dim)
            dim = self._parents[dim]
        self._parents.update(dict.fromkeys(path, dim))
        return dim

    def _groups_of(self, x: Value) -> list[tuple[int, _Group]]:
        return [(dim, self._groups[self._root((x, dim))]) for dim, size in enumerate(x.shape) if size > 1]

    def _weigh(self, inputs: Sequence[Value]) -> None:
        self._total_bytes = 0
        held = {x: {group for _, group in self._groups_of(x)} for x in inputs}
        for node, turns in self._calls:
            op, values = node.op, (*node.inputs, *node.results)
            held.update((x, {group for _, group in self._groups_of(x)}) for x in values if x not in held)
            nbytes = _nbytes(node.results[0]) * turns * (not op.is_view)
            self._total_bytes += nbytes
            for group in held[node.results[0]]:
                group.nbytes += nbytes
            if op.primitive.flops is None:
                continue
            seconds = nominal_seconds(flops=3 * turns * op.primitive.flops(op))
            for group in set().union(*(held[x] for x in values if x.is_weight)):
                group.seconds += seconds
                group.summed.update(x for x in values if x.tracked and not x.is_weight and group not in held[x])
        for groups in held.values():
            for group in groups:
                group.rivals |= groups - {group}


def _nbytes(x: Value) -> int:
    return x.type.size * x.dtype.itemsize


def _seconds(kind: Sequence[_Group]) -> float:
    return sum(group.seconds for group in kind)


def _traffic_for_work(kind: Sequence[_Group]) -> float:
    return sum(_nbytes(x) for group in kind for x in group.summed) / _seconds(kind)
