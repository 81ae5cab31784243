"""Matches a call with what its kernel can do as it writes: an addition, rounding to bfloat16, and an activation."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from mpipar._backends.c.ctext import computed, converted, has_expression, stored_type, value_type
from mpipar._backends.c.launch import Launch
from mpipar._base import dtypes
from mpipar._compiler.simplify import base
from mpipar._compiler.steps import Step
from mpipar._ir.graph import Node, Value
from mpipar._ir.primitive import Kind, Op
from mpipar._primitives.elementwise import add, cast, divide, multiply, negative, subtract

Uses = Mapping[Value, int]

_LONGEST_ACTIVATION = 16
_SCALINGS = add, cast, divide, multiply, negative, subtract
"""These alone are no activation. They cost nothing in the loop that reads their result."""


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


def with_activation(node: Node, uses: Uses, match: Callable[[Node], Sequence[Node] | None]) -> Sequence[Node] | None:
    """A region of `match`, and an element-wise function of its result alone that ends in `node`.

    There is none if anything else, such as the backward pass, needs a value from before `node`.
    """
    region: list[Node] = []
    chain: dict[Node, None] = {}

    def take(user: Node | None, depth: int) -> bool:
        """Put a node into the region or the chain, after those that it reads."""
        if user is None or user.origin.scope != node.origin.scope or depth + len(chain) > _LONGEST_ACTIVATION:
            return False
        if depth and not region:
            region.extend(match(user) or ())
        if user in chain or region[-1:] == [user]:
            return True
        is_taken = _is_plain(user) and all(take(x.node, depth + 1) for x in user.inputs if not x.is_constant)
        chain[user] = None
        return is_taken

    if not take(node, 0) or region[-1].op.type is not node.op.type or all(x.op.primitive in _SCALINGS for x in chain):
        return None
    read = Counter(x for user in chain for x in user.inputs if not x.is_constant)
    return [*region, *chain] if all(uses[x] == count for x, count in read.items()) else None


def activation_launch(step: Step) -> Launch | None:
    """The kernel that applies a product's activation to a block, in place, if it has one."""
    has_epilogue = len(step.inputs) > 2 or step.op.type.dtype != step.outputs[0].dtype
    source, *values = (node.results[0] for node in step.nodes[has_epilogue:])
    if not values:
        return None
    names, element = {value: f"v{index}" for index, value in enumerate([source, *values])}, stored_type(source.dtype)
    lines = [
        "for (i64 i = 0, columns = n[1]; i < n[0]; i++) {",
        f"{element} *row = ({element} *)p[0] + i * n[2];",
        "#pragma omp simd",
        "for (i64 j = 0; j < columns; j++) {",
        f"const {value_type(source.dtype)} v0 = {converted('from', source.dtype, 'row[j]')};",
        *(computed(value, names) for value in values),
        f"row[j] = {converted('to', source.dtype, names[values[-1]])};",
        "}",
        "}",
    ]
    return Launch("\n".join(lines), [], [], parts=0)


def _is_plain(node: Node) -> bool:
    """Whether it works on each element of operands that are like its result, or constants."""
    op = node.op
    if op.kind is not Kind.ELEMENTWISE or not has_expression(op):
        return False
    given = [
        x.type is type and x.shape == op.type.shape for x, type in zip(node.inputs, op.operands) if not x.is_constant
    ]
    return bool(given) and all(given)


def _only_for(user: Node, value: Value, uses: Uses) -> Node | None:
    """The node that makes a value, if nothing else uses that."""
    made = value.node
    return made if made and uses[value] == 1 and made.origin.scope == user.origin.scope else None


def _is_ready(addend: Value, made: Node) -> bool:
    """Whether the kernel need not wait for the addend, which would undo an overlap with communication."""
    source = base(addend).node
    return not addend.is_constant and (source is None or (source.serial < made.serial and not source.op.communicates))
