"""Chooses the order in which a tensor's dims lie in memory, and in which a fused loop goes over them.

An order lists dims, outermost first. Orders flow forward: a loop follows its operands, and its results follow the loop.
Wishes flow backward, from the users that would otherwise need a copy.
"""

import itertools
import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mpipar._compiler.fuse import has_rows
from mpipar._compiler.program import View, new_view
from mpipar._compiler.steps import Step
from mpipar._compiler.target import ResultOrder
from mpipar._ir.graph import Graph, Node, Value
from mpipar._ir.primitive import Kind
from mpipar._sharding.layout import Shape, largest_block

_SHORTEST_ROW = 8
"""A shorter dim fills no vector, so a loop does not make it innermost in place of a longer one."""


class Wish(NamedTuple):
    """An order that spares a user a copy. So does any other in which the dims of each run follow each other."""

    order: Shape
    runs: tuple[Shape, ...]

    def allows(self, order: Shape, shape: Shape) -> bool:
        """Whether `order` is as good, for a block of this shape."""
        places = {dim: at for at, dim in enumerate(_long(order, shape))}
        pairs = (pair for run in self.runs for pair in itertools.pairwise(_long(run, shape)))
        return all(places[outer] + 1 == places[inner] for outer, inner in pairs)


def _exactly(order: Iterable[int]) -> Wish:
    return Wish(dims := tuple(order), (dims,))


def _long(dims: Iterable[int], shape: Shape) -> list[int]:
    return [dim for dim in dims if shape[dim] > 1]


def _innermost(order: Iterable[int], shape: Shape) -> int | None:
    return next(reversed(_long(order, shape)), None)


def order_of(view: View) -> Shape:
    """The order of a view's dims. Those of size 1 keep their places."""
    dims = range(len(view.shape))
    by_stride = iter(sorted(_long(dims, view.shape), key=lambda dim: -abs(view.strides[dim])))
    return tuple(next(by_stride) if view.shape[dim] > 1 else dim for dim in dims)


def loop_order(shape: Shape, views: Sequence[View], by_rows: bool = False) -> Shape:
    """The order in which to go over `shape` so that most bytes of `views` are contiguous. The first wins a tie."""
    dims = tuple(range(len(shape)))
    if len(long := _long(dims, shape)) < 2:
        return dims
    votes: Counter[int | None] = Counter()
    orders: dict[int | None, Shape] = {}
    for view in views:
        if view.shape == shape:
            order = order_of(view)
            inner = _long(order, shape)[-1]
            is_fit = order[-1] == dims[-1] if by_rows else shape[inner] >= min(_SHORTEST_ROW, shape[long[-1]])
            votes[inner] += view.dtype.itemsize
            orders.setdefault(inner, order if is_fit else dims)
    return orders[votes.most_common(1)[0][0]] if votes else dims


