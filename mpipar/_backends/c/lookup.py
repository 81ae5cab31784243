"""Writes the C for gather and scatter."""

from mpipar._backends.c.ctext import stored_type
from mpipar._backends.c.launch import Launch, SingleCall, shares
from mpipar._backends.c.nest import Nest
from mpipar._base import dtypes
from mpipar._compiler.program import Call
from mpipar._primitives.indexing import gather, scatter, sums_in_float64


def _lower(call: Call, rank: int, threads: int) -> Launch | None:
    """None for the rare cases that are left to NumPy."""
    op = call.step.op
    gathers = op.primitive is gather
    if not gathers and (op.params["kind"] != "sum" or op.type.dtype in dtypes.HALVES):
        return None
    (data, index), (result,), block, axis = call.inputs, call.outputs, op.block(rank), op.params["axis"]
    table, picked = (data, result) if gathers else (result, data)
    if not picked.size or block is None:
        return None
    ndim = len(picked.shape)
    table_strides = tuple(0 if dim == axis else step for dim, step in enumerate(table.broadcast_strides(ndim)))
    nest = Nest(picked.shape, [table_strides, index.broadcast_strides(ndim), picked.broadcast_strides(ndim)], False)
    element, first = stored_type(op.type.dtype), (block.operand_starts[0] if gathers else block.start)[axis]
    cell = f"table[row * stride + {nest.at(0)}]"
    sums = min(table.size, picked.size) if not gathers and sums_in_float64(block, picked.shape) else 0
    if sums >= 2**32:
        return None
    value = f"picked[{nest.at(2)}]"
    if gathers:
        statement = f"{value} = (u64)row < rows ? {cell} : 0;"
    elif sums:
        statement = f"if ((u64)row < rows) *accumulator_of(&{cell}, sums, &used) += {value};"
    else:
        statement = f"if ((u64)row < rows) {cell} += {value};"
    lines = [
        "accumulator *sums = (accumulator *)p[0];\nu32 used = 0;" if sums else "",
        "" if gathers else f"__builtin_memset(p[1], 0, {nest.number(table.buffer.nbytes)});",
        f"const i64 first = {nest.number(first)}, stride = {nest.number(table.strides[axis])};",
        f"const u64 rows = {nest.number(table.shape[axis])};",
        *nest.open(shared=gathers),
        f"{element} *restrict table = ({element} *)p[1] + {nest.start(0)};",
        f"const i64 *index = (i64 *)p[2] + {nest.start(1)};",
        f"{element} *restrict picked = ({element} *)p[3] + {nest.start(2)};",
        "for (i64 j = 0; j < length; j++) {",
        f"const i64 row = index[{nest.at(1)}] - first;",
        statement,
        "}",
        "}",
        "for (u32 i = 0; i < used; i++) *sums[i].element = sums[i].total;" if sums else "",
    ]
    parts = shares(picked.size, threads) if gathers else 1
    return Launch("\n".join(lines), [table, index, picked], nest.numbers, parts, scratch_bytes=16 * sums)


LOOKUP = SingleCall((gather, scatter), _lower)
