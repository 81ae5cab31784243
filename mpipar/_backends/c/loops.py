"""Writes the C for a fused loop.

A row is gone over once for each reduction whose result it uses. What a later pass needs from an earlier one stays
in scratch memory of the row's length, so main memory is read and written once. A reduction itself needs only one chunk.
"""

import math
from collections import defaultdict

from mpipar._backends.c.ctext import computed, converted, literal, operand, stored_type, value_type
from mpipar._backends.c.launch import Launch, shares
from mpipar._backends.c.nest import Nest
from mpipar._backends.c.pieced import PiecedRows
from mpipar._base import dtypes
from mpipar._compiler.fuse import has_rows, is_reduction, reduces_across_rows
from mpipar._compiler.order import loop_order
from mpipar._compiler.program import Call, View
from mpipar._ir.graph import Value
from mpipar._ir.primitive import Kind
from mpipar._primitives.summation import LONGEST_RUN

_COMBINE = {"sum": "PLUS", "max": "MAX", "min": "MIN"}
_BYTES = {"u8": 1, "float": 4, "c128": 16}
_CHUNK = 1024
"""A row is reduced this many elements at a time, and the results of its chunks are combined in double."""


def loop_launch(call: Call, rank: int, threads: int) -> Launch:
    """Also for an empty block, whose rank may have results of rows to compute with the same bits as its replicas."""
    return _Writer(call, rank, threads).launch()


def copy_launch(source: View, target: View, threads: int) -> Launch:
    """A copy between any strides. It does nothing if the memory plan has put the target over the source."""
    nest = Nest(source.shape, [source.strides, target.strides], False, loop_order(source.shape, [target]))
    element = f"u{8 * source.dtype.itemsize}"
    lines = [
        "if (p[1] == p[2]) return;",
        *nest.open(),
        f"const {element} *restrict from = ({element} *)p[1] + {nest.start(0)};",
        f"{element} *restrict to = ({element} *)p[2] + {nest.start(1)};",
        f"for (i64 j = 0; j < length; j++) to[{nest.at(1)}] = from[{nest.at(0)}];",
        "}",
    ]
    return Launch("\n".join(lines), [source, target], nest.numbers, shares(source.size, threads))


def zero_launch(target: View, threads: int) -> Launch:
    """Fills a whole buffer with zeros."""
    body = (
        "const i64 first = n[0] * part / parts;\n__builtin_memset(p[1] + first, 0, n[0] * (part + 1) / parts - first);"
    )
    return Launch(body, [target], [target.buffer.nbytes], shares(target.size, threads))


def _kind(value: Value) -> str:
    return value.op.params["kind"]


def _doubled(value: Value) -> str:
    return "c128" if value.dtype in dtypes.COMPLEX else "double"


def _identity(value: Value) -> str:
    wide = dtypes.computing(value.dtype)
    return literal(0 if _kind(value) == "sum" else dtypes.extreme(wide, highest=_kind(value) == "min"), wide)


