"""Checks a graph's invariants. The tests turn this on for the graph after every pass."""

from collections.abc import Iterator

from mpipar._ir.graph import Graph, Value
from mpipar._ir.primitive import Op
from mpipar._ir.printer import graph_text
from mpipar._sharding.layout import TensorType

is_on = False


def after(name: str, graph: Graph) -> Graph:
    """`graph`, which the pass called `name` has made, verified if that is on."""
    if is_on and (problem := next(problems(graph), None)):
        raise AssertionError(f"after {name}, {problem}:\n{graph_text(graph)}")
    return graph


def problems(graph: Graph) -> Iterator[str]:
    """Each broken invariant."""
    defined = set(graph.inputs)

    def is_known(value: Value) -> bool:
        return value in defined or (value.node is None and value.data is not None)

    for node in graph.nodes:
        name = f"{node.op.name} at {node.origin.where}"
        if not all(map(is_known, node.inputs)):
            yield f"{name} uses a value before it is made"
        if not defined.isdisjoint(node.results):
            yield f"{name} makes a value that exists already"
        if any(value.node is not node or value.index != index for index, value in enumerate(node.results)):
            yield f"the results of {name} do not point back to it"
        if isinstance(node.op, Op):
            if tuple(value.type for value in node.results) != node.op.types:
                yield f"the results of {name} do not have the types of its Op"
            if len(node.inputs) != len(node.op.operands) or not all(map(_fits, node.inputs, node.op.operands)):
                yield f"the operands of {name} do not have the blocks that its Op needs"
        for body in node.op.params.get("bodies", ()):
            yield from problems(body)
        defined.update(node.results)
    if not all(map(is_known, graph.outputs)):
        yield "an output is never made"


def _fits(value: Value, wanted: TensorType) -> bool:
    """Whether each rank that needs a block of `wanted` holds just that block of `value`."""
    held = value.type
    if held is wanted or value.is_constant or (held.shape, held.dtype) != (wanted.shape, wanted.dtype):
        return (held.shape, held.dtype) == (wanted.shape, wanted.dtype)
    return not held.size or all(held.box(rank) == wanted.box(rank) for rank in wanted.layout.grid.ranks)
