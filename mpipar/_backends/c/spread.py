"""Writes the C for `embed`, the transpose of a slice: zeros, and the operand put in through the view."""

from mpipar._backends.c.ctext import stored_type
from mpipar._backends.c.launch import Launch, SingleCall
from mpipar._backends.c.nest import Nest
from mpipar._compiler.program import Call
from mpipar._primitives.movement import embed, slice_


def _lower(call: Call, rank: int, threads: int) -> Launch | None:
    """None for the rare cases that are left to NumPy."""
    op = call.step.op
    assert slice_.view is not None
    if not call.inputs[0].size or (block := op.block(rank)) is None:
        return None
    (source,), (result,), (start,) = call.inputs, call.outputs, block.operand_starts
    part = block._replace(shape=source.shape, start=start, operand_starts=(block.start,))
    view = slice_.view(part, result.shape, result.strides, op.params["ranges"])
    nest, element = Nest(source.shape, [source.strides, view[1]], by_rows=False), stored_type(op.type.dtype)
    lines = [
        f"__builtin_memset(p[2], 0, {nest.number(result.buffer.nbytes)});",
        *nest.open(shared=False),
        f"const {element} *restrict from = ({element} *)p[1] + {nest.start(0)};",
        f"{element} *restrict to = ({element} *)p[2] + {nest.number(view[0])} + {nest.start(1)};",
        f"for (i64 j = 0; j < length; j++) to[{nest.at(1)}] = from[{nest.at(0)}];",
        "}",
    ]
    return Launch("\n".join(lines), [source, result], nest.numbers)


SPREAD = SingleCall((embed,), _lower)
