"""Sorting. It is stable, and NaN counts as the largest number."""

from mpipar._base.errors import ShapeError
from mpipar._ops.operator import operator
from mpipar._ops.shapes import along_or_flat, whole_along
from mpipar._partition.decompositions import best_entries
from mpipar._primitives import ordering
from mpipar._primitives.indexing import gather
from mpipar._tensor.operands import Operand, as_axis, as_integer, as_tensor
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
    size = x.shape[axis]
    if k > size:
        raise ShapeError(f"dim {axis} of {x.shape} has no {k} entries to take; use a k of at most {size}")
    values, places = best_entries(read(x), k, axis, bool(largest))
    return wrap(values), wrap(places)
