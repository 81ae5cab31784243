"""Writes the C that puts operands into slices of a result: `embed`, `replace`, `concatenate` and `assemble`."""

import itertools
from collections.abc import Mapping, Sequence

from mpipar._backends.c.ctext import converted, stored_type
from mpipar._backends.c.epilogue import with_addend
from mpipar._backends.c.launch import KernelPattern, Launch, SingleCall, shares
from mpipar._backends.c.library import Fixed
from mpipar._backends.c.loops import copy_launch, zero_launch
from mpipar._backends.c.matrices import Extent, merge
from mpipar._backends.c.nest import Nest
from mpipar._backends.c.pieced import sliced
from mpipar._base import dtypes
from mpipar._compiler.order import loop_order, order_of
from mpipar._compiler.program import Call, View
from mpipar._compiler.target import ResultOrder
from mpipar._ir.graph import Node, Value
from mpipar._ir.primitive import Op
from mpipar._primitives.movement import concatenate, embed, overlap, replace
from mpipar._primitives.pieces import assemble, local_pieces


class SliceUpdate(KernelPattern):
    """Sets or adds to a slice of zeros or of its last input. Where that input dies, only the slice is touched."""

    overwritable = (1,)
    result_order = ResultOrder.ANY

    def match(self, node: Node, uses: Mapping[Value, int]) -> Sequence[Node] | None:
        """`replace`, `embed`, or `earlier + embed`."""

        def can_add(addend: Value, op: Op) -> bool:
            return op.primitive is embed and addend.type is op.type and addend.dtype != dtypes.bool_

        return with_addend(node, uses, lambda op: op.primitive in (embed, replace), can_add)

    def lower(self, call: Call, rank: int, threads: int) -> Launch | None:
        """First what the slice goes into, and then the slice."""
        (source, *base), (result,), block = call.inputs, call.outputs, call.step.op.block(rank)
        assert block is not None
        first = copy_launch(base[0], result, threads) if base else zero_launch(result, threads)
        source, target = map(sliced, (source, result), overlap(block, source.shape))
        if not source.size:
            return first
        nest = Nest(source.shape, [source.strides, target.strides], False, loop_order(source.shape, [target]))
        element, value, cell = stored_type(result.dtype), f"from[{nest.at(0)}]", f"to[{nest.at(1)}]"
        if len(call.step.nodes) > 1:
            value = converted("to", result.dtype, " + ".join(converted("from", result.dtype, x) for x in (cell, value)))
        lines = [
            *nest.open(),
            f"const {element} *restrict from = ({element} *)p[1] + {nest.start(0)};",
            f"{element} *restrict to = ({element} *)p[2] + {nest.start(1)};",
            f"for (i64 j = 0; j < length; j++) {cell} = {value};",
            "}",
        ]
        return Launch("\n".join(lines), [source, target], nest.numbers, shares(source.size, threads), first=first)


def _copies(call: Call, rank: int) -> list[tuple[View, View]]:
    """Each piece, and where it goes."""
    (result,), block = call.outputs, call.step.op.block(rank)
    assert block is not None
    if block.op.primitive is assemble:
        found = local_pieces(block, [view.shape for view in call.inputs])
        return [(sliced(call.inputs[at], source), sliced(result, target)) for at, source, target in found]
    axis = block.op.params["axis"]
    starts = itertools.accumulate((view.shape[axis] for view in call.inputs), initial=0)
    return [
        (x, result._replace(offset=result.offset + at * result.strides[axis])) for x, at in zip(call.inputs, starts)
    ]


def _concatenation(call: Call, rank: int, threads: int) -> Launch:
    """One kernel for any number of pieces, whose numbers are as `pieces.c` reads them."""
    (result,), copies = call.outputs, _copies(call, rank)
    order, numbers = order_of(result), [result.dtype.itemsize, len(copies)]
    for piece, place in copies:
        extents = merge([Extent(piece.shape[dim], (piece.strides[dim], place.strides[dim])) for dim in order])
        extents = [Extent(1, (0, 0))] * (2 - len(extents)) + extents
        numbers += [place.offset - result.offset, len(extents), *(n for x in extents for n in (x.size, *x.strides))]
    pieces = [piece for piece, _ in copies]
    first = zero_launch(result, threads) if sum(piece.size for piece in pieces) < result.size else None
    kernel = Fixed("pieces.c", "concatenate")
    return Launch(kernel, [result, *pieces], numbers, shares(result.size, threads), first=first)


CONCATENATION = SingleCall((concatenate, assemble), _concatenation, ResultOrder.ANY)
