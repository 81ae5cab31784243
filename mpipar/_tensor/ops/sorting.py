"""Sorting. It is stable, and NaN counts as the largest number."""

from mpipar._base.errors import ShapeError
from mpipar._graph import ordering
from mpipar._graph.indexing import gather
from mpipar._tensor.operands import Operand, as_axis, as_integer, as_tensor
from mpipar._tensor.operator import operator
from mpipar._tensor.ops.assembly import positions
from mpipar._tensor.ops.shapes import along_or_flat, flatten, reshaped, sliced, whole_along
from mpipar._tensor.tensor import Tensor, read, wrap


def _picked(x: Tensor, order: Tensor, axis: int) -> Tensor:
    return wrap(gather(read(x), read(order), axis=axis))


@operator
def argsort(x: Operand, axis: int | None = -1, *, descending: bool = False) -> Tensor:
    """The indices that sort `x` along `axis`, or flattened. Equal elements keep their order."""
    x, axis = along_or_flat(x, axis)
    return wrap(ordering.argsort(read(x), axis=axis, descending=bool(descending)))


@operator
def sort(x: Operand, axis: int | None = -1, *, descending: bool = False) -> Tensor:
    """`x` sorted along `axis`, or flattened."""
    x, axis = along_or_flat(x, axis)
    x = whole_along(x, axis)
    return _picked(x, argsort(x, axis, descending=descending), axis)


@operator
def top_k(x: Operand, k: int, axis: int = -1, *, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` largest entries along `axis`, or smallest, best first, and their indices. Of equal ones, the first.

    If `axis` is cut evenly, only each rank's best `k` travel.
    """
    x, k = as_tensor(x), as_integer(k, "k", least=0)
    axis = as_axis(axis, x.ndim)
    size, layout = x.shape[axis], read(x).type.layout
    if k > size:
        raise ShapeError(f"dim {axis} of {x.shape} has no {k} entries to take; use a k of at most {size}")
    blocks = layout.grid.count(layout.dims[axis])
    if blocks == 1 or size % blocks or k >= size // blocks:
        return _best(x, k, axis, largest)
    parted = reshaped(x, (*x.shape[:axis], blocks, size // blocks, *x.shape[axis + 1 :]))
    values, places = _best(parted, k, axis + 1, largest)
    places = places + positions(places, axis).astype(places.dtype) * (size // blocks)
    values, winners = _best(flatten(values, axis, axis + 1), k, axis, largest)
    return values, _picked(whole_along(flatten(places, axis, axis + 1), axis), winners, axis)


def _best(x: Tensor, k: int, axis: int, largest: bool) -> tuple[Tensor, Tensor]:
    x = whole_along(x, axis)
    order = sliced(argsort(x, axis, descending=largest), axis, range(k))
    return _picked(x, order, axis), order
