"""Passes products by groups of rows to the kernel in `product.c`."""

from collections.abc import Mapping, Sequence

from mpipar._backends.c.blocking import DEEPEST, blocking
from mpipar._backends.c.launch import KernelPattern, Launch, shares
from mpipar._backends.c.library import Fixed
from mpipar._backends.c.loops import zero_launch
from mpipar._backends.c.matrices import Extent, Matrices
from mpipar._backends.c.tiles import Mode, tile_mode
from mpipar._base import dtypes
from mpipar._compiler.program import Call, View
from mpipar._ir.graph import Node, Value
from mpipar._primitives.grouped import grouped_dot, grouped_outer
from mpipar._sharding.layout import Shape


class GroupedProduct(KernelPattern):
    """Rows times the matrices of their groups, and the gradient of those matrices."""

    def match(self, node: Node, uses: Mapping[Value, int]) -> Sequence[Node] | None:
        """The node alone."""
        return [node] if node.op.primitive in (grouped_dot, grouped_outer) else None

    def memory_orders(self, nodes: Sequence[Node], inputs: Sequence[View], outputs: Sequence[View]) -> dict[int, Shape]:
        """The left operand is row-major, so that a group may start on any row."""
        return {0: tuple(range(len(inputs[0].shape)))}

    def lower(self, call: Call, rank: int, threads: int) -> Launch | None:
        """None for what is left to NumPy: integers, very long sums, and batches of more dims."""
        (a, b, sizes), (c,), block = call.inputs, call.outputs, call.step.op.block(rank)
        sums_rows, mode = call.step.op.primitive is grouped_outer, tile_mode(a.dtype, b.dtype)
        if block is None or not a.size or not b.size:
            return zero_launch(c, threads)
        stack, first_group = (c, block.start[-3]) if sums_rows else (b, block.operand_starts[1][-3])
        shared, own = len(a.shape) + 1 - len(stack.shape), len(stack.shape) - 3
        (m, k), is_half = a.shape[-2:], [view.dtype == dtypes.bfloat16 for view in (a, b, c)]
        rows, inner = Extent(m, (k,)), Extent(k, (1,))
        rows, inner = (inner, rows) if sums_rows else (rows, inner)
        if mode is None or max(shared, own) > 1 or (inner.size > DEEPEST and mode is not Mode.FLOAT64):
            return None
        if sums_rows and is_half[2] and shared and a.shape[0] > 1:
            return None  # the kernel would round after each term

        def loop(dim: int | None, in_stack: int) -> list[int]:
            if dim is None:
                return [1, 0, 0, 0, 0]
            return [a.shape[dim], *(in_stack if view is stack else view.strides[dim] for view in (a, b, c, sizes))]

        blocks = blocking(Matrices([], rows, Extent(c.shape[-1], ()), inner), mode, is_half[0], is_half[2])
        numbers = [sums_rows, rows.size, c.shape[-1], inner.size, *rows.strides, *inner.strides, is_half[0]]
        numbers += [*b.strides[-2:], *is_half[1:], *blocks]
        numbers += [block.operand_starts[0][-2], first_group, stack.shape[-3], stack.strides[-3], sizes.strides[-1]]
        numbers += loop(0 if shared else None, 0) + loop(shared if own else None, stack.strides[0])
        parts = shares(a.size * c.shape[-1] // 32, threads)
        kernel = Fixed("product.c", "grouped_products", mode)
        return Launch(kernel, [a, b, c, sizes], numbers, parts, scratch_bytes=parts * blocks.scratch_bytes)
