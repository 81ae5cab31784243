"""Writes the C for gather, scatter and put."""

from collections.abc import Mapping, Sequence

from mpipar._backends.c.ctext import literal, stored_type
from mpipar._backends.c.epilogue import with_addend
from mpipar._backends.c.launch import KernelPattern, Launch, shares
from mpipar._backends.c.loops import copy_launch, zero_launch
from mpipar._backends.c.nest import Nest
from mpipar._base import dtypes
from mpipar._compiler.program import Call, View
from mpipar._ir.graph import Node, Value
from mpipar._ir.primitive import Op
from mpipar._primitives.indexing import gather, put, scatter, sums_in_float64


class Lookup(KernelPattern):
    """Reads or writes the entries of a table. Where the table that is written to dies, only those are touched."""

    overwritable = (2,)

    def match(self, node: Node, uses: Mapping[Value, int]) -> Sequence[Node] | None:
        """One of the three, or `earlier + scatter`."""

        def can_add(addend: Value, op: Op) -> bool:
            return op.primitive is scatter and op.params["kind"] == "sum" and addend.type is op.type and _has_kernel(op)

        return with_addend(node, uses, lambda op: op.primitive in (gather, scatter, put), can_add)

    def lower(self, call: Call, rank: int, threads: int) -> Launch | None:
        """None for the rare cases that are left to NumPy."""
        op, block = call.step.op, call.step.op.block(rank)
        (data, index, *base), (result,), axis = call.inputs, call.outputs, op.params["axis"]
        if block is None or not _has_kernel(op):
            return None
        if op.primitive is gather:
            launch = _launch([data, index, result], axis, block.operand_starts[0][axis], _READ)
            return launch._replace(parts=shares(result.size, threads))
        if op.params.get("kind") in _EXTREMES:
            launch = _launch([result, index, data], axis, block.start[axis], _EXTREMES[op.params["kind"]])
            first = _fill_launch(result, dtypes.extreme(result.dtype, highest=op.params["kind"] == "min"))
            return launch._replace(first=first) if data.size else first
        first = copy_launch(base[0], result, threads) if base else zero_launch(result, threads)
        if not data.size:
            return first
        if op.primitive is put:
            after = len(data.shape) - axis - 1
            index = index._replace(shape=index.shape + (1,) * after, strides=index.strides + (0,) * after)
        views, start = [result, index, data], block.start[axis]
        if op.primitive is put or not sums_in_float64(op, result.shape, data.shape):
            return _launch(views, axis, start, _SET if op.primitive is put else _ADD)._replace(first=first)
        has_accumulators = result.dtype == dtypes.float32 and min(result.size, data.size) < 2**32
        return _long_sums(views, axis, start)._replace(first=first) if has_accumulators else None


_READ = "{value} = (u64)row < rows ? {cell} : 0;"
_SET = "if ((u64)row < rows) {cell} = {value};"
_ADD = "if ((u64)row < rows) {cell} += {value};"
_EXTREMES = {kind: f"if ((u64)row < rows) {{cell}} = {kind.upper()}({{cell}}, {{value}});" for kind in ("max", "min")}
_ADD_IN_DOUBLE = "if ((u64)row < rows) *totals_of(&sums, &{cell}) += {value};"
_ADD_LINE_IN_DOUBLE = """if ((u64)row >= rows) break;
double *totals = totals_of(&sums, &{cell});
for (; j < length; j++) totals[j] += {value};"""


def _has_kernel(op: Op) -> bool:
    return op.primitive is not scatter or op.type.dtype not in dtypes.HALVES


def _fill_launch(target: View, number: object) -> Launch:
    body = f"for (i64 j = 0; j < n[0]; j++) (({stored_type(target.dtype)} *)p[1])[j] = {literal(number, target.dtype)};"
    return Launch(body, [target], [target.size])


def _long_sums(views: list[View], axis: int, first_row: int) -> Launch:
    """Adds in double. Where one index stands for a whole last dim, as in an embedding, so does one accumulator."""
    table, index, updates = views
    last = len(table.shape) - 1
    by_lines = axis < last and table.shape[last] > 1 and not index.broadcast_strides(last + 1)[last]
    launch = _launch(views, axis, first_row, _ADD_LINE_IN_DOUBLE if by_lines else _ADD_IN_DOUBLE, by_lines)
    width, at = table.shape[-1] if by_lines else 1, len(launch.numbers)
    lines = min(table.size, updates.size) // width
    shape = f"n[{at + 1}], {table.strides[-1]}" if by_lines else "1, 0"
    head = f"accumulators sums = {{(float **)p[0], (double *)p[0] + n[{at}], {shape}}};"
    body, numbers = f"{head}\n{launch.body}\nstore_totals(&sums);", [*launch.numbers, lines, width]
    return Launch(body, views, numbers, scratch_bytes=8 * lines * (1 + width))


def _launch(views: list[View], axis: int, first_row: int, statement: str, by_lines: bool = False) -> Launch:
    """Runs a statement on each `value` that is picked, in row-major order, and on its `cell` of the table."""
    table, index, picked = views
    ndim, element = len(picked.shape), stored_type(table.dtype)
    table_strides = tuple(0 if dim == axis else step for dim, step in enumerate(table.broadcast_strides(ndim)))
    nest = Nest(picked.shape, [table_strides, index.broadcast_strides(ndim), picked.broadcast_strides(ndim)], by_lines)
    lines = [
        f"const i64 first = {nest.number(first_row)}, stride = {nest.number(table.strides[axis])};",
        f"const u64 rows = {nest.number(table.shape[axis])};",
        *nest.open(),
        f"{element} *restrict table = ({element} *)p[1] + {nest.start(0)};",
        f"const i64 *index = (i64 *)p[2] + {nest.start(1)};",
        f"{element} *restrict picked = ({element} *)p[3] + {nest.start(2)};",
        "for (i64 j = 0; j < length; j++) {",
        f"const i64 row = index[{nest.at(1)}] - first;",
        statement.format(value=f"picked[{nest.at(2)}]", cell=f"table[row * stride + {nest.at(0)}]"),
        "}",
        "}",
    ]
    return Launch("\n".join(lines), views, nest.numbers)
