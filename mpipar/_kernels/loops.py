"""Writes the C for a fused loop.

A row is gone over once for each reduction whose result it uses. What a later pass needs from an earlier one stays
in scratch memory of the row's length, so main memory is read and written once. A reduction itself needs only one chunk.
"""

import math
from collections import defaultdict

from mpipar._base import dtypes
from mpipar._compiler.fuse import is_final, is_reduction
from mpipar._compiler.program import Call, View
from mpipar._graph.movement import iota
from mpipar._graph.summation import LONGEST_RUN
from mpipar._graph.value import Value
from mpipar._kernels.ctext import converted, literal, stored_type, value_type
from mpipar._kernels.launch import Launch, shares
from mpipar._kernels.nest import Nest

_COMBINE = {"sum": "PLUS", "max": "MAX", "min": "MIN"}
_BYTES = {"u8": 1, "float": 4}
_CHUNK = 1024
"""A row is reduced this many elements at a time, and the results of its chunks are combined in double."""


def loop_launch(call: Call, rank: int, threads: int) -> Launch:
    """Also for an empty block, whose rank may have results of rows to compute with the same bits as its replicas."""
    return _Writer(call, rank, threads).launch()


def copy_launch(source: View, target: View, threads: int) -> Launch:
    """A copy between any strides."""
    nest = Nest(source.shape, [source.strides, target.strides], by_rows=False)
    element = f"u{8 * source.dtype.itemsize}"
    lines = [
        *nest.open(),
        f"const {element} *restrict from = ({element} *)p[1] + {nest.start(0)};",
        f"{element} *restrict to = ({element} *)p[2] + {nest.start(1)};",
        f"for (i64 j = 0; j < length; j++) to[{nest.at(1)}] = from[{nest.at(0)}];",
        "}",
    ]
    return Launch("\n".join(lines), [source, target], nest.numbers, shares(source.size, threads))


def _kind(node: Value) -> str:
    assert node.op is not None
    return node.op.params["kind"]


def _identity(node: Value) -> str:
    wide = dtypes.computing(node.dtype)
    return literal(0 if _kind(node) == "sum" else dtypes.extreme(wide, highest=_kind(node) == "min"), wide)


