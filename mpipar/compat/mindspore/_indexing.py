"""The operators that slice, look up, scatter and assign. Keyword-only parameters are attributes."""

import math
from collections.abc import Callable
from itertools import accumulate
from typing import Any, ClassVar

import ml_dtypes
import numpy as np

import mpipar as mp
from mpipar.compat._arithmetic import is_integer
from mpipar.compat._foreign import refuse
from mpipar.compat.mindspore._elementwise import real_div
from mpipar.compat.mindspore._primitive import PRIMITIVES, Primitive, StrategyError, primitive, primitives, register
from mpipar.compat.mindspore._tensor import Parameter


def _gather(table: Any, indices: Any, axis: int, *, batch_dims: int = 0) -> mp.Tensor:
    """`take`, but the first `batch_dims` dims of the table and the indices go together."""
    if not batch_dims:
        return mp.take(table, indices, axis)
    axis, batch_dims = axis + table.ndim * (axis < 0), batch_dims + indices.ndim * (batch_dims < 0)
    batch, picks = indices.shape[:batch_dims], indices.shape[batch_dims:]
    if not 0 <= batch_dims <= axis < table.ndim or table.shape[:batch_dims] != batch:
        raise mp.ShapeError(
            f"Gather needs the first {batch_dims} dims of {table.shape} and {indices.shape} to be equal, and axis "
            f"{axis} to come after them"
        )
    before, after, spread = table.shape[:axis], table.shape[axis + 1 :], picks or (1,)
    picked = mp.take_along_axis(
        mp.reshape(table, before + (1,) * (len(spread) - 1) + table.shape[axis:]),
        mp.reshape(indices, batch + (1,) * (axis - batch_dims) + spread + (1,) * len(after)),
        axis + len(spread) - 1,
    )
    return mp.reshape(picked, before + picks + after)


@primitive
def GatherD(x: Any, dim: int, index: Any) -> mp.Tensor:
    """`take_along_axis` without broadcasting: the result has the shape of `index`."""
    sizes = enumerate(zip(index.shape, x.shape))
    part = tuple(slice(None if axis == dim % x.ndim or size == own else size) for axis, (size, own) in sizes)
    return mp.take_along_axis(x[part], index, dim)


@register
class Gather(Primitive):
    """`manual_split` gives the rows of the table that each block of the indices' columns uses.

    Its strategy then cuts the rows and those columns over the same ranks. Here only the columns are cut.
    """

    compute: ClassVar[Callable[..., Any]] = staticmethod(_gather)

    def _completed(self, strategy: Any, inputs: tuple[Any, ...]) -> Any:
        if "manual_split" in self.attrs or "manual_split_with_offset" in self.attrs:
            self._check_slices(strategy, *inputs)
            strategy = (1, *strategy[0][1:]), *strategy[1:]
        return super()._completed(strategy, inputs)

    def _check_slices(self, strategy: Any, table: Any, indices: Any, axis: Any) -> None:
        slices = self.attrs.get("manual_split_with_offset")
        sizes = self.attrs["manual_split"] if slices is None else [size for size, _ in slices]
        if not isinstance(sizes, tuple | list) or not all(map(is_integer, sizes)) or sum(sizes) != len(table):
            raise StrategyError(f"manual_split needs a tuple of sizes that add up to {len(table)} rows, not {sizes}")
        if slices is not None and [offset for _, offset in slices] != [0, *accumulate(sizes[:-1])]:
            refuse("manual_split_with_offset with offsets that are not those of the slices in the table")
        expected = (len(sizes), strategy[0][-1]), (1, len(sizes))
        if (axis and self.compute is _gather) or tuple(map(tuple, strategy[:2])) != expected:
            raise StrategyError(f"manual_split={sizes} needs axis 0 and the strategy {expected}, not {strategy}")


PRIMITIVES["GatherV2"] = Gather


class _Sparse(Gather):
    """A lookup after which `LazyAdam` and `FTRL` update only the rows of the table that have a gradient."""

    def __call__(self, *inputs: Any) -> Any:
        """Look up."""
        if isinstance(inputs[0], Parameter):
            inputs[0]._is_sparse = True
        return super().__call__(*inputs)


