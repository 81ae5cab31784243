"""Writes the C for pooling. Each element of a result gathers what it needs, for a block of channels at a time."""

import math
from collections.abc import Sequence

from mpipar._backends.c.boxes import channels_last
from mpipar._backends.c.ctext import converted, literal, stored_type, value_type
from mpipar._backends.c.launch import Launch, SingleCall, shares
from mpipar._base import dtypes
from mpipar._compiler.program import Call, View
from mpipar._ir.graph import Node
from mpipar._primitives.pooling import accumulator, local_geometry, window_max, window_spread, window_sum
from mpipar._primitives.windows import Slide
from mpipar._sharding.layout import Shape

_WIDEST_BLOCK = 64
"""The most channels whose totals are kept in registers."""


class _Pooling(SingleCall):
    def result_orders(self, nodes: Sequence[Node]) -> dict[int, Shape]:
        return {0: channels_last(nodes[0].op.type.ndim)}

    def memory_orders(self, nodes: Sequence[Node], inputs: Sequence[View], outputs: Sequence[View]) -> dict[int, Shape]:
        strided = [at for at, x in enumerate(inputs) if x.shape and x.shape[1] > 1 and x.strides[1] != 1]
        return dict.fromkeys(strided, channels_last(len(outputs[0].shape)))


def _block_width(channels: int) -> int:
    """A power of two. The last block overlaps the one before it, so a wide one is only for channels that it divides."""
    return _WIDEST_BLOCK if channels % _WIDEST_BLOCK == 0 else min(_WIDEST_BLOCK // 2, 1 << channels.bit_length() - 1)


def _tap_loop(dim: int, slide: Slide, before: str, length: str, spreads: bool) -> list[str]:
    """Opens the loop over the indices `j` of what is read for index `i` of the result."""
    size, stride, dilation = slide
    lines = ["#pragma GCC unroll 1", f"for (i64 k = 0; k < {size}; k++) {{"]
    if not spreads:
        index = f"const i64 j{dim} = i{dim} * {stride} + k * {dilation} - {before};"
        return [*lines, index, f"if ((u64)j{dim} >= {length}) continue;"]
    index = f"const i64 reach = i{dim} + {before} - k * {dilation}, j{dim} = (u64)reach / {stride};"
    return [*lines, index, f"if ((u64)reach % {stride} || (u64)j{dim} >= {length}) continue;"]


def _lower(call: Call, rank: int, threads: int) -> Launch:
    op, (result,), views = call.step.op, call.outputs, call.inputs + call.outputs
    block, slides, numbers = op.block(rank), op.params["slides"], list[int]()
    assert block is not None
    (batch, channels, *made), (before, read) = result.shape, local_geometry(block, [x.shape for x in call.inputs])
    spreads, is_max = op.primitive is window_spread, op.primitive is window_max
    width, last = _block_width(channels), len(slides) - 1
    wide = dtypes.computing(result.dtype) if is_max else accumulator(result.dtype, slides)

    def number(value: int) -> str:
        numbers.append(value)
        return f"n[{len(numbers) - 1}]"

    def pointer(array: int, index: str) -> str:
        view, indices = views[array], ["image", *(f"{index}{dim}" for dim in range(last + 1))]
        terms = [f" + {i} * {number(step)}" for i, step in zip(indices, view.strides[:1] + view.strides[2:])]
        element = stored_type(view.dtype)
        return f"{element} *a{array} = ({element} *)p[{array + 1}]{''.join(terms)}{' + first' if terms else ''};"

    def element(array: int) -> str:
        return converted("from", views[array].dtype, f"a{array}[{'c' if views[array].shape else 0}]")

    def each_channel(statement: str) -> list[str]:
        return ["#pragma omp simd", f"for (i64 c = 0; c < {width}; c++) {statement};"]

    rows = batch * math.prod(made[:-1])
    lines = [f"for (i64 row = {number(rows)} * part / parts; row < n[0] * (part + 1) / parts; row++) {{"]
    lines += ["i64 image = row;"]
    for dim in reversed(range(last)):
        lines += [f"const i64 i{dim} = image % {(size := number(made[dim]))};", f"image /= {size};"]
    lines += [
        f"for (i64 i{last} = 0; i{last} < {number(made[last])}; i{last}++)",
        f"for (i64 next = 0; next < {(count := number(channels))}; next += {width}) {{",
        f"const i64 first = smaller(next, {count} - {width});",
        f"{value_type(wide)} total[{width}];",
        *each_channel(f"total[c] = {literal(dtypes.extreme(wide, highest=False) if is_max else 0, wide)}"),
    ]
    for dim, slide in enumerate(slides):
        lines += _tap_loop(dim, slide, number(before[dim]), number(read[dim]), spreads)
    lines += map(pointer, range(len(call.inputs)), "jij" if spreads else "jji")
    term = f"{element(0)} * ({element(1)} == {element(2)} ? 1.f : 0.f)" if call.inputs[1:] else element(0)
    lines += each_channel(f"total[c] = {'MAX' if is_max else 'PLUS'}(total[c], {term})")
    lines += ["}"] * len(slides)
    lines += [pointer(at := len(call.inputs), "i")]
    lines += [*each_channel(f"a{at}[c] = {converted('to', result.dtype, 'total[c]')}"), "}", "}"]
    work = max(view.size for view in views)
    return Launch("\n".join(lines), views, numbers, shares(work, min(threads, rows)))


POOLING = _Pooling((window_max, window_sum, window_spread), _lower)
