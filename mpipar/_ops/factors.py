"""Finds out which dims of an operator's operands must be cut alike, from the rules of the primitives that it calls."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mpipar._base.errors import ShapeError, TraceError
from mpipar._ir.graph import Value, ancestry
from mpipar._ir.primitive import Kind
from mpipar._ir.structural import reshard
from mpipar._partition.strategy import Signature
from mpipar._primitives.movement import concatenate
from mpipar._sharding.layout import Shape, TensorType, replicated
from mpipar._sharding.rule import Factor, Factors, all_but
from mpipar._tensor.tensor import Tensor, read, wrap
from mpipar._transforms.tracing import Trace
from mpipar._transforms.trees import flatten

Dim = tuple[Value, int]


def declared(spelling: str, shapes: tuple[Shape, ...]) -> Signature:
    """The signature that is spelled like `"mk,kn->mn"`. Its grid has the letters in the order in which they come."""
    operands, results = (tuple(map(tuple, side.split(","))) for side in re.sub(r"\s", "", spelling).split("->"))
    if list(map(len, operands)) != list(map(len, shapes)):
        raise ShapeError(f"the factors {spelling!r} need a letter for each dim of the operands {list(shapes)}")
    return Signature(shapes, operands, results, tuple(dict.fromkeys(sum(operands, ()))))


def derived(call: Callable[[list[Tensor]], Any], types: Sequence[TensorType]) -> Signature:
    """The signature of `call(operands)`, found by tracing it on whole operands without data."""
    shapes = tuple(t.shape for t in types)
    try:
        operands, finals, results = _traced(call, types)
    except TraceError:
        return _of_shapes(shapes)
    classes = _Classes(operands)
    for node in ancestry(finals + results, lambda value: value.inputs):
        for first, *others in _linked(node):
            for other in others:
                classes.join(first, other)
    for operand, final in zip(operands, finals):  # state that the operator writes
        for dim in range(operand.type.ndim):
            classes.join((operand, dim), (final, dim))
    inputs, outputs = [classes.factors(x) for x in operands], tuple(map(classes.factors, results))
    if len(inputs) > 1:  # a dim of size 1 that is linked to nothing is broadcast, and so is needed whole
        uses = Counter(factor for factors in (*inputs, *outputs) for factor in factors)
        inputs = [
            tuple(None if size == 1 and uses[factor] == 1 else factor for factor, size in zip(factors, shape))
            for factors, shape in zip(inputs, shapes)
        ]
    return Signature(shapes, tuple(inputs), outputs, _ordered(inputs, outputs[0] if outputs else ()))


def _of_shapes(shapes: tuple[Shape, ...]) -> Signature:
    """For a call that needs data, such as `x[mask]`: operands of one shape are cut alike, and results are unknown."""
    operands = tuple(tuple((shapes.index(shape), dim) for dim in range(len(shape))) for shape in shapes)
    return Signature(shapes, operands, (), _ordered(operands, ()))


def _traced(
    call: Callable[[list[Tensor]], Any], types: Sequence[TensorType]
) -> tuple[list[Value], list[Value], list[Value]]:
    """The operands before and after the call, and its results."""
    probe = Trace(None)
    probe.transcript = None  # as in a dry run: arrays keep no data here, so they cannot be constants of a graph
    operands = [probe.placeholder(t.laid_out(replicated(probe.grid, t.ndim))) for t in types]
    tensors, returned = list(map(wrap, operands)), list[Any]()
    with probe.recording(stage=None, taping=False):
        flatten(call(tensors), returned)
        return operands, list(map(read, tensors)), [read(x) for x in returned if isinstance(x, Tensor)]


def _linked(node: Value) -> Iterator[list[Dim]]:
    """The groups of dims that share a factor in the call that made `node`."""
    if node.op is None:
        return
    primitive, inputs = node.op.primitive, node.inputs
    if primitive is concatenate:  # pieces that are joined are cut alike on the seam too
        named = [all_but(node.type.ndim)] * (len(inputs) + 1)
    elif node.op.kind is Kind.IDENTITY or primitive is reshard:
        inputs, named = inputs[node.index :][:1], [all_but(node.type.ndim)] * 2
    elif primitive.rule is None:
        return
    else:
        rule = primitive.rule(*node.op.operands, **node.op.params)
        named = [*rule.operands, rule.results[node.index].factors]
    groups: dict[Factor, list[Dim]] = {}
    for value, factors in zip((*inputs, node), named):
        for dim, factor in enumerate(factors):
            if factor is not None:
                groups.setdefault(factor, []).append((value, dim))
    yield from groups.values()


class _Classes:
    """Dims that are cut alike. Two dims of one operand never are."""

    def __init__(self, operands: Sequence[Value]) -> None:
        self._parent: dict[Dim, Dim] = {}
        self._members = {(x, dim): {index: dim} for index, x in enumerate(operands) for dim in range(x.type.ndim)}

    def _root(self, dim: Dim) -> Dim:
        while dim in self._parent:
            dim = self._parent[dim]
        return dim

    def join(self, a: Dim, b: Dim) -> None:
        a, b = self._root(a), self._root(b)
        mine, theirs = self._members.get(a, {}), self._members.get(b, {})
        if a != b and mine.keys().isdisjoint(theirs):
            self._parent[b], self._members[a] = a, mine | theirs

    def factors(self, value: Value) -> Factors:
        """Each class is named by its first operand and dim, and is None if it has no operand."""
        members = (self._members.get(self._root((value, dim)), {}) for dim in range(value.type.ndim))
        return tuple(min(found.items(), default=None) for found in members)


def _ordered(operands: Sequence[Factors], result: Factors) -> tuple[Factor, ...]:
    """The order of an operand that has all the factors, or else of the result.

    The factors that the result lacks follow those of the first operand, which gives batch, m, k, n for a product.
    """
    present = [[factor for factor in factors if factor is not None] for factors in operands]
    every = list(dict.fromkeys(factor for factors in present for factor in factors))
    for factors in present:
        if len(factors) == len(every):
            return tuple(factors)
    kept = [factor for factor in dict.fromkeys(result) if factor is not None]
    place = max((index + 1 for index, factor in enumerate(kept) if factor in present[0]), default=0) if kept else 0
    return (*kept[:place], *(factor for factor in every if factor not in kept), *kept[place:])