@register
class SparseGatherV2(_Sparse):
    """`Gather`."""


@register
class EmbeddingLookup(_Sparse):
    """The rows at `indices - offset`, and zeros for those that the table does not have."""

    @staticmethod
    def compute(table: Any, indices: Any, offset: int) -> mp.Tensor:
        """The rows."""
        rows = indices - offset
        is_inside = (rows >= 0) & (rows < len(table))
        return mp.where(_padded(is_inside, table.ndim - 1), mp.take(table, mp.where(is_inside, rows, 0), 0), 0)


def _padded(x: Any, count: int) -> mp.Tensor:
    """With `count` more dims of size 1 at the end."""
    return mp.reshape(x, x.shape + (1,) * count)


def _coordinates(indices: Any) -> tuple[mp.Tensor, ...]:
    return tuple(indices[..., dim] for dim in range(indices.shape[-1]))


@primitive
def Slice(x: Any, begin: Any, size: Any) -> mp.Tensor:
    """`size` elements from `begin` along each dim; -1 is all that are left."""
    ends = [whole if count == -1 else start + count for start, count, whole in zip(begin, size, x.shape)]
    is_inside = all(0 <= start <= end <= whole for start, end, whole in zip(begin, ends, x.shape))
    if not (is_inside and len(begin) == len(size) == x.ndim):
        raise mp.ShapeError(f"a Slice of size {size} from {begin} does not lie inside the shape {x.shape}")
    return x[tuple(map(slice, begin, ends))]


