"""Groups nodes into steps, by the back end's patterns and into fused loops, and decides which values are stored.

A loop runs over the elements of one type. A reduction over its last dim can be used again in the same loop, row
by row, so a softmax, a norm or the gradient of either is one pass over memory.
"""

from collections import Counter
from collections.abc import Sequence

from mpipar._compiler.simplify import base
from mpipar._compiler.steps import Step
from mpipar._compiler.target import Target
from mpipar._ir.graph import Graph, Node, Value, ancestry
from mpipar._ir.primitive import Kind, Op
from mpipar._sharding.layout import TensorType, largest_block
from mpipar._sharding.leg import HALO
from mpipar._sharding.spans import Spans

_MAX_LOOP_NODES = 160
_MAX_RECOMPUTED_NODES = 24
_WORTH_SHARING = 1 << 12
"""Loops that read the same input are merged if it has this many elements."""
_MAX_READ_PIECES, _SHORTEST_PIECED_ROW = 16, 16
"""A loop looks through the pieces of an assembly for each row. Beyond these, a copy costs less."""


def is_reduction(value: Value) -> bool:
    """Whether a value is the result of a reduction."""
    return value.node is not None and value.node.op.kind is Kind.REDUCTION


def reduces_across_rows(value: Value) -> bool:
    """Whether a value is a reduction whose result is known only when its loop has ended."""
    return is_reduction(value) and value.op.params["axes"] != (value.type.ndim - 1,)


def has_rows(loop: Step) -> bool:
    """Whether a loop must finish one row before the next: it uses a reduction of each, or stores a value for each."""
    assert loop.domain is not None
    reductions = [node.results[0] for node in loop.nodes if node.op.kind is Kind.REDUCTION]
    return not all(map(reduces_across_rows, reductions + [x for x in loop.outputs if x.shape != loop.domain.shape]))


def pieced_inputs(loop: Step) -> set[Value]:
    """The inputs of a loop that it reads at other places than it writes: those of its assemblies."""
    return {x for node in loop.nodes if node.op.kind is Kind.ASSEMBLY for x in node.inputs}


def fuse(graph: Graph, target: Target) -> list[Step]:
    """The steps that compute the graph, in program order."""
    order = {node: index for index, node in enumerate(graph.nodes)}
    _bucket_halos(graph)
    regions = _matched_regions(graph, target)
    kinds = Kind.ELEMENTWISE, Kind.REDUCTION
    fusable = {
        node for node in graph.nodes if node not in regions and node.op.kind in kinds and target.can_fuse(node.op)
    }
    grouping = _Grouping()
    for node in graph.nodes:
        if node in fusable:
            grouping.add_to_loop(node)
        elif node in regions and regions[node].nodes[-1] is node:
            grouping.add_step(regions[node])
        elif node not in regions and not node.op.is_view:
            grouping.add_step(Step([node]))
    steps = sorted(dict.fromkeys(grouping.home.values()), key=lambda step: max(order[node] for node in step.nodes))
    recomputed = _recomputed(graph, fusable, grouping.home)

    wanted, live = set(graph.outputs), []
    for step in reversed(steps):
        if step.domain is None:
            _complete_step(step)
        else:
            _complete_loop(step, wanted, recomputed, order)
        if not wanted.isdisjoint(step.outputs) or (step.domain is None and step.op.may_fail):
            wanted.update(map(base, step.inputs))
            live.append(step)
    return live[::-1]


def _bucket_halos(graph: Graph) -> None:
    """The edges of one value travel together, whichever calls need them."""
    numbers: dict[object, int] = {}
    for node in graph.nodes:
        if node.op.leg is not None and node.op.leg.kind == HALO:
            key = base(node.inputs[0]), node.origin.scope, node.origin.salt
            node.bucket = -1, numbers.setdefault(key, len(numbers))


def _matched_regions(graph: Graph, target: Target) -> dict[Node, Step]:
    """The step of each node that a pattern takes. A later region may swallow earlier ones whole."""
    uses = Counter([*(x for node in graph.nodes for x in node.inputs), *graph.outputs])
    regions: dict[Node, Step] = {}
    for node in graph.nodes:
        for pattern in target.patterns:
            nodes = pattern.match(node, uses)
            if nodes and all(set(regions[x].nodes) <= set(nodes) for x in nodes if x in regions):
                regions.update(dict.fromkeys(nodes, Step(list(nodes), pattern=pattern)))
                break
    return regions


def _outside_inputs(nodes: Sequence[Node]) -> list[Value]:
    inside = set(nodes)
    return [x for node in nodes for x in node.inputs if x.node not in inside]


def _complete_step(step: Step) -> None:
    later = [x for x in _outside_inputs(step.nodes)[len(step.nodes[0].inputs) :] if not x.is_constant]
    step.inputs, step.outputs = [*step.nodes[0].inputs, *later], list(step.nodes[-1].results)


def _complete_loop(step: Step, wanted: set[Value], recomputed: set[Node], order: dict[Node, int]) -> None:
    """Keep what is wanted of a loop, and add the nodes of other loops that it computes again."""
    members = set(step.nodes)
    step.outputs = [node.results[0] for node in sorted(members, key=order.__getitem__) if node.results[0] in wanted]
    inside = ancestry(
        step.outputs, lambda value: [x for x in value.inputs if x.node in members or x.node in recomputed]
    )
    step.nodes = sorted((value.node for value in inside if value.node), key=order.__getitem__)
    step.inputs = list(dict.fromkeys(x for x in _outside_inputs(step.nodes) if not x.is_constant))


