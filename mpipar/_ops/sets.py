"""Operators whose results have a shape that depends on the values. They cannot run under `jit`."""

from typing import Any, NamedTuple

from mpipar._base import dtypes
from mpipar._base.errors import ShapeError, TraceError
from mpipar._base.location import user_line
from mpipar._ir.context import now
from mpipar._ops.assembly import diff, positions, roll, stack
from mpipar._ops.grids import unravel_index
from mpipar._ops.indexing import take, tallied
from mpipar._ops.operator import operator
from mpipar._ops.pointwise import astype, maximum, where
from mpipar._ops.reductions import count, cumsum
from mpipar._ops.searching import searchsorted
from mpipar._ops.shapes import in_one_dim, moveaxis, reshaped
from mpipar._ops.sorting import argsort, sort
from mpipar._partition.layouts import settled
from mpipar._tensor import creation
from mpipar._tensor.operands import Operand, as_axis, as_tensor
from mpipar._tensor.tensor import Tensor, read, wrap


class UniqueAll(NamedTuple):
    """The distinct values, where each first occurs, which of them each element is, and how often each occurs."""

    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    """The distinct values, and how often each occurs."""

    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    """The distinct values, and which of them each element is."""

    values: Tensor
    inverse_indices: Tensor


def _need_values(found: str, cure: str) -> None:
    if now.engine.records:
        raise TraceError(
            f"the number of {found} at {user_line()} depends on data, which jit and dry_run do not have; "
            f"find them outside, or use {cure}, which keeps the shape"
        )


@operator
def flatnonzero(x: Operand) -> Tensor:
    """The indices, in the flattened tensor, of the elements that are not zero. Every rank gets them all."""
    _need_values("elements that are not zero", "mp.where(x != 0, a, b)")
    mask = in_one_dim(astype(x, dtypes.bool_))
    if not (total := mask.sum().item()):
        return creation.zeros(0, dtypes.int64)
    places = where(mask, positions(mask, 0).astype(dtypes.int64), 0)
    return wrap(settled(read(tallied(places, maximum(cumsum(mask) - 1, 0), total)), "the indices that were found"))


@operator
def nonzero(x: Operand) -> tuple[Tensor, ...]:
    """For each dim, the indices along it of the elements that are not zero."""
    x = as_tensor(x)
    if not x.ndim:
        raise ShapeError("nonzero needs a tensor with at least one dim, not a scalar; use atleast_1d")
    return unravel_index(flatnonzero(x), x.shape)


@operator
def argwhere(x: Operand) -> Tensor:
    """A row for each element that is not zero, with its index along each dim."""
    x = as_tensor(x)
    return stack(nonzero(x), 1) if x.ndim else creation.zeros((flatnonzero(x).size, 0), dtypes.int64)


@operator
def unique(
    x: Operand,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    """The distinct elements in rising order, or the distinct slices along `axis`. Every rank gets them all.

    Args:
        x: The tensor.
        return_index: Also give where each first occurs, in the flattened tensor or along `axis`.
        return_inverse: Also give which of them each element or slice of `x` is.
        return_counts: Also give how often each occurs.
        axis: The dim whose slices are compared.
        equal_nan: Whether all NaNs are one value. Slices that hold NaN always differ.
        sorted: Has no effect.
    """
    _need_values("distinct elements", "mp.sort(x)")
    x = as_tensor(x)
    if axis is not None and as_axis(axis, x.ndim) + x.ndim > 1:
        _, first, *others = unique(_ranks_of_slices(x, axis), True, return_inverse, return_counts)
        found = [take(x, first, axis), *[first] * bool(return_index), *others]
    elif x.dtype in dtypes.COMPLEX:
        flat = in_one_dim(x)
        ranks = _ranks_of_slices(stack([flat.real, flat.imag], 1), 0)
        if equal_nan:
            ranks = where(flat != flat, flat.size, ranks)
        _, first, *others = unique(reshaped(ranks, x.shape), True, return_inverse, return_counts)
        found = [take(flat, first), *[first] * bool(return_index), *others]
    else:
        found = _distinct(x, return_index, return_inverse, return_counts, equal_nan)
    return tuple(found) if found[1:] else found[0]


def _distinct(x: Tensor, index: bool, inverse: bool, counts: bool, equal_nan: bool) -> list[Tensor]:
    flat = in_one_dim(x, in_order=index)
    ordered = sort(flat)
    before = roll(ordered, 1, 0)
    differs = (ordered != before) & (before == before) if equal_nan else ordered != before
    starts = flatnonzero(differs | (positions(ordered, 0) == 0))
    found = [take(ordered, starts)]
    if index:
        found.append(take(argsort(flat), starts))
    if inverse:
        found.append(searchsorted(found[0], x))
        if not equal_nan and (is_nan := x != x).any():  # each NaN is a value of its own, in the order of `x`
            found[-1] += where(is_nan, reshaped(cumsum(in_one_dim(is_nan)), x.shape) - 1, 0)
    if counts:
        found.append(diff(starts, append=x.size))
    return found


def _ranks_of_slices(x: Tensor, axis: int) -> Tensor:
    """An integer for each slice along `axis`, which compare as the slices do, element by element."""
    x = moveaxis(x.detach(), axis, -1)
    ranks = creation.zeros(x.shape[-1], dtypes.int64)
    for elements in reshaped(x, (count(x, range(x.ndim - 1)), x.shape[-1])):
        values, which = unique_inverse(elements)
        ranks = unique_inverse(ranks * values.size + which).inverse_indices
    return ranks


@operator
def unique_values(x: Operand) -> Tensor:
    """`unique`, for which each NaN is a value of its own."""
    return unique(x, equal_nan=False)


@operator
def unique_counts(x: Operand) -> UniqueCounts:
    """`unique_values`, and how often each occurs."""
    return UniqueCounts(*unique(x, return_counts=True, equal_nan=False))


@operator
def unique_inverse(x: Operand) -> UniqueInverse:
    """`unique_values`, and which of them each element is."""
    return UniqueInverse(*unique(x, return_inverse=True, equal_nan=False))


@operator
def unique_all(x: Operand) -> UniqueAll:
    """`unique_values`, with all that `unique` can tell of them."""
    return UniqueAll(*unique(x, True, True, True, equal_nan=False))
