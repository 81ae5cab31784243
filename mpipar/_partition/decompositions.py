"""Calls whose best decomposition depends on the cuts. Operators ask for them, and never look at a layout."""

from collections.abc import Callable

from mpipar._base import dtypes
from mpipar._ir.context import now, setting
from mpipar._ir.graph import Value, constant
from mpipar._ir.primitive import Op
from mpipar._partition.calls import emit, move
from mpipar._partition.layouts import gathered_along, indices, settled
from mpipar._partition.requests import macro
from mpipar._partition.sorting import argsort
from mpipar._partition.tape import with_gradient
from mpipar._primitives.elementwise import add, multiply
from mpipar._primitives.indexing import gather
from mpipar._primitives.movement import Ranges, aligned_blocks, along, embed, replace, reshape, slice_
from mpipar._sharding.layout import Axes
from mpipar._sharding.ragged import rows_where_they_lie


@macro
def reduce_dim_by_dim(value: Value, axes: Axes, reduce_whole_dim: Callable[[Value, int], Value]) -> Value:
    """A reduction that needs each dim whole. Cut dims come last, when least is left to gather."""
    for dim in sorted(axes, key=lambda dim: bool(value.type.layout.dims[dim])):
        value = reduce_whole_dim(gathered_along(value, (dim,)), dim)
    return value


@macro
def slice_or_look_up(value: Value, ranges: Ranges) -> Value:
    """`value[ranges]`. One entry of a cut dim is looked up by the rank that has it, and all ranks can get it."""
    shape, cuts = value.shape, value.type.layout.real_dims
    single = [dim for dim, taken in enumerate(ranges) if cuts[dim] and len(taken) == 1 < shape[dim]]
    kept = tuple(range(shape[dim]) if dim in single else taken for dim, taken in enumerate(ranges))
    if kept != tuple(map(range, shape)):
        value = slice_(value, ranges=kept)
    for dim in single:
        index = reshape(constant(ranges[dim][0], dtypes.int64), shape=(1,) * len(shape))
        value = gather(value, index, axis=dim)
    return value


@macro
def replaced(base: Value, ranges: Ranges, x: Value) -> Value:
    """`base` with `x` at `ranges`. Where the blocks of the two do not line up, parts of `x` move and `base` stays."""
    layout, fits = base.type.layout, aligned_blocks(base.shape, ranges)
    counts = [tuple(layout.grid.shape[axis] for axis in axes) for axes in layout.dims]
    is_cut = x.type.layout.real_dims
    whole = tuple(dim for dim, cuts in enumerate(counts) if dim in fits and not is_cut[dim] and not fits[dim](cuts))
    return replace(x, base, ranges=ranges, whole=whole)


@macro
def best_entries(value: Value, k: int, axis: int, largest: bool) -> list[Value]:
    """The `k` best entries along `axis`, and their indices. If it is cut evenly, only each rank's best travel."""
    layout, before, size, after = value.type.layout, value.shape[:axis], value.shape[axis], value.shape[axis + 1 :]
    blocks = layout.grid.count(layout.dims[axis])
    if blocks == 1 or size % blocks or k >= size // blocks:
        return _best_of_all(value, k, axis, largest)
    parted = reshape(value, shape=(*before, blocks, size // blocks, *after))
    values, places = _best_of_all(parted, k, axis + 1, largest)
    places = add(places, multiply(indices(places.shape, places, axis, places.dtype), size // blocks))
    values, places = (reshape(x, shape=(*before, blocks * k, *after)) for x in (values, places))
    values, winners = _best_of_all(values, k, axis, largest)
    return [values, gather(gathered_along(places, (axis,)), winners, axis=axis)]


def _best_of_all(value: Value, k: int, axis: int, largest: bool) -> list[Value]:
    value = gathered_along(value, (axis,))
    order = slice_(argsort(value, axis, largest), ranges=along(value.shape, axis, range(k)))
    return [gather(value, order, axis=axis), order]


@macro
def rows_of(batch: Value, rows: range) -> Value:
    """Some ascending rows, with the layout of `batch`. Only the rows that change rank are sent."""
    batch = settled(batch, "a batch that is cut into micro-batches")
    layout, ranges = batch.type.layout, along(batch.shape, 0, rows)
    with setting(taping=False):
        op = Op(slice_, (("ranges", ranges),), (batch.type,), rows_where_they_lie(batch.type, rows))
        piece = move(emit(op, (batch,))[0], layout, "a micro-batch keeps the batch's layout")
    if not (now.taping and batch.tracked):
        return piece
    shape = batch.shape
    return with_gradient([piece], [batch], lambda g, *_: [embed(g[0], ranges=ranges, shape=shape, hint=layout)])[0]
