"""Matches a product or a convolution with what its kernel can do as it writes: an addition, or rounding to bfloat16."""

from collections.abc import Callable, Mapping, Sequence

from mpipar._base import dtypes
from mpipar._compiler.simplify import base
from mpipar._ir.graph import Node, Value
from mpipar._ir.primitive import Op
from mpipar._primitives.elementwise import add, cast


def with_epilogue(
    node: Node, uses: Mapping[Value, int], is_taken: Callable[[Op], bool], can_add: Callable[[Value, Op], bool]
) -> Sequence[Node] | None:
    """The region that ends in `node`. Its inputs are the two factors, and then the addend if there is one.

    Args:
        node: The last node of the region.
        uses: How often each value is used.
        is_taken: Whether the kernel computes a call.
        can_add: Whether it can add a value to the result of that call.
    """

    def product_behind(value: Value) -> Node | None:
        made = value.node
        return made if made and is_taken(made.op) and uses[value] == 1 and _same_scope(made, node) else None

    op = node.op
    if op.primitive is cast and (op.operands[0].dtype, op.type.dtype) == (dtypes.float32, dtypes.bfloat16):
        return [made, node] if (made := product_behind(node.inputs[0])) else None
    if op.primitive is add and op.type.dtype not in dtypes.HALVES:
        for product, addend in node.inputs, node.inputs[::-1]:
            made = product_behind(product)
            if made and product.type is op.type and can_add(addend, made.op) and _is_ready(addend, made):
                return [made, node]
    return [node] if is_taken(op) else None


def _same_scope(a: Node, b: Node) -> bool:
    return a.origin.scope == b.origin.scope


def _is_ready(addend: Value, product: Node) -> bool:
    """Whether the product need not wait for the addend, which would undo an overlap with communication."""
    source = base(addend).node
    return not addend.is_constant and (
        source is None or (source.serial < product.serial and not source.op.communicates)
    )
