"""Rules for the operators that look elements up, or write them, by index or by mask."""

from typing import Any

from mpipar._base import dtypes
from mpipar._ops.assembly import pad, positions
from mpipar._ops.indexing import checked, one_hot, take, take_along_axis
from mpipar._ops.pointwise import maximum, minimum, where
from mpipar._ops.shapes import broadcast_to, concatenate
from mpipar._ops.sorting import argsort
from mpipar._primitives.indexing import scatter
from mpipar._tensor.creation import full_like, zeros
from mpipar._tensor.tensor import Tensor, read, wrap
from mpipar._torch.kinds import Spec
from mpipar._torch.rules.pointwise import in_dtype
from mpipar._torch.rules.reductions import vector_norm
from mpipar._torch.rules.shapes import along
from mpipar._torch.rules.table import rule, rules
from mpipar._transforms.gradients import with_rule


def _key(indices: list[Tensor | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


@rule("embedding")
def _embedding(table: Tensor, index: Tensor, padding_idx: int = -1, scale_grad_by_freq: bool = False) -> Tensor:
    rows = take(table, checked(index, len(table), wraps=False), 0)
    if scale_grad_by_freq:
        uses = take(_hits(table[:, 0], 0, index.ravel()), index)[..., None]
        rows = with_rule(lambda x, _: +x.detach(), lambda g, _, x, uses: [g / uses, None], rows, uses)
    return rows if padding_idx < 0 or not rows.requires_grad else _frozen_where(index[..., None] == padding_idx, rows)


def _frozen_where(mask: Tensor, x: Tensor) -> Tensor:
    return with_rule(lambda x, _: +x.detach(), lambda g, _, x, mask: [where(mask, 0, g), None], x, mask)


@rule("embedding_bag.padding_idx", applies=lambda given: given["mode"] < 2 and not given["scale_grad_by_freq"])
def _embedding_bag(table: Tensor, index: Tensor, offsets: Tensor, *options: Any, like: list[Spec]) -> list[Tensor]:
    """Sums or means of runs of rows. The other results only serve PyTorch's backward pass."""
    _, is_mean, _, weights, _, padding_idx = options
    rows, count = _embedding(table, index), like[0].shape[0]
    starts = _hits(zeros(index.size + 1), 0, offsets)  # a last offset that ends the bags starts a spare one
    bag = starts.cumsum()[:-1] - 1
    bag = bag if padding_idx is None else where(index == padding_idx % len(table), count, bag)
    totals = zeros((count + 1, table.shape[1]), table.dtype)
    totals = totals.at[bag].add(rows if weights is None else rows * weights[:, None])
    totals = totals / maximum(_hits(totals[:, 0], 0, bag), 1)[:, None] if is_mean else totals
    return [totals[:count], *(zeros(*spec) for spec in like[1:])]


@rule("embedding_renorm")
def _renormed(table: Tensor, index: Tensor, max_norm: float, norm_type: float) -> Tensor:
    lengths = vector_norm(table, norm_type, 1)
    is_cut = (_hits(lengths, 0, index.ravel()) > 0) & (lengths > max_norm)
    return table * where(is_cut, max_norm / (lengths + 1e-7), 1)[:, None]


@rule("fill_diagonal", applies=lambda given: not given["wrap"])
def _fill_diagonal(x: Tensor, value: Any, like: Spec) -> Tensor:
    first, *others = (positions(x, dim) for dim in range(x.ndim))
    return where(sum(places != first for places in others), x, in_dtype(value, like))


@rule("gather")
def _gather(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """Along the other dims, the index may be shorter than `x`."""
    part = tuple(slice(None if at == dim % x.ndim else size) for at, size in enumerate(index.shape))
    return take_along_axis(x[part], checked(index, x.shape[dim], wraps=False), dim)


@rule("index_put _unsafe_index_put _index_put_impl")
def _index_put(x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    indices = [index != 0 if index is not None and index.dtype == dtypes.uint8 else index for index in indices]
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype == dtypes.bool_:
        return _put_under_mask(x, *given[0], values, accumulate)
    return x.at[_key(indices)].add(values) if accumulate else x.at[_key(indices)].set(values)


def _put_under_mask(x: Tensor, dim: int, mask: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    """`x[:, ..., mask] = values`, without the number of places that the mask has, which depends on data."""
    after = x.ndim - dim - mask.ndim
    values = values.reshape(((1,) * x.ndim + values.shape)[-(dim + 1 + after) :])
    if values.shape[dim] == 1:
        spread = values.reshape(values.shape[:dim] + (1,) * mask.ndim + values.shape[dim + 1 :])
    else:
        spread = _in_turn(values, mask, dim)
    return where(mask.reshape(mask.shape + (1,) * after), x + spread if accumulate else spread, x)


def _in_turn(values: Tensor, mask: Tensor, dim: int) -> Tensor:
    """With the dims of the mask for `dim`, whose entries go to the true places, one after another."""
    spare = zeros((*values.shape[:dim], 1, *values.shape[dim + 1 :]), values.dtype)
    return take(concatenate([spare, values], dim), where(mask, mask.cumsum().reshape(mask.shape), 0), dim)


def _scattered(x: Tensor, dim: int, index: Tensor, updates: Any, kind: str = "sum") -> Tensor:
    """For each element of `x`, the sum or the maximum of the updates that `index` sends to it."""
    dim = dim % x.ndim
    shape = (*index.shape[:dim], x.shape[dim], *index.shape[dim + 1 :])
    places, updates = checked(index, x.shape[dim], wraps=False), broadcast_to(updates, index.shape)
    table = wrap(scatter(read(updates), read(places), axis=dim, shape=shape, kind=kind))
    return pad(table, [(0, whole - part) for whole, part in zip(x.shape, shape)])


def _used(source: Tensor, index: Tensor) -> Tensor:
    return source[tuple(map(slice, index.shape))]


def _hits(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return _scattered(x, dim, index, full_like(index, 1, dtypes.int32))


@rule("scatter.src")
def _scatter(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """Where a place is named twice, the last wins."""
    if not index.size:
        return x
    turn = positions(index, dim % x.ndim).astype(dtypes.int64) + 1
    last = _scattered(x, dim, index, turn, "max")
    widths = [(0, 0 if at == dim % x.ndim else x.shape[at] - size) for at, size in enumerate(index.shape)]
    return where(last > 0, take_along_axis(pad(_used(source, index), widths), maximum(last, 1) - 1, dim), x)


def _scatter_extreme(x: Tensor, dim: int, index: Tensor, source: Tensor, is_max: bool, include_self: bool) -> Tensor:
    """Written in sorted order, the best comes last and wins. Ties share the gradient."""

    def compute(x: Tensor, source: Tensor, index: Tensor) -> Tensor:
        order = argsort(source if is_max else -source if source.dtype in dtypes.FLOATS else ~source, dim)
        best = _scatter(x, dim, take_along_axis(index, order, dim), take_along_axis(source, order, dim))
        return (maximum if is_max else minimum)(best, x) if include_self else best

    def gradients(g: Tensor, best: Tensor, x: Tensor, source: Tensor, index: Tensor) -> list[Tensor | None]:
        stays, wins = x == best, source == _gather(best, dim, index)
        share = g / maximum(stays + _scattered(x, dim, index, wins.astype(dtypes.int32)), 1)
        stays = stays if include_self else _hits(x, dim, index) == 0
        return [where(stays, share, 0), where(wins, _gather(share, dim, index), 0), None]

    return with_rule(compute, gradients, x, _used(source, index), index)


@rule("scatter_reduce.two", applies=lambda given: given["reduce"] != "prod")
def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str = "sum", include_self: bool = True
) -> Tensor:
    if reduce not in ("sum", "mean"):
        return _scatter_extreme(x, dim, index, source, reduce in ("amax", "max"), include_self)
    hits = _hits(x, dim, index)
    total = (x if include_self else where(hits > 0, 0, x)) + _scattered(x, dim, index, _used(source, index))
    count = maximum(hits + include_self, 1)
    return total if reduce == "sum" else total / count if x.dtype in dtypes.FLOATS else total // count


@rule("scatter.value")
def _scatter_number(x: Tensor, dim: int, index: Tensor, value: Any, like: Spec) -> Tensor:
    return where(_hits(x, dim, index) > 0, in_dtype(value, like), x)


rules(
    {
        "index _unsafe_index": lambda x, indices: x[_key(indices)],
        "index_select": lambda x, dim, index: take(x, checked(index.ravel(), x.shape[dim], wraps=False), dim),
        "take": lambda x, index: take(x, index),
        "one_hot": lambda index, num_classes=-1: one_hot(index, num_classes, dtypes.int64),
        "masked_scatter": lambda x, mask, source, like: where(
            mask, _in_turn(source.ravel(), broadcast_to(mask, like.shape), 0), x
        ),
        "scatter_add": lambda x, dim, index, source: x + _scattered(x, dim, index, _used(source, index)),
        "index_add": lambda x, dim, index, source, alpha=1: x.at[along(x, dim, index.ravel())].add(source * alpha),
        "index_copy": lambda x, dim, index, source: x.at[along(x, dim, index.ravel())].set(source),
        "index_fill": lambda x, dim, index, value: x.at[along(x, dim, index.ravel())].set(value),
    }
)
