"""Lets a fused loop read an assembly, such as a roll or a block with its halo, where its pieces lie.

A row that lies in one piece is read in place. Any other is put together in scratch memory, which stays in the cache.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from mpipar._backends.c.ctext import stored_type
from mpipar._backends.c.nest import Nest
from mpipar._compiler.program import Call, View
from mpipar._ir.graph import Node
from mpipar._primitives.pieces import local_pieces


def sliced(view: View, index: Sequence[slice]) -> View:
    """`view[index]`."""
    ranges = [range(size)[part] for size, part in zip(view.shape, index)]
    offset = view.offset + sum(taken.start * step for taken, step in zip(ranges, view.strides))
    strides = tuple(taken.step * step for taken, step in zip(ranges, view.strides))
    return view._replace(shape=tuple(map(len, ranges)), strides=strides, offset=offset)


class _Source(NamedTuple):
    """A piece, as an array that the loop walks over the whole block."""

    input: int
    origin: int
    """Where in the input the piece would have the block's first element."""
    walk: int
    bounds: dict[int, slice]
    """For each dim that it does not fill, by the walk that counts along it: the part that it does."""


class PiecedRows:
    """One assembly in a loop of `ndim` dims. The loop's nest must walk its `strides`, numbered from `first_walk`."""

    def __init__(self, node: Node, call: Call, rank: int, ndim: int, first_walk: int) -> None:
        block, inputs = node.op.block(rank), [call.step.inputs.index(x) for x in node.inputs]
        assert block is not None
        self._element, self._sources = stored_type(node.op.type.dtype), list[_Source]()
        self.strides: list[tuple[int, ...]] = []
        counters: dict[int, int] = {}

        def walk(steps: Sequence[int]) -> int:
            self.strides.append((0,) * (ndim - len(steps)) + tuple(steps))
            return first_walk + len(self.strides) - 1

        missing = math.prod(block.shape)
        for operand, source, target in local_pieces(block, [call.inputs[at].shape for at in inputs]):
            whole = call.inputs[inputs[operand]]
            piece = sliced(whole, source)
            steps = [step * (size > 1) for step, size in zip(piece.strides, block.shape)]
            seams = [dim for dim, size in enumerate(block.shape) if piece.shape[dim] < size]
            for dim in seams:
                if dim not in counters:
                    counters[dim] = walk([int(other == dim) for other in range(len(steps))])
            origin = piece.offset - whole.offset - sum(part.start * step for part, step in zip(target, steps))
            bounds = {counters[dim]: target[dim] for dim in seams}
            self._sources.append(_Source(inputs[operand], origin, walk(steps), bounds))
            missing -= piece.size
        self._has_zeros = missing > 0

    def lines(self, nest: Nest, pointer: str, scratch: str) -> list[str]:
        """Lines that define `pointer` as the present item's elements, for which there is room at `scratch`."""
        in_place, copied = [], [f"__builtin_memset({scratch}, 0, length * sizeof *{scratch});"] * self._has_zeros
        for source in self._sources:
            tests, first, stop = [], "0", "length"
            for counter, part in source.bounds.items():
                index, low, high = nest.start(counter), nest.number(part.start), nest.number(part.stop)
                if nest.step(counter):
                    first, stop = f"-smaller(0, {index} - {low})", f"smaller(length, {high} - ({index}))"
                else:
                    tests.append(f"(u64)({index} - {low}) < (u64)({high} - {low})")
            array, test = f"({self._element} *)p[{source.input + 1}]", " && ".join(tests) or "1"
            start = f"{nest.number(source.origin)} + {nest.start(source.walk)}"
            if stop == "length" and nest.step(source.walk) == 1:
                in_place.append(f"if ({test}) {pointer} = {array} + ({start}); else")
                continue
            copied += [
                f"if ({test}) {{",
                f"const i64 first = {first}, stop = {stop};",
                f"const {self._element} *from = {array} + ({start});",
                "#pragma omp simd",
                f"for (i64 j = first; j < stop; j++) {scratch}[j] = from[{nest.at(source.walk)}];",
                "}",
            ]
        return [f"const {self._element} *{pointer} = {scratch};", *in_place, "{", *copied, "}"]