class Orders:
    """The wishes of a graph, which are the same on every rank, and the orders that follow from them on one."""

    def __init__(self, graph: Graph, steps: Iterable[Step]) -> None:
        self._wishes: dict[Value, Wish] = {x: _exactly(range(x.type.ndim)) for x in graph.outputs}
        ending = {step.nodes[-1]: step for step in steps if not step.legs}
        for node in reversed(graph.nodes):
            if node.op.communicates or node.op.kind is Kind.CONTROL:
                for x in node.inputs:
                    self._ask(x, _exactly(range(x.type.ndim)))
            elif node in ending:
                self._ask_for_inputs(ending[node])
            elif node.op.is_view and (wish := _through_view(node, self._wishes.get(node.results[0]))):
                self._ask(node.inputs[0], wish)

    def _ask(self, value: Value, wish: Wish) -> None:
        """The wish that rules out most stands."""
        held = self._wishes.get(value)
        if held is None or _joints(wish) > _joints(held):
            self._wishes[value] = wish

    def _ask_for_inputs(self, step: Step) -> None:
        if step.pattern is not None and any(x.type.ndim > 2 for x in step.inputs):
            inputs, outputs = ([*map(_largest_view, values)] for values in (step.inputs, step.outputs))
            for position, order in step.pattern.memory_orders(step.nodes, inputs, outputs).items():
                self._ask(step.inputs[position], _exactly(order))
        elif step.domain is not None and not has_rows(step):
            # This binds no one, but a kernel that is free to choose can save the loop from transposing.
            wished = {self._wishes[x].order for x in step.outputs if x in self._wishes and x.shape == step.domain.shape}
            for x in step.inputs if len(wished) == 1 else ():
                if x.shape == step.domain.shape:
                    self._ask(x, Wish(min(wished), ()))

    def of_results(self, step: Step, inputs: Sequence[View], rank: int) -> list[Shape | None]:
        """The order of each result of a step that reads `inputs`, or None for row-major."""
        if step.domain is not None:
            return [*self._of_loop(step, step.domain.local_shape(rank), inputs, rank)]
        if step.pattern is None:
            return [None] * len(step.outputs)
        if step.pattern.result_order is ResultOrder.FIXED:
            return [*map(step.pattern.result_orders(step.nodes).get, range(len(step.outputs)))]
        addends = [view for at, view in enumerate(inputs) if at in step.pattern.overwritable]
        if step.pattern.result_order is ResultOrder.MATRICES:
            return [self._of_matrices(x, x.type.local_shape(rank), addends) for x in step.outputs]
        wishes, followed = map(self._wishes.get, step.outputs), order_of(max(addends or inputs, key=lambda x: x.size))
        return [wish.order if wish and not addends and _joints(wish) else followed for wish in wishes]

    def _of_loop(self, step: Step, shape: Shape, inputs: Sequence[View], rank: int) -> Iterable[Shape]:
        wishes = [self._wishes.get(x) for x in step.outputs]
        has_lead = any(view.shape == shape for view in inputs)
        wished = [
            new_view(x.type.local_shape(rank), x.dtype, wish.order)
            for x, wish in zip(step.outputs, wishes)
            if wish and (not has_lead or _joints(wish) >= len(_long(wish.order, shape)) - 1)
        ]
        order = loop_order(shape, [*inputs, *wished], has_rows(step))
        for x, wish in zip(step.outputs, wishes):
            yield order if wish is None or wish.allows(order, x.type.local_shape(rank)) else wish.order

    def _of_matrices(self, value: Value, shape: Shape, addends: Sequence[View]) -> Shape | None:
        """A kernel writes matrices, by rows or by columns, and along the same dim as it reads an addend."""
        dims, wish = range(len(shape)), self._wishes.get(value)
        followed = next((order_of(view) for view in addends if view.shape == shape), None)
        choices = [_innermost(followed or dims, shape)] if addends else [_innermost(dims, shape), *dims[-2:]]
        return wish.order if wish and _innermost(wish.order, shape) in choices else followed


def _joints(wish: Wish) -> int:
    return sum(len(run) - 1 for run in wish.runs)


def _largest_view(value: Value) -> View:
    return new_view(largest_block(value.shape, value.type.layout), value.dtype)


def _through_view(node: Node, wish: Wish | None) -> Wish | None:
    """What a view wishes of its operand, given the wish for its result."""
    if node.op.kind is Kind.RESHAPE:
        return _through_reshape(node.inputs[0].shape, node.op.type.shape, wish)
    if wish is None or node.op.kind is not Kind.PERMUTATION:
        return None
    order, *runs = (tuple(node.op.params["axes"][dim] for dim in dims) for dims in (wish.order, *wish.runs))
    return Wish(order, tuple(runs))


def _through_reshape(old: Shape, new: Shape, wish: Wish | None) -> Wish | None:
    """Dims that are merged must follow each other, and each dim of the result stands for the run that it is from."""
    if 0 in old:
        return None
    old_ends, new_ends = ([*itertools.accumulate(shape, operator.mul)] for shape in (old, new))
    shared = sorted(set(old_ends) & set(new_ends))

    def group(end: int) -> int:
        return sum(boundary < end for boundary in shared)

    groups = [
        tuple(dim for dim in _long(range(len(old)), old) if group(old_ends[dim]) == at) for at in range(len(shared))
    ]
    units = tuple(dim for dim, size in enumerate(old) if size == 1)

    def source(dims: Shape) -> Shape:
        return sum((groups[at] for at in dict.fromkeys(group(new_ends[dim]) for dim in _long(dims, new))), ())

    merged = tuple(run for run in groups if len(run) > 1)
    if wish is None:
        return Wish(tuple(range(len(old))), merged) if merged else None
    runs = [run for run in map(source, wish.runs) if len(run) > 1]
    return Wish(units + source(wish.order), (*runs, *(run for run in merged if not any(run[0] in x for x in runs))))