@primitive
def StridedSlice(
    x: Any,
    begin: Any,
    end: Any,
    strides: Any,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> mp.Tensor:
    """Indexing, in which bit i of a mask changes the meaning of entry i."""
    if not len(begin) == len(end) == len(strides):
        raise mp.ShapeError(f"begin {begin}, end {end} and strides {strides} must be equally long")

    def entry(bit: int, start: int, stop: int, step: int) -> Any:
        for mask, meaning in (ellipsis_mask, ...), (new_axis_mask, None), (shrink_axis_mask, start):
            if mask & bit:
                return meaning
        return slice(None if begin_mask & bit else start, None if end_mask & bit else stop, step)

    return x[tuple(entry(1 << index, *bounds) for index, bounds in enumerate(zip(begin, end, strides)))]


@register
class OneHot(Primitive):
    """`on_value` at each index along a new axis, and `off_value` elsewhere. A strategy may cut that axis too."""

    @staticmethod
    def compute(indices: Any, depth: Any, on_value: Any, off_value: Any, *, axis: int = -1) -> mp.Tensor:
        """`depth` is the number of classes, or all of them."""
        classes = depth if np.ndim(depth) else mp.arange(int(depth))
        return mp.moveaxis(mp.where(mp.expand_dims(indices, -1) == classes, on_value, off_value), -1, axis)

    def _sharded(self, strategy: Any, out_strategy: Any) -> Callable[..., Any]:
        plain = super()._sharded

        def call(indices: Any, depth: int, *values: Any) -> Any:
            if not strategy or len(strategy[0]) != indices.ndim + 1:
                return plain(strategy, out_strategy)(indices, depth, *values)
            cuts = list(strategy[0])
            classes = cuts.pop(self._function.keywords.get("axis", -1))
            return plain((cuts, (classes,), *strategy[1:]), out_strategy)(indices, mp.arange(depth), *values)

        return call


def _segment_sum(x: Any, ids: Any, count: int) -> mp.Tensor:
    """Negative ids are dropped."""
    kept = mp.where(_padded(ids >= 0, x.ndim - ids.ndim), x, 0)
    return mp.zeros((count, *x.shape[ids.ndim :]), x.dtype).at[mp.maximum(ids, 0)].add(kept)


def _segments(reduction: Callable[..., mp.Tensor], neutral: Callable[[Any], Any]) -> Callable[..., mp.Tensor]:
    """An operator that reduces the rows of each segment. An empty one gets the `neutral` of the dtype's limits."""

    def reduced(x: Any, ids: Any, count: int) -> mp.Tensor:
        is_member = _padded(_padded(mp.arange(count), ids.ndim) == ids, x.ndim - ids.ndim)
        limits = (ml_dtypes.iinfo if is_integer(x) else ml_dtypes.finfo)(x.dtype)
        members = mp.where(is_member, x, mp.full((), neutral(limits), x.dtype))
        return reduction(members, tuple(range(1, ids.ndim + 1))).astype(x.dtype)

    return reduced


_segment_max = _segments(mp.max, lambda limits: limits.min)
_segment_min = _segments(mp.min, lambda limits: limits.max)
_segment_prod = _segments(mp.prod, lambda limits: 1)

_SCATTERS: dict[str, Callable[[Any, Any, Any], mp.Tensor]] = {
    "Update": lambda x, rows, updates: x.at[rows].set(updates),
    "Add": lambda x, rows, updates: x.at[rows].add(updates),
    "Sub": lambda x, rows, updates: x.at[rows].add(-updates),
    "Mul": lambda x, rows, updates: x * _segment_prod(updates, rows, len(x)),
    "Div": lambda x, rows, updates: real_div(x, _segment_prod(updates, rows, len(x))),
    "Max": lambda x, rows, updates: mp.maximum(x, _segment_max(updates, rows, len(x))),
    "Min": lambda x, rows, updates: mp.minimum(x, _segment_min(updates, rows, len(x))),
}


def _at_coordinates(scatter: Callable[..., mp.Tensor]) -> Callable[..., mp.Tensor]:
    """`scatter`, for indices whose last dim has a coordinate for each of the first dims of `x`."""

    def scattered(x: Any, indices: Any, updates: Any) -> mp.Tensor:
        sizes = x.shape[: indices.shape[-1]]
        rows = mp.reshape(mp.arange(math.prod(sizes)), sizes)[_coordinates(indices)]
        return mp.reshape(scatter(mp.reshape(x, (math.prod(sizes), *x.shape[len(sizes) :])), rows, updates), x.shape)

    return scattered


class _Writes(Primitive):
    """Writes its result to its first input. A strategy and a precision apply to working out that new value."""

    _written = (0,)

    def __call__(self, *inputs: Any) -> Any:
        """Write, and return the variable."""
        return mp.assign(inputs[0], super().__call__(*inputs))


def _writing(name: str, function: Callable[..., mp.Tensor]) -> None:
    register(type(name, (_Writes,), {"compute": staticmethod(lambda *inputs, use_locking=False: function(*inputs))}))


def _at_attribute(scatter: Callable[..., mp.Tensor]) -> Callable[..., mp.Tensor]:
    return lambda x, updates, *, indices: scatter(x, mp.tensor(np.atleast_1d(indices)), updates)


_writing("Assign", lambda variable, value: mp.where(True, value, variable))
_writing("AssignAdd", mp.add)
_writing("AssignSub", mp.subtract)
for _name, _scatter in _SCATTERS.items():
    _writing(f"Scatter{_name}", _scatter)
    _writing(f"ScatterNd{_name}", _at_coordinates(_scatter))
    primitive(_at_coordinates(_scatter), f"TensorScatter{_name}")
for _name in "Update", "Add", "Sub":
    primitive(_at_attribute(_SCATTERS[_name]), f"Inplace{_name}")
primitives(
    {
        "GatherNd": lambda x, indices: x[_coordinates(indices)],
        "UnsortedSegmentSum": _segment_sum,
        "UnsortedSegmentMax": _segment_max,
        "UnsortedSegmentMin": _segment_min,
        "UnsortedSegmentProd": _segment_prod,
    }
)


@register
class InplaceAssign(_Writes):
    """Assigns, and returns its third input."""

    compute = staticmethod(PRIMITIVES["Assign"].compute)

    def __call__(self, *inputs: Any) -> Any:
        """Write `value` to `variable`, and return `out`."""
        variable, value, out = inputs
        super().__call__(variable, value)
        return out
