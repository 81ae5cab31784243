"""Groups element-wise nodes and reductions into loops, and decides which values are stored.

A loop runs over the elements of one type. A reduction over its last dim can be used again in the same loop, row
by row, so a softmax, a norm or the gradient of either is one pass over memory.
"""

from collections.abc import Sequence

from mpipar._compiler.simplify import base, is_view
from mpipar._compiler.steps import Step
from mpipar._graph.contraction import reduce
from mpipar._graph.value import Value, ancestry
from mpipar._sharding.layout import TensorType

_MAX_LOOP_NODES = 160
_MAX_RECOMPUTED_NODES = 24
_WORTH_SHARING = 1 << 12
"""Loops that read the same input are merged if it has this many elements."""


def fuses(node: Value) -> bool:
    """Whether a node can be part of a loop."""
    op = node.op
    return op is not None and (
        op.primitive is reduce or (op.primitive.c is not None and op.primitive.c(op) is not None)
    )


def is_reduction(node: Value) -> bool:
    """Whether a node reduces."""
    return node.op is not None and node.op.primitive is reduce


def is_final(node: Value) -> bool:
    """Whether a node is a reduction whose result is known only when its loop has ended."""
    return node.op is not None and node.op.primitive is reduce and node.op.params["axes"] != (node.type.ndim - 1,)


def fuse(nodes: Sequence[Value], results: Sequence[Value]) -> list[Step]:
    """The steps that compute `results`, in program order."""
    order = {node: index for index, node in enumerate(nodes)}
    grouping = _Grouping()
    for node in nodes:
        grouping.place(node)
    home = grouping.home
    steps = sorted(dict.fromkeys(home.values()), key=lambda step: max(order[node] for node in step.nodes))
    recomputed = _recomputed(nodes, results, home)

    wanted, live = {*results, *(node for node in nodes if node.op and node.op.primitive.may_fail)}, []
    for step in reversed(steps):
        step.outputs = sorted((node for node in step.nodes if node in wanted), key=order.__getitem__)
        if step.outputs:
            _complete(step, set(step.nodes), recomputed if step.domain else set(), order)
            wanted.update(map(base, step.inputs))
            live.append(step)
    return live[::-1]


def _complete(step: Step, members: set[Value], recomputed: set[Value], order: dict[Value, int]) -> None:
    inside = ancestry(step.outputs, lambda node: [x for x in node.inputs if x in members or x in recomputed])
    step.nodes = sorted(inside, key=order.__getitem__)
    computed = set(inside)
    inputs = [x for node in step.nodes for x in node.inputs if x not in computed]
    step.inputs = list(dict.fromkeys(x for x in inputs if not x.is_constant)) if step.domain else inputs


def _same_blocks(a: TensorType, b: TensorType) -> bool:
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
        self.home: dict[Value, Step] = {}
        self._open: set[Step] = set()
        self._last_reader: dict[Value, Value] = {}

    def place(self, node: Value) -> None:
        if is_view(node):
            return
        assert node.op is not None
        producers = [(self.home.get(base(x)), x) for x in node.inputs]
        if not fuses(node):
            self._open.difference_update(step for step, _ in producers)
            self.home[node] = Step([node])
            return
        self._open.difference_update(step for step, x in producers if is_view(x) or is_final(x))
        large = [x for x in node.inputs if x.type.block_size >= _WORTH_SHARING]
        siblings = [self.home[self._last_reader[x]] for x in large if x in self._last_reader]
        self._last_reader.update(dict.fromkeys(large, node))

        loop = self.home[node] = Step([node], node.op.operands[0] if is_reduction(node) else node.type)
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
    return row is not None and not any(map(is_reduction, row.nodes))


def _scope(step: Step) -> object:
    """Gradients of weights share a loop with those of activations, unless the schedule means to put them off."""
    scope = step.scope
    return scope and (scope[:2], scope.phase if scope.schedule == "zero_bubble" else scope.phase == "forward")


def _recomputed(nodes: Sequence[Value], results: Sequence[Value], home: dict[Value, Step]) -> set[Value]:
    """The nodes that other loops compute again, because that reads no more memory than loading them would."""
    stored, shared = set(results), set()
    for node in nodes:
        for x in node.inputs:
            if not fuses(node):
                stored.add(x)
            elif home.get(x) is not home[node]:
                shared.add(x)
    recomputed: set[Value] = set()
    loads: dict[Value, tuple[frozenset[Value], int]] = {}
    for node in nodes:
        if node in stored or not fuses(node) or is_reduction(node):
            continue
        parts = [loads.get(x) or (frozenset([x]), 0) for x in node.inputs if not x.is_constant]
        sources, work = frozenset().union(*(p[0] for p in parts)), 1 + sum(p[1] for p in parts)
        large = [x for x in sources if 4 * x.type.block_size > node.type.block_size]
        # Values of one element for each row, and scalars, would be worked out again for every element.
        small = bool(sources) and (not node.shape or node.shape[-1] == 1)
        if not small and len(large) <= 1 and work <= _MAX_RECOMPUTED_NODES and not _is_dear(node):
            recomputed.add(node)
            loads[node] = sources, work
        elif node not in shared and not small:
            loads[node] = frozenset([node]), _MAX_RECOMPUTED_NODES  # it is not stored, so its users must be
    return recomputed


def _is_dear(node: Value) -> bool:
    """Whether a node costs more to compute than to load: it is not vectorised, or it draws random bits."""
    assert node.op is not None and node.op.primitive.c is not None
    return (node.op.primitive.c(node.op) or "").startswith(("LIBM", "POW", "threefry"))
