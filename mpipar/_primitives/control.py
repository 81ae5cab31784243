"""Control flow: primitives that hold partitioned graphs. The runtime runs them, and their gradients are custom."""

from collections.abc import Container
from typing import Any

from mpipar._ir.graph import Graph
from mpipar._ir.primitive import Kind, Op, Primitive


def _control(name: str, **fields: Any) -> Primitive:
    return Primitive(name, None, None, None, Kind.CONTROL, has_several_results=True, **fields)


def _without_unused_stacks(op: Op, used: Container[int]) -> tuple[Op, list[int]]:
    """A scan saves its carries for a backward pass that may never come."""
    (body,) = op.bodies
    kept = [at for at in range(len(op.types)) if at in used or at < max(op.params["carries"], 1)]
    params = op.params | {"bodies": (Graph(body.inputs, body.nodes, [body.outputs[at] for at in kept]),)}
    return Op(op.primitive, tuple(params.items()), op.operands, *(op.types[at] for at in kept)), kept


# Operands are `carries` values, then `sequences` that are walked along dim 0, then constants. The body takes the same,
# with one entry of each sequence, and gives new carries and entries to stack. It runs `length` times, in `reverse` too.
scan = _control("scan", prune=_without_unused_stacks)

# Operands are `carries` values, then constants. The body gives new carries, and runs while the last of them is true.
while_loop = _control("while")

# The first operand, a bool, chooses the first body if true and else the second. Both take the other operands.
cond = _control("cond")