class _Writer:
    def __init__(self, call: Call, rank: int, threads: int) -> None:
        step = call.step
        assert step.domain is not None
        self.step, self.rank, self.views = step, rank, call.inputs + call.outputs
        shape, ndim = step.domain.local_shape(rank), step.domain.ndim
        self.size = math.prod(shape)
        self.finals = [node for node in step.nodes if is_final(node)]
        # Loops have rows if they use a reduction of each, or store one value for each.
        self.by_rows = any(is_reduction(x) and not is_final(x) for x in step.nodes) or any(
            x.shape != step.domain.shape and not is_final(x) for x in step.outputs
        )
        counters = [node for node in step.nodes if node.op and node.op.primitive is iota]
        self.arrays = {node: index for index, node in enumerate(step.inputs + step.outputs + counters)}
        self.loads = {node: index for index, node in enumerate(step.inputs)}
        self.stores = {node: index for index, node in enumerate(step.outputs, len(step.inputs))}
        strides = [view.broadcast_strides(ndim) for view in self.views]
        strides += [(0,) * (ndim - x.type.ndim) + tuple(int(size != 1) for size in x.shape) for x in counters]
        self.nest = Nest(shape, strides, self.by_rows)
        self.parts = shares(self.size, min(threads, self.nest.items))
        self.names = {node: f"v{index}" for index, node in enumerate(step.inputs + step.nodes)}
        self.scratch = 0
        self.head: list[str] = []
        self.tail: list[str] = []
        self._assign_passes()

    def _assign_passes(self) -> None:
        """Values that are the same along a row are `uniform`. The others are computed in the last pass possible."""
        self.uniform = {x for x, index in self.loads.items() if not self.nest.step(index)}
        self.passes: dict[Value, int] = defaultdict(int)
        for node in self.step.nodes:
            ends_pass = is_reduction(node) and not is_final(node)
            self.passes[node] = max([self.passes[x] for x in node.inputs], default=0) + ends_pass
            if not node.inputs:
                same = not self.nest.step(self.arrays[node])
            else:
                same = ends_pass or all(x.is_constant or x in self.uniform for x in node.inputs)
            if same and not is_final(node):
                self.uniform.add(node)
        self.used_in: dict[Value, set[int]] = defaultdict(set)
        for node in reversed(self.step.nodes):
            if node not in self.uniform and not is_final(node) and self.used_in[node]:
                self.passes[node] = min(self.used_in[node])
            for x in node.inputs if is_reduction(node) or node not in self.uniform else ():
                self.used_in[x].add(self._pass_of(node))

    def _pass_of(self, node: Value) -> int:
        """The pass in which a node looks at its operands."""
        return self.passes[node] - (is_reduction(node) and not is_final(node))

    def launch(self) -> Launch:
        totals = {node: self._total(node) for node in self.finals}
        body = self.nest.open()
        for node, index in [*self.loads.items(), *self.stores.items()]:
            element = totals[node][0] if node in totals else stored_type(node.dtype)
            origin = f"total{index}" if node in totals else f"({element} *)p[{index + 1}]"
            if node in totals and self._is_blocked(node):
                element, origin = value_type(node.dtype), f"block{index}"
            body.append(f"{element} *a{index} = {origin} + {self.nest.start(index)};")
        for node in self.step.nodes:
            if node.op and node.op.primitive is iota:
                block = node.op.block(self.rank)
                assert block is not None
                first = self.nest.number(block.start[node.op.params["axis"]])
                start = self.nest.start(self.arrays[node])
                body.append(f"const {value_type(node.dtype)} {self.names[node]}s = {first} + {start};")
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

    def _total(self, node: Value) -> tuple[str, str, str]:
        """Each share of the loop reduces into an array of its own. Long sums are added up in double."""
        index = self.stores[node]
        element = "double" if self._is_long_sum(node) else value_type(node.dtype)
        offset, size = (
            self._reserve(element, f"total{index}", self.views[index].size),
            self.nest.number(self.views[index].size),
        )
        self.head.append(f"for (i64 j = 0; j < {size}; j++) total{index}[j] = {_identity(node)};")
        if self._is_blocked(node):
            self._reserve(value_type(node.dtype), f"block{index}", self.views[index].size)
            self.head.append(f"for (i64 j = 0; j < {size}; j++) block{index}[j] = 0;")
            self.tail.append(f"for (i64 j = 0; j < {size}; j++) total{index}[j] += block{index}[j];")
        return element, offset, size

    def _is_long_sum(self, node: Value) -> bool:
        is_float_sum = _kind(node) == "sum" and node.dtype in dtypes.FLOATS
        return is_float_sum and self.size > LONGEST_RUN * self.views[self.stores[node]].size

    def _is_blocked(self, node: Value) -> bool:
        """Whether rows are summed in their own dtype a block at a time, which is twice as fast as widening each."""
        return self._is_long_sum(node) and bool(self.nest.step(self.stores[node]))

    def _combined(self, node: Value, element: str, offset: str, size: str, stride: str) -> list[str]:
        combine, target = _COMBINE[_kind(node)], f"(({stored_type(node.dtype)} *)p[{self.stores[node] + 1}])[j]"
        first, other = (f"(({element} *)(p[0] + {shift}{offset}))[j]" for shift in ("", f"share * {stride} + "))
        return [
            f"for (i64 share = 1; share < parts; share++) for (i64 j = 0; j < {size}; j++)",
            f"{first} = {combine}({first}, {other});",
            f"for (i64 j = 0; j < {size}; j++) {target} = {converted('to', node.dtype, first)};",
        ]

    def _pass(self, number: int) -> list[str]:
        before: list[str] = []
        inside: list[str] = []
        writes: list[str] = []
        folds: list[str] = []
        after: list[str] = []
        for node in self.step.inputs + self.step.nodes:
            if node not in self.uniform and number in self.used_in[node]:
                if node in self.loads:
                    inside.append(self._load(node))
                elif self.passes[node] < number:
                    inside.append(f"const {value_type(node.dtype)} {self.names[node]} = {self.names[node]}r[j];")
        for node in self.step.nodes:
            name = self.names[node]
            if is_reduction(node):
                if self._pass_of(node) == number:
                    self._reduce(node, before, writes, folds, after)
            elif self.passes[node] == number:
                (before if node in self.uniform else inside).append(self._define(node))
                if node not in self.uniform and max(self.used_in[node], default=0) > number:
                    self._reserve(self._row_type(node), f"{name}r", self.nest.length)
                    writes.append(f"{name}r[j] = {name};")
            if node in self.stores and not is_final(node) and self.passes[node] == number:
                index = self.stores[node]
                once = node in self.uniform and not self.nest.step(index)
                (after if once else writes).append(
                    f"a{index}[{self.nest.at(index)}] = {converted('to', node.dtype, name)};"
                )
        bounds = "j = chunk; j < chunk + count" if folds else "j = 0; j < length"
        loop = ["#pragma omp simd", f"for (i64 {bounds}; j++) {{", *inside, *writes, "}"] if writes else []
        if folds:
            chunks = f"for (i64 chunk = 0; chunk < length; chunk += {_CHUNK}) {{"
            loop = [chunks, f"const i64 count = smaller({_CHUNK}, length - chunk);", *loop, *folds, "}"]
        return before + loop + after

    def _row_type(self, node: Value) -> str:
        return "u8" if node.dtype == dtypes.bool_ else value_type(node.dtype)

    def _reduce(self, node: Value, before: list[str], writes: list[str], folds: list[str], after: list[str]) -> None:
        """Add a reduction's lines for the start of a row, each element, the end of each chunk, and the row's end."""
        name, operand, combine = self.names[node], self._name(node.inputs[0]), _COMBINE[_kind(node)]
        index = self.stores[node] if is_final(node) else None
        if index is not None and self.nest.step(index):
            total = f"a{index}[{self.nest.at(index)}]"
            writes.append(f"{total} = {combine}({total}, {operand});")
            if self._is_blocked(node):
                wide = f"total{index}[{self.nest.start(index)} + {self.nest.at(index)}]"
                after.append(f"if (({self.nest.visit(index)} + 1) % {LONGEST_RUN} == 0)")
                after.append(f"for (i64 j = 0; j < length; j++) {wide} += {total}, {total} = 0;")
            return
        element = value_type(node.dtype)
        is_long = node.dtype in dtypes.FLOATS and self.nest.length > _CHUNK
        before.append(f"{'double' if is_long else element} {name}t = {_identity(node)};")
        self._reserve(self._row_type(node), f"{name}r", min(self.nest.length, _CHUNK))
        writes.append(f"{name}r[j - chunk] = {operand};")
        if element == "float":
            folds.append(f"const float {name}c = row_{_kind(node)}({name}r, count);")
        else:
            folds.append(f"{element} {name}c = {_identity(node)};")
            folds.append(f"for (i64 j = 0; j < count; j++) {name}c = {combine}({name}c, {name}r[j]);")
        folds.append(f"{name}t = {combine}({name}t, {name}c);")
        if index is None:
            after.append(f"const {element} {name} = {converted('round', node.dtype, f'{name}t')};")
        else:
            after.append(f"a{index}[0] = {combine}(a{index}[0], {name}t);")

    def _name(self, node: Value) -> str:
        return literal(node.data, node.dtype) if node.is_constant else self.names[node]

    def _load(self, node: Value) -> str:
        index = self.loads[node]
        element = converted("from", node.dtype, f"a{index}[{self.nest.at(index)}]")
        return f"const {value_type(node.dtype)} {self.names[node]} = {element};"

    def _define(self, node: Value) -> str:
        assert node.op is not None and node.op.primitive.c is not None
        element, name = value_type(node.dtype), self.names[node]
        index = f"{name}s + ({element})({self.nest.at(self.arrays[node])})" if not node.inputs else ""
        expression = (node.op.primitive.c(node.op) or "").format(*map(self._name, node.inputs), index=index)
        return f"const {element} {name} = {converted('round', node.dtype, expression)};"
