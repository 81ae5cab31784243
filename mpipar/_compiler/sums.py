"""Finds the pending sums that are cheaper to reduce once than through each of the values that are linear in them."""

from collections import Counter
from collections.abc import Iterator, Sequence

from mpipar._base import dtypes
from mpipar._ir.graph import Node, Value
from mpipar._ir.primitive import Kind, Op
from mpipar._partition.route import cost

_PLAIN_KINDS = Kind.ELEMENTWISE, Kind.REDUCTION, Kind.CONTRACTION, Kind.PERMUTATION, Kind.RESHAPE
DEEPEST_LINEAR_CHAIN = 6


def shared_sums(nodes: Sequence[Node]) -> set[Value]:
    """The pending sums whose users would between them receive more than one all-reduce brings."""
    received: Counter[Value] = Counter()
    users: Counter[Value] = Counter()
    shared: set[Value] = set()
    chains = [(node.op, list(_linear_sources(node.inputs[0]))) for node in nodes if settles_in_place(node.op)]
    for op, chain in chains:
        received.update(dict.fromkeys(chain, cost(op.operands[0], op.type.layout)))
        users.update(chain)
    for _, chain in chains:
        savings = {x: received[x] - cost(x.type, x.type.layout.settled) for x in chain if users[x] > 1}
        if savings and savings[best := max(savings, key=savings.__getitem__)] > 0:
            shared.add(best)
    return shared


def settles_in_place(op: Op) -> bool:
    """Whether a call reduces a sum wholly, and leaves each rank all or part of its block."""
    if not op.communicates:
        return False
    source, target = op.operands[0], op.type.layout
    is_settling = bool(source.layout.real_pending) and not target.pending and target.grid is source.layout.grid
    return is_settling and source.layout.reduction == "sum" and not cost(source.laid_out(source.layout.settled), target)


def inherits_pending(value: Value) -> bool:
    """Whether its call starts no sum, and is given its operands as they are."""
    op = value.op
    if op is None or len(op.types) > 1 or not (op.kind in _PLAIN_KINDS or (op.is_view and op.leg is None)):
        return False
    if any(
        x.type is not type for x, type in zip(value.inputs, op.operands) if x.type.layout.pending or type.layout.pending
    ):
        return False
    if any(
        t.layout.pending and t.layout.with_pending(t.layout.pending) is not t.layout for t in (*op.operands, op.type)
    ):
        return False  # the blocks are not the standard ones, so the settled layout has others
    return {axis for type in op.operands for axis in type.layout.pending} == set(op.type.layout.pending)


def _linear_sources(value: Value) -> Iterator[Value]:
    """`value`, the one pending sum that it is made from, and so on. None of them would round the total more."""
    for _ in range(DEEPEST_LINEAR_CHAIN):
        yield value
        sources = {x for x in value.inputs if x.type.layout.pending}
        if len(sources) != 1 or not inherits_pending(value):
            return
        (source,) = sources
        if source.dtype != value.dtype and source.dtype in dtypes.HALVES:
            return
        value = source
