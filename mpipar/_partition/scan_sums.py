"""Takes running sums of products out of a scan's partitioned body.

A weight's gradient gets the product of a few rows on each step, and adding that up costs a pass over the whole weight.
One product of the stacked factors, after the loop, does the same arithmetic at the speed of a large product.
"""

from collections.abc import Mapping, Sequence

from mpipar._base import dtypes
from mpipar._ir.graph import Graph, Value
from mpipar._ir.primitive import Op
from mpipar._ir.structural import reshard
from mpipar._partition.calls import emit
from mpipar._primitives.contraction import dot
from mpipar._primitives.elementwise import add, cast
from mpipar._primitives.movement import embed, reshape, transpose
from mpipar._sharding.layout import TensorType, make_layout

_LINEAR = add, cast, embed, reshape, reshard, transpose


def stacked_type(entry: TensorType, length: int) -> TensorType:
    """The type in which a scan gives what its body gives on each step."""
    layout = entry.layout
    return TensorType((length, *entry.shape), entry.dtype, make_layout(layout.grid, ((), *layout.dims), layout.pending))


def factors_of_sum(body: Graph, carry: int, stacked: Sequence[Value]) -> list[Value] | None:
    """The factors of the products that a step adds to a running sum, if they are better multiplied after the loop.

    That is so if those which are not `stacked` anyway take no more memory, for each step, than the sum does.
    """
    total = body.outputs[carry]
    if not total.op or total.op.primitive is not add or total.inputs[0] is not body.inputs[carry]:
        return None
    factors: list[Value] = []
    terms, room = [total.inputs[1]], 0
    while terms:
        term = terms.pop()
        if term.op is None or term.dtype in dtypes.HALVES:
            return None
        if term.op.primitive is dot:
            factors += term.inputs
            room += term.type.block_bytes
        elif term.op.primitive in _LINEAR:
            terms += term.inputs
        else:
            return None
    return factors if sum(x.type.block_bytes for x in set(factors).difference(stacked)) <= room else None


def sum_after_loop(total: Value, first: Value, stacks: Mapping[Value, Value]) -> Value:
    """The last value of the body's running sum `total`, from its `first` and the stack of each of its factors."""

    def over_steps(term: Value) -> Value:
        op = term.op
        if op.primitive is not dot:
            return emit(op, tuple(map(over_steps, term.inputs)), term.node.origin.why if term.node else "")[0]
        factors, left, right = tuple(stacks[x] for x in term.inputs), op.params["left"], op.params["right"]
        step = max(left + right, default=0) + 1
        params = op.params | {"left": (step, *left), "right": (step, *right)}
        types = tuple(stacked_type(type, factors[0].shape[0]) for type in op.operands)
        return emit(Op(dot, tuple(params.items()), types, op.type), factors)[0]

    return emit(total.op, (first, over_steps(total.inputs[1])))[0]
