"""Writes the C for a fused loop.

A row is gone over once for each reduction whose result it uses. What a later pass needs from an earlier one stays
in scratch memory of the row's length, so main memory is read and written once.
"""

import math
from collections import defaultdict

from mpipar._base import dtypes
from mpipar._compiler.fuse import is_final, is_reduction
from mpipar._compiler.program import Call, View
from mpipar._graph.movement import iota
from mpipar._graph.value import Value
from mpipar._kernels.ctext import converted, literal, stored_type, value_type
from mpipar._kernels.launch import Launch, shares
from mpipar._kernels.nest import Nest

_COMBINE = {"sum": "PLUS", "max": "MAX", "min": "MIN"}


def loop_launch(call: Call, rank: int, threads: int) -> Launch | None:
    """None if this rank's block is empty, and all that is left to do is to write what reductions start from."""
    assert call.step.domain is not None
    return _Writer(call, rank, threads).launch() if math.prod(call.step.domain.local_shape(rank)) else None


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
        self.parts = shares(math.prod(shape), threads)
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
        self.names = {node: f"v{index}" for index, node in enumerate(step.inputs + step.nodes)}
        self.scratch = 0
        self.head: list[str] = []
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
        lines += [*self.head, *body, "}"]
        return Launch(
            "\n".join(lines), self.views, self.nest.numbers, self.parts, bool(totals), self.parts * self.scratch
        )

    def _reserve(self, element: str, name: str, count: int) -> str:
        offset = self.nest.number(self.scratch)
        self.scratch += -(-8 * count // 64) * 64
        self.head.append(f"{element} *restrict {name} = ({element} *)(scratch + {offset});")
        return offset

    def _total(self, node: Value) -> tuple[str, str, str]:
        """Each share of the loop reduces into an array of its own. Sums of whole rows are added up in double."""
        index = self.stores[node]
        is_long_sum = node.dtype in dtypes.FLOATS and not self.nest.step(index)
        element = "double" if is_long_sum else value_type(node.dtype)
        offset, size = (
            self._reserve(element, f"total{index}", self.views[index].size),
            self.nest.number(self.views[index].size),
        )
        self.head.append(f"for (i64 j = 0; j < {size}; j++) total{index}[j] = {_identity(node)};")
        return element, offset, size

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
                    self._reduce(node, writes, after)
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
        loop = ["#pragma omp simd", "for (i64 j = 0; j < length; j++) {", *inside, *writes, "}"] if writes else []
        return before + loop + after

    def _row_type(self, node: Value) -> str:
        return "u8" if node.dtype == dtypes.bool_ else value_type(node.dtype)

    def _reduce(self, node: Value, writes: list[str], after: list[str]) -> None:
        name, operand, combine = self.names[node], self._name(node.inputs[0]), _COMBINE[_kind(node)]
        index = self.stores[node] if is_final(node) else None
        if index is not None and self.nest.step(index):
            total = f"a{index}[{self.nest.at(index)}]"
            writes.append(f"{total} = {combine}({total}, {operand});")
            return
        element = value_type(node.dtype)
        self._reserve(self._row_type(node), f"{name}r", self.nest.length)
        writes.append(f"{name}r[j] = {operand};")
        if element == "float":
            after.append(f"{element} {name} = row_{_kind(node)}({name}r, length);")
        else:
            after.append(f"{element} {name} = {_identity(node)};")
            after.append(f"for (i64 j = 0; j < length; j++) {name} = {combine}({name}, {name}r[j]);")
        if index is not None:
            after.append(f"a{index}[0] = {combine}(a{index}[0], {name});")
        elif node.dtype in dtypes.HALVES:
            after.append(f"{name} = {converted('round', node.dtype, name)};")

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