class _Writer:
    def __init__(self, call: Call, rank: int, threads: int) -> None:
        step = call.step
        assert step.domain is not None
        self.step, self.rank, self.views = step, rank, call.inputs + call.outputs
        self.values = [node.results[0] for node in step.nodes if node.op.kind is not Kind.ASSEMBLY]
        shape, ndim = step.domain.local_shape(rank), step.domain.ndim
        self.size = math.prod(shape)
        self.finals = [value for value in self.values if reduces_across_rows(value)]
        counters = [value for value in self.values if not value.inputs]  # each element is its own index
        self.arrays = {value: index for index, value in enumerate(step.inputs + step.outputs + counters)}
        used = {x for value in self.values for x in value.inputs}
        self.loads = {value: index for index, value in enumerate(step.inputs) if value in used}
        self.stores = {value: index for index, value in enumerate(step.outputs, len(step.inputs))}
        walked = {*self.loads.values(), *self.stores.values()}
        strides = [view.broadcast_strides(ndim) if at in walked else (0,) * ndim for at, view in enumerate(self.views)]
        strides += [(0,) * (ndim - x.type.ndim) + tuple(int(size != 1) for size in x.shape) for x in counters]
        self.pieced: dict[Value, PiecedRows] = {}
        for node in step.nodes:
            if node.op.kind is Kind.ASSEMBLY:
                rows = self.pieced[node.results[0]] = PiecedRows(node, call, rank, ndim, len(strides))
                strides += rows.strides
        by_rows = has_rows(step)
        self.nest = Nest(shape, strides, by_rows, loop_order(shape, self.views, by_rows))
        self.parts = shares(self.size, min(threads, self.nest.items))
        self.names = {value: f"v{index}" for index, value in enumerate([*step.inputs, *self.values, *self.pieced])}
        self.scratch = 0
        self.head: list[str] = []
        self.tail: list[str] = []
        self._assign_passes()

    def _assign_passes(self) -> None:
        """Values that are the same along a row are `uniform`. The others are computed in the last pass possible."""
        self.uniform = {x for x, index in self.loads.items() if not self.nest.step(index)}
        self.passes: dict[Value, int] = defaultdict(int)
        for value in self.values:
            ends_pass = is_reduction(value) and not reduces_across_rows(value)
            self.passes[value] = max([self.passes[x] for x in value.inputs], default=0) + ends_pass
            if not value.inputs:
                same = not self.nest.step(self.arrays[value])
            else:
                same = ends_pass or all(x.is_constant or x in self.uniform for x in value.inputs)
            if same and not reduces_across_rows(value):
                self.uniform.add(value)
        self.used_in: dict[Value, set[int]] = defaultdict(set)
        for value in reversed(self.values):
            if value not in self.uniform and not reduces_across_rows(value) and self.used_in[value]:
                self.passes[value] = min(self.used_in[value])
            for x in value.inputs if is_reduction(value) or value not in self.uniform else ():
                self.used_in[x].add(self._pass_of(value))

    def _pass_of(self, value: Value) -> int:
        """The pass in which a value looks at its operands."""
        return self.passes[value] - (is_reduction(value) and not reduces_across_rows(value))

    def launch(self) -> Launch:
        totals = {value: self._total(value) for value in self.finals}
        body = self.nest.open()
        for value, index in [*self.loads.items(), *self.stores.items()]:
            element = totals[value][0] if value in totals else stored_type(value.dtype)
            origin = f"total{index}" if value in totals else f"({element} *)p[{index + 1}]"
            if value in totals and self._is_blocked(value):
                element, origin = value_type(value.dtype), f"block{index}"
            body.append(f"{element} *a{index} = {origin} + {self.nest.start(index)};")
        for value in self.values:
            if not value.inputs:
                block = value.op.block(self.rank)
                assert block is not None
                first = self.nest.number(block.start[value.op.params["axis"]])
                start = self.nest.start(self.arrays[value])
                body.append(f"const {value_type(value.dtype)} {self.names[value]}s = {first} + {start};")
        for value, rows in self.pieced.items():
            self._reserve(stored_type(value.dtype), f"{self.names[value]}r", self.nest.length)
            body += rows.lines(self.nest, f"{self.names[value]}p", f"{self.names[value]}r")
        body += [self._load(x) for x in self.loads if x in self.uniform]
        for number in range(max(self.passes.values()) + 1):
            body += self._pass(number)
        stride = self.nest.number(self.scratch)
        lines = [f"char *scratch = p[0] + part * {stride};"]
        if totals:
            lines += [
                "if (part < 0) {",
                *(line for x in totals for line in self._combined(x, *totals[x], stride)),
                "return;",
                "}",
            ]
        lines += [*self.head, *body, "}", *self.tail]
        return Launch(
            "\n".join(lines), self.views, self.nest.numbers, self.parts, bool(totals), self.parts * self.scratch
        )

    def _reserve(self, element: str, name: str, count: int) -> str:
        offset = self.nest.number(self.scratch)
        self.scratch += -(-_BYTES.get(element, 8) * count // 64) * 64
        self.head.append(f"{element} *restrict {name} = ({element} *)(scratch + {offset});")
        return offset

    def _total(self, value: Value) -> tuple[str, str, str]:
        """Each share of the loop reduces into an array of its own. Long sums are added up in double."""
        index = self.stores[value]
        element = _doubled(value) if self._is_long_sum(value) else value_type(value.dtype)
        offset, size = (
            self._reserve(element, f"total{index}", self.views[index].size),
            self.nest.number(self.views[index].size),
        )
        self.head.append(f"for (i64 j = 0; j < {size}; j++) total{index}[j] = {_identity(value)};")
        if self._is_blocked(value):
            self._reserve(value_type(value.dtype), f"block{index}", self.views[index].size)
            self.head.append(f"for (i64 j = 0; j < {size}; j++) block{index}[j] = 0;")
            self.tail.append(f"for (i64 j = 0; j < {size}; j++) total{index}[j] += block{index}[j];")
        return element, offset, size

    def _is_long_sum(self, value: Value) -> bool:
        is_float_sum = _kind(value) == "sum" and value.dtype in dtypes.INEXACT
        return is_float_sum and self.size > LONGEST_RUN * self.views[self.stores[value]].size

    def _is_blocked(self, value: Value) -> bool:
        """Whether rows are summed in their own dtype a block at a time, which is twice as fast as widening each."""
        return self._is_long_sum(value) and bool(self.nest.step(self.stores[value]))

    def _combined(self, value: Value, element: str, offset: str, size: str, stride: str) -> list[str]:
        combine, target = _COMBINE[_kind(value)], f"(({stored_type(value.dtype)} *)p[{self.stores[value] + 1}])[j]"
        first, other = (f"(({element} *)(p[0] + {shift}{offset}))[j]" for shift in ("", f"share * {stride} + "))
        return [
            f"for (i64 share = 1; share < parts; share++) for (i64 j = 0; j < {size}; j++)",
            f"{first} = {combine}({first}, {other});",
            f"for (i64 j = 0; j < {size}; j++) {target} = {converted('to', value.dtype, first)};",
        ]

    def _pass(self, number: int) -> list[str]:
        before: list[str] = []
        inside: list[str] = []
        writes: list[str] = []
        folds: list[str] = []
        after: list[str] = []
        for value in [*self.loads, *self.pieced, *self.values]:
            if value not in self.uniform and number in self.used_in[value]:
                if value in self.loads or value in self.pieced:
                    inside.append(self._load(value))
                elif self.passes[value] < number:
                    inside.append(f"const {value_type(value.dtype)} {self.names[value]} = {self.names[value]}r[j];")
        for value in self.values:
            name = self.names[value]
            if is_reduction(value):
                if self._pass_of(value) == number:
                    self._reduce(value, before, writes, folds, after)
            elif self.passes[value] == number:
                (before if value in self.uniform else inside).append(self._define(value))
                if value not in self.uniform and max(self.used_in[value], default=0) > number:
                    self._reserve(self._row_type(value), f"{name}r", self.nest.length)
                    writes.append(f"{name}r[j] = {name};")
            if value in self.stores and not reduces_across_rows(value) and self.passes[value] == number:
                index = self.stores[value]
                once = value in self.uniform and not self.nest.step(index)
                (after if once else writes).append(
                    f"a{index}[{self.nest.at(index)}] = {converted('to', value.dtype, name)};"
                )
        bounds = "j = chunk; j < chunk + count" if folds else "j = 0; j < length"
        loop = ["#pragma omp simd", f"for (i64 {bounds}; j++) {{", *inside, *writes, "}"] if writes else []
        if folds:
            chunks = f"for (i64 chunk = 0; chunk < length; chunk += {_CHUNK}) {{"
            loop = [chunks, f"const i64 count = smaller({_CHUNK}, length - chunk);", *loop, *folds, "}"]
        return before + loop + after

    def _row_type(self, value: Value) -> str:
        return "u8" if value.dtype == dtypes.bool_ else value_type(value.dtype)

    def _reduce(self, value: Value, before: list[str], writes: list[str], folds: list[str], after: list[str]) -> None:
        """Add a reduction's lines for the start of a row, each element, the end of each chunk, and the row's end."""
        name, term, combine = self.names[value], operand(value.inputs[0], self.names), _COMBINE[_kind(value)]
        index = self.stores[value] if reduces_across_rows(value) else None
        if index is not None and self.nest.step(index):
            total = f"a{index}[{self.nest.at(index)}]"
            writes.append(f"{total} = {combine}({total}, {term});")
            if self._is_blocked(value):
                wide = f"total{index}[{self.nest.start(index)} + {self.nest.at(index)}]"
                after.append(f"if (({self.nest.visit(index)} + 1) % {LONGEST_RUN} == 0)")
                after.append(f"for (i64 j = 0; j < length; j++) {wide} += {total}, {total} = 0;")
            return
        element = value_type(value.dtype)
        is_long = value.dtype in dtypes.INEXACT and self.nest.length > _CHUNK
        before.append(f"{_doubled(value) if is_long else element} {name}t = {_identity(value)};")
        self._reserve(self._row_type(value), f"{name}r", min(self.nest.length, _CHUNK))
        writes.append(f"{name}r[j - chunk] = {term};")
        if element == "float":
            folds.append(f"const float {name}c = row_{_kind(value)}({name}r, count);")
        else:
            folds.append(f"{element} {name}c = {_identity(value)};")
            folds.append(f"for (i64 j = 0; j < count; j++) {name}c = {combine}({name}c, {name}r[j]);")
        folds.append(f"{name}t = {combine}({name}t, {name}c);")
        if index is None:
            after.append(f"const {element} {name} = {converted('round', value.dtype, f'{name}t')};")
        else:
            after.append(f"a{index}[0] = {combine}(a{index}[0], {name}t);")

    def _load(self, value: Value) -> str:
        index = self.loads.get(value)
        place = f"{self.names[value]}p[j]" if index is None else f"a{index}[{self.nest.at(index)}]"
        element = converted("from", value.dtype, place)
        return f"const {value_type(value.dtype)} {self.names[value]} = {element};"

    def _define(self, value: Value) -> str:
        element, name = value_type(value.dtype), self.names[value]
        index = f"{name}s + ({element})({self.nest.at(self.arrays[value])})" if not value.inputs else ""
        return computed(value, self.names, index)