def _same_blocks(a: TensorType, b: TensorType) -> bool:
    if isinstance(a.layout, Spans) or isinstance(b.layout, Spans):
        return a.shape == b.shape and a.layout is b.layout
    return a.shape == b.shape and a.layout.grid is b.layout.grid and a.layout.real_dims == b.layout.real_dims


def _is_row_of(row: TensorType, domain: TensorType) -> bool:
    """Whether `row` has one element for each row of `domain`, on the same rank."""
    return (
        bool(domain.ndim)
        and row.shape == (*domain.shape[:-1], 1) != domain.shape
        and row.layout.grid is domain.layout.grid
        and row.layout.real_dims == (*domain.layout.real_dims[:-1], ())
    )


class _Grouping:
    """A loop stays open to new nodes until one outside it uses a result, so merging can never make a cycle."""

    def __init__(self) -> None:
        self.home: dict[Node | None, Step] = {}
        self._open: set[Step] = set()
        self._last_reader: dict[Value, Node] = {}

    def add_step(self, step: Step) -> None:
        self._open.difference_update(self.home.get(base(x).node) for x in _outside_inputs(step.nodes))
        self.home.update(dict.fromkeys(step.nodes, step))

    def add_to_loop(self, node: Node) -> None:
        producers = [(self.home.get(base(x).node), x) for x in node.inputs]
        self._open.difference_update(step for step, x in producers if base(x) is not x or reduces_across_rows(x))
        large = [x for x in node.inputs if x.type.block_size >= _WORTH_SHARING]
        siblings = [self.home[self._last_reader[x]] for x in large if x in self._last_reader]
        self._last_reader.update(dict.fromkeys(large, node))

        domain = node.op.operands[0] if node.op.kind is Kind.REDUCTION else node.op.type
        loop = self.home[node] = Step([node], domain)
        for step in [step for step, _ in producers if step] + siblings:
            if step is not loop and step in self._open and _can_merge(loop, step):
                loop = self._merge(loop, step)
        self._open.difference_update(step for step, _ in producers)
        self._open.add(loop)

    def _merge(self, a: Step, b: Step) -> Step:
        assert a.domain and b.domain
        domain = b.domain if _is_row_of(a.domain, b.domain) else a.domain
        kept, gone = (a, b) if len(a.nodes) > len(b.nodes) else (b, a)
        kept.nodes += gone.nodes
        kept.domain = domain
        self.home.update(dict.fromkeys(gone.nodes, kept))
        self._open -= {a, b}
        return kept


def _can_merge(a: Step, b: Step) -> bool:
    assert a.domain and b.domain
    if _scope(a) != _scope(b) or len(a.nodes) + len(b.nodes) > _MAX_LOOP_NODES:
        return False
    if _same_blocks(a.domain, b.domain):
        return True
    row = a if _is_row_of(a.domain, b.domain) else b if _is_row_of(b.domain, a.domain) else None
    return row is not None and not any(node.op.kind is Kind.REDUCTION for node in row.nodes)


def _scope(step: Step) -> object:
    """Gradients of weights share a loop with those of activations, unless the schedule means to put them off."""
    scope = step.scope
    return scope and (scope[:2], scope.phase if scope.schedule == "zero_bubble" else scope.phase == "forward")


def _is_large(value: Value, beside: Value) -> bool:
    return 4 * value.type.block_size > beside.type.block_size


def _is_read_in_pieces(op: Op) -> bool:
    """Whether it is an assembly that loops do better to read where its pieces lie."""
    if op.kind is not Kind.ASSEMBLY or len(op.params["pieces"]) > _MAX_READ_PIECES:
        return False
    is_dense = all(len(taken) < 2 or taken.step == 1 for piece in op.params["pieces"] for taken in piece.target)
    return is_dense and largest_block(op.type.shape, op.type.layout)[-1] >= _SHORTEST_PIECED_ROW


def _recomputed(graph: Graph, fusable: set[Node], home: dict[Node | None, Step]) -> set[Node]:
    """The nodes that other loops compute again, because that reads no more memory than loading them would."""
    stored, shared, broadcast = set(graph.outputs), set(), set()
    for node in graph.nodes:
        for x in node.inputs:
            if node not in fusable:
                stored.add(x)
            elif home.get(x.node) is not home[node]:
                shared.add(x)
            if not _is_large(x, node.results[0]):
                broadcast.add(x)
    recomputed: set[Node] = set()
    loads: dict[Value, tuple[frozenset[Value], int]] = {}
    for node in graph.nodes:
        value = node.results[0]
        if value not in stored and _is_read_in_pieces(node.op):
            recomputed.add(node)
        if value in stored or node not in fusable or is_reduction(value):
            continue
        parts = [loads.get(x) or (frozenset([x]), 0) for x in node.inputs if not x.is_constant]
        sources, work = frozenset().union(*(p[0] for p in parts)), 1 + sum(p[1] for p in parts)
        large = [x for x in sources if _is_large(x, value)]
        # A value that is broadcast would be worked out again for every element.
        small = bool(sources) and (not value.shape or value.shape[-1] == 1 or (value in broadcast and work > 1))
        is_cheap = work <= _MAX_RECOMPUTED_NODES and not node.op.primitive.is_expensive_to_recompute
        if not small and len(large) <= 1 and is_cheap:
            recomputed.add(node)
            loads[value] = sources, work
        elif value not in shared and not small:
            loads[value] = frozenset([value]), _MAX_RECOMPUTED_NODES  # it is not stored, so its users must be
    return recomputed
