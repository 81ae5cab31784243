"""Chooses who multiplies float32 matrices, and passes the strides on."""

import math
from collections.abc import Mapping, Sequence
from functools import cache

import threadpoolctl

from mpipar._backends.c import blas
from mpipar._backends.c.launch import KernelPattern, Launch, shares
from mpipar._backends.c.library import fixed_number
from mpipar._backends.c.matrices import Extent, Matrices, as_matrices, is_well_formed
from mpipar._base import dtypes
from mpipar._compiler.program import Call, View
from mpipar._compiler.simplify import base
from mpipar._ir.graph import Node, Value
from mpipar._primitives.contraction import dot, roles
from mpipar._primitives.elementwise import add
from mpipar._sharding.layout import Shape

_SMALL = 1 << 21
"""With fewer multiply-adds than this, a call into BLAS costs too much beside the work."""
_DEEPEST = 1 << 16
"""The kernels add the sums of blocks in float32, which drifts in a longer contraction than this."""


@cache
def library_for_large_products(threads: int) -> blas.Blas | None:
    """None for the built-in kernel. The choice is a rule and not a timing, so that every replica makes the same."""
    if blas.is_intel() and blas.mkl():
        threadpoolctl.threadpool_limits(threads)  # MKL has only now been loaded
        return blas.mkl()
    return None if fixed_number("vector_lanes") == 16 else blas.numpy_blas()


class Product(KernelPattern):
    """A matrix product, and the sum `earlier + x @ y`, to which the product is added as it is written."""

    overwritable = (2,)
    writes_any_order = True
    is_generated = False
    needs_library = True

    def match(self, node: Node, uses: Mapping[Value, int]) -> Sequence[Node] | None:
        """The inputs are then the two factors and the addend."""
        if node.op.primitive is not add:
            return [node] if node.op.primitive is dot else None
        for product, addend in node.inputs, node.inputs[::-1]:
            made = product.node
            if made and made.op.primitive is dot and uses[product] == 1 and product.type is node.op.type:
                is_same_scope = made.origin.scope == node.origin.scope
                if is_same_scope and not addend.is_constant and _is_ready(addend, made):
                    return [made, node]
        return None

    def memory_orders(self, nodes: Sequence[Node], inputs: Sequence[View], outputs: Sequence[View]) -> dict[int, Shape]:
        """Factors whose strides would make needlessly small matrices are packed."""
        op = nodes[0].op
        if is_well_formed(as_matrices(op, inputs, outputs[0]), op, inputs):
            return {}
        left, right = op.params["left"], op.params["right"]
        batch, rows, columns, inner = roles(left, right, op.params["out"])
        return {0: tuple(map(left.index, batch + rows + inner)), 1: tuple(map(right.index, batch + inner + columns))}

    def lower(self, call: Call, rank: int, threads: int) -> Launch | None:
        """The kernel in `gemm.c`, which may hand the product on to BLAS."""
        return _gemm(call, threads)


def _is_ready(addend: Value, product: Node) -> bool:
    """Whether the product need not wait for the addend, which would undo an overlap with communication."""
    source = base(addend).node
    return source is None or (source.serial < product.serial and not source.op.communicates)


def _gemm(call: Call, threads: int) -> Launch | None:
    """None for what is left to NumPy's matmul: other dtypes, empty or very long sums, and unusual strides."""
    op, (result,) = call.step.op, call.outputs
    matrices = as_matrices(op, call.inputs, result)
    if result.dtype != dtypes.float32 or matrices is None or not call.inputs[0].size:
        return None
    left, right = call.inputs[:2]
    if not _has_contiguous_columns(matrices):
        matrices, left, right = _transposed(matrices), right, left
        if not _has_contiguous_columns(matrices):
            return None
    batch, rows, columns, inner = matrices
    if inner.size > _DEEPEST:
        return None
    work = rows.size * columns.size * inner.size
    library = library_for_large_products(threads) if work >= _SMALL and _suits_blas(matrices) else None
    numbers = [library.address if library else 0, len(call.inputs) > 2, rows.size, columns.size, inner.size]
    numbers += [rows.strides[0], inner.strides[0], inner.strides[1], columns.strides[1], *rows.strides[2:], len(batch)]
    numbers += [number for extent in batch for number in (extent.size, *extent.strides)]
    parts = 1 if library else shares(work * math.prod(extent.size for extent in batch) // 32, threads)
    views = [left, right, result, call.inputs[-1]]
    return Launch("gemm", views, numbers, parts, scratch_bytes=parts * fixed_number("gemm_scratch_bytes"))


def _has_contiguous_columns(matrices: Matrices) -> bool:
    if matrices.columns.size == 1:  # a matrix times a vector runs faster as a vector times a matrix
        return matrices.rows.size == 1 or matrices.rows.strides[2:] != (1, 1)
    return matrices.columns.strides[2:] == (1, 1)


def _transposed(matrices: Matrices) -> Matrices:
    """The same product with its operands swapped."""

    def swap(extent: Extent) -> Extent:
        return Extent(extent.size, (extent.strides[1], extent.strides[0], *extent.strides[2:]))

    return Matrices(list(map(swap, matrices.batch)), swap(matrices.columns), swap(matrices.rows), swap(matrices.inner))


def _suits_blas(matrices: Matrices) -> bool:
    _, rows, columns, inner = matrices

    def is_matrix(a: Extent, b: Extent, array: int) -> bool:
        return any(x.strides[array] == 1 and y.strides[array] >= x.size > 1 for x, y in ((a, b), (b, a)))

    return is_matrix(rows, inner, 0) and is_matrix(inner, columns, 1) and is_matrix(rows, columns, 2)
