"""Sorting. It is stable, and NaN counts as the largest number."""

from mpipar._base.errors import ShapeError
from mpipar._ops.operator import operator
from mpipar._ops.shapes import along_or_flat, in_one_dim
from mpipar._partition import sorting
from mpipar._partition.decompositions import best_entries
from mpipar._tensor.operands import Operand, as_axis, as_integer, as_tensor
from mpipar._tensor.tensor import Tensor, read, wrap
from mpipar._transforms.gradients import with_rule


def _along_or_flat(x: Operand, axis: int | None) -> tuple[Tensor, int]:
    """Flattening would gather the cuts of all dims but the first."""
    return (in_one_dim(x), 0) if axis is None else along_or_flat(x, axis)


@operator
def argsort(x: Operand, axis: int | None = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """The indices that sort `x` along `axis`, or flattened. Equal elements keep their order, whatever `stable` says."""
    x, axis = _along_or_flat(x, axis)
    return wrap(sorting.argsort(read(x), axis, bool(descending)))


@operator
def sort(x: Operand, axis: int | None = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """`x` sorted along `axis`, or flattened. A cut `axis` stays cut, and no rank holds all of a large tensor."""
    x, axis = _along_or_flat(x, axis)
    return with_rule(
        lambda x: wrap(sorting.sorted_along(read(x), axis=axis, descending=bool(descending), keys=1)[0]),
        lambda g, _, x: [_moved_to(g, argsort(x, axis, descending=descending), axis)],
        x,
    )


def _moved_to(x: Tensor, places: Tensor, axis: int) -> Tensor:
    """Each entry at its place in a permutation. A scatter would need all of a cut dim on each rank."""
    return with_rule(
        lambda x, places: wrap(sorting.sorted_along(read(places), read(x), axis=axis, descending=False, keys=1)[1]),
        lambda g, _, x, places: [_moved_to(g, argsort(places, axis), axis), None],
        x,
        places,
    )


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
