"""Matches matrix products with what can be done as they are written, and passes their strides to the kernel."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mpipar._backends.c import blas
from mpipar._backends.c.blocking import DEEPEST, block_depth, blocking
from mpipar._backends.c.epilogue import activation_launch, with_activation, with_epilogue
from mpipar._backends.c.launch import KernelPattern, Launch, shares
from mpipar._backends.c.library import Fixed
from mpipar._backends.c.matrices import Extent, Matrices, as_matrices, is_well_formed
from mpipar._backends.c.tiles import WIDEST_PANEL, Mode, round_up, tile_mode
from mpipar._base import dtypes
from mpipar._compiler.program import Call, View
from mpipar._compiler.target import Packing, ResultOrder
from mpipar._ir.graph import Node, Value
from mpipar._primitives.contraction import dot, roles
from mpipar._sharding.layout import Shape

_SMALL = 1 << 21
"""With fewer multiply-adds than this, a call into BLAS costs too much beside the work."""
_ROWS_OF_A_READ = 8
"""Reading the right operand takes as long as multiplying this many rows by it, so fewer gain as much from threads."""
_PACKED_ROWS = range(7, 256)
"""Fewer rows read the right operand where it lies, and beside more, packing it takes little of the time."""
_MOST_PACKED_BYTES = 1 << 23
"""A larger operand comes from memory on each turn either way, so that its copy would only take room."""


class _Operands(NamedTuple):
    """A call as the kernel takes it, which may be with its factors swapped."""

    matrices: Matrices
    mode: Mode
    left: View
    right: View


class Product(KernelPattern):
    """A matrix product with its epilogue: `x @ y`, `earlier + x @ y`, `tanh(x @ y + bias)`."""

    overwritable = (2,)
    result_order = ResultOrder.MATRICES

    def match(self, node: Node, uses: Mapping[Value, int]) -> Sequence[Node] | None:
        """The product, and what follows it."""

        def product(node: Node) -> Sequence[Node] | None:
            return with_epilogue(node, uses, lambda op: op.primitive is dot, lambda addend, op: True)

        return product(node) or with_activation(node, uses, product)

    def memory_orders(self, nodes: Sequence[Node], inputs: Sequence[View], outputs: Sequence[View]) -> dict[int, Shape]:
        """Factors whose strides would make needlessly small matrices are packed."""
        op = nodes[0].op
        if is_well_formed(as_matrices(op, inputs, outputs[0]), op, inputs):
            return {}
        left, right = op.params["left"], op.params["right"]
        batch, rows, columns, inner = roles(left, right, op.params["out"])
        return {0: tuple(map(left.index, batch + rows + inner)), 1: tuple(map(right.index, batch + inner + columns))}

    def packing(self, call: Call) -> Packing | None:
        """The right operand, if it is one matrix."""
        if (operands := _operands(call)) is None:
            return None
        batch, rows, columns, inner = operands.matrices
        nbytes = operands.mode.packed_bytes(inner.size, columns.size)
        is_one_matrix = not any(extent.strides[1] for extent in batch)
        is_worth_it = is_one_matrix and rows.size in _PACKED_ROWS and nbytes <= _MOST_PACKED_BYTES
        form = operands.mode, inner.size, inner.strides[1], columns.size, columns.strides[1]
        return Packing(operands.right, nbytes, form, not _blas_function(operands, call, 1)) if is_worth_it else None

    def lower(self, call: Call, rank: int, threads: int) -> Launch | None:
        """A kernel in `product.c`, which may hand the product on to BLAS."""
        if (operands := _operands(call.reader or call)) is None:
            return None
        return _pack(operands, call.outputs[0], threads) if call.reader else _multiply(operands, call, threads)


def _operands(call: Call) -> _Operands | None:
    """None for what is left to NumPy's matmul: integers, empty or very long sums, and unusual strides."""
    left, right = call.inputs[:2]
    matrices, mode = as_matrices(call.step.op, call.inputs, call.outputs[0]), tile_mode(left.dtype, right.dtype)
    if mode is None or matrices is None or not left.size:
        return None
    if matrices.inner.size > DEEPEST and mode is not Mode.FLOAT64:
        return None
    choices = _Operands(matrices, mode, left, right), _Operands(_transposed(matrices), mode, right, left)
    return next((choice for choice in choices if _has_contiguous_columns(choice.matrices)), None)


def _multiply(operands: _Operands, call: Call, threads: int) -> Launch:
    matrices, mode, left, right = operands
    batch, rows, columns, inner = matrices
    views = [left, right, call.outputs[0], call.inputs[-1]]
    is_half = [view.dtype == dtypes.bfloat16 for view in views[:3]]
    function = 0 if call.scratch else _blas_function(operands, call, threads)
    packed_columns = 0
    if call.scratch:
        views[1], packed_columns = right._replace(buffer=call.scratch, offset=0), round_up(columns.size, WIDEST_PANEL)
    blocks = blocking(matrices, mode, is_half[0], is_half[2])
    activation = activation_launch(call.step)
    numbers = [function, len(call.inputs) > 2, bool(activation), packed_columns, rows.size, columns.size, inner.size]
    numbers += [rows.strides[0], inner.strides[0], is_half[0], inner.strides[1], columns.strides[1], is_half[1]]
    numbers += [rows.strides[2], is_half[2], rows.strides[3], *blocks, len(batch)]
    numbers += [number for extent in batch for number in (extent.size, *extent.strides)]
    kernel = Fixed("product.c", "products", mode)
    if function:
        return Launch(kernel, views, numbers, first=activation)
    work = max(rows.size, _ROWS_OF_A_READ) * columns.size * inner.size
    parts = shares(work * math.prod(extent.size for extent in batch) // 32, threads)
    return Launch(kernel, views, numbers, parts, scratch_bytes=parts * blocks.scratch_bytes, first=activation)


def _pack(operands: _Operands, packed: View, threads: int) -> Launch:
    (_, _, columns, inner), mode, _, right = operands
    numbers = [inner.size, columns.size, inner.strides[1], columns.strides[1], right.dtype == dtypes.bfloat16]
    numbers += [block_depth(inner.size, mode), round_up(columns.size, WIDEST_PANEL)]
    return Launch(Fixed("product.c", "pack_right", mode), [right, packed], numbers, shares(right.size, threads))


def _blas_function(operands: _Operands, call: Call, threads: int) -> int:
    """The address of the library's product that is to do the work, or 0."""
    matrices, mode, left, right = operands
    has_halves = any(view.dtype == dtypes.bfloat16 for view in (left, right, call.outputs[0]))
    if has_halves or math.prod(extent.size for extent in matrices[1:]) < _SMALL or not _suits_blas(matrices):
        return 0
    library = blas.library_for_large_products(threads)
    return 0 if library is None else library.dgemm if mode is Mode.FLOAT64 else library.sgemm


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
