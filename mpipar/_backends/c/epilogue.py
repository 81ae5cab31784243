"""Matches a call with what its kernel can do as it writes: an addition, or rounding to bfloat16."""

from collections.abc import Callable, Mapping, Sequence

from mpipar._base import dtypes
from mpipar._compiler.simplify import base
from mpipar._ir.graph import Node, Value
from mpipar._ir.primitive import Op
from mpipar._primitives.elementwise import add, cast

Uses = Mapping[Value, int]


def with_addend(
    node: Node, uses: Uses, is_taken: Callable[[Op], bool], can_add: Callable[[Value, Op], bool]
) -> Sequence[Node] | None:
    """The region that ends in `node`: a call that `is_taken`, and perhaps an addition, whose addend is the last input.

    `can_add` says whether the kernel can add a value to the result of that call.
    """
    if node.op.primitive is add:
        for term, addend in node.inputs, node.inputs[::-1]:
            made = _only_for(node, term, uses)
            fits = made and is_taken(made.op) and term.type is node.op.type and can_add(addend, made.op)
            if made and fits and _is_ready(addend, made):
                return [made, node]
    return [node] if is_taken(node.op) else None


def with_epilogue(
    node: Node, uses: Uses, is_taken: Callable[[Op], bool], can_add: Callable[[Value, Op], bool]
) -> Sequence[Node] | None:
    """As `with_addend`, for the kernels that sum in registers. They add to no half precision, but can round to it."""
    op = node.op
    if op.primitive is cast and (op.operands[0].dtype, op.type.dtype) == (dtypes.float32, dtypes.bfloat16):
        made = _only_for(node, node.inputs[0], uses)
        return [made, node] if made and is_taken(made.op) else None
    return with_addend(node, uses, is_taken, lambda x, op: x.dtype not in dtypes.HALVES and can_add(x, op))


def _only_for(user: Node, value: Value, uses: Uses) -> Node | None:
    """The node that makes a value, if nothing else uses that."""
    made = value.node
    return made if made and uses[value] == 1 and made.origin.scope == user.origin.scope else None


def _is_ready(addend: Value, made: Node) -> bool:
    """Whether the kernel need not wait for the addend, which would undo an overlap with communication."""
    source = base(addend).node
    return not addend.is_constant and (source is None or (source.serial < made.serial and not source.op.communicates))
