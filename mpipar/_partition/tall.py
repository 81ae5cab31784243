"""The QR decomposition of a tall matrix whose rows stay cut."""

from mpipar._ir.graph import Value
from mpipar._partition.layouts import gathered_along, laid_out_like, settled, with_cut_moved
from mpipar._partition.requests import macro
from mpipar._primitives.contraction import dot
from mpipar._primitives.matrices import qr
from mpipar._primitives.movement import along, embed, reshape, slice_

_WHY = "the QR decomposition of a tall matrix"


@macro
def tall_qr(value: Value) -> list[Value]:
    """The primitive `qr`. Each rank factors its rows, and then all factor the stack of their triangles (TSQR)."""
    value, (*batch, height, width), rows = settled(value, _WHY), value.shape, value.type.ndim - 2
    if height <= width or not value.type.size:
        return [*qr(value)]
    if not any(value.type.layout.real_dims[rows:]):
        whole, triangle = qr(value)
        return [laid_out_like(whole, value, _WHY), triangle]
    value = with_cut_moved(value, rows + 1, [rows], _WHY)
    blocks = value.type.layout.grid.count(value.type.layout.dims[rows])
    # Rows of zeros at the end stay zeros in Q, whatever the rank of the matrix.
    padded = (*batch, -(-height // blocks) * blocks, width)
    real = along(padded, rows, range(height))
    even = value if padded == value.shape else embed(value, ranges=real, shape=padded)
    own, triangles = qr(reshape(even, shape=(*batch, blocks, padded[rows] // blocks, width)))
    stacked = reshape(gathered_along(triangles, (rows,)), shape=(*batch, blocks * triangles.shape[-2], width))
    mixing, triangle = qr(stacked)
    lead, (i, j, k) = tuple(range(rows + 1)), range(rows + 1, rows + 4)
    mixed = dot(own, reshape(mixing, shape=triangles.shape), left=(*lead, i, j), right=(*lead, j, k), out=(*lead, i, k))
    return [laid_out_like(slice_(reshape(mixed, shape=padded), ranges=real), value, _WHY), triangle]
