"""`x[key]` and `x.at[key]`, with NumPy's rules. A key is a slice of every dim, then one lookup for all its arrays."""

import math
from numbers import Integral
from typing import Any

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import DTypeError, IndexingError, ShapeError, TraceError
from mpipar._base.location import user_line
from mpipar._ir.context import now
from mpipar._ir.graph import Value
from mpipar._ops.indexing import checked, picked_along
from mpipar._ops.operator import operator
from mpipar._ops.pointwise import maximum, minimum, where
from mpipar._ops.shapes import flatten, moveaxis, ravel, reshaped
from mpipar._ops.widening import widening
from mpipar._partition.decompositions import replaced, slice_or_look_up
from mpipar._primitives import movement
from mpipar._primitives.indexing import put, scatter
from mpipar._sharding.layout import Shape
from mpipar._tensor.host import as_array
from mpipar._tensor.operands import Operand, as_shape, as_tensor, as_value, is_scalar
from mpipar._tensor.registry import METHODS
from mpipar._tensor.tensor import Tensor, read, wrap


def _entry(entry: Any) -> Any:
    """None, an ellipsis, a slice, an int, or an array or Tensor of integers or bools."""
    if entry is None or entry is ... or isinstance(entry, slice):
        return entry
    if isinstance(entry, Integral) and not isinstance(entry, bool):
        return int(entry)
    try:
        array = entry if isinstance(entry, Tensor) else as_array(entry)
    except DTypeError:
        array = None
    if array is not None and not array.size and isinstance(entry, list | tuple):
        array = array.astype(dtypes.int64)
    if array is None or array.dtype.kind not in "biu":
        found = type(entry).__name__ if array is None else array.dtype
        raise IndexingError(
            f"an index is an integer, a slice, None, '...', or integers or bools in an array, not {found}"
        )
    return array


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, Tensor | np.ndarray) and entry.dtype == dtypes.bool_


def _dims_taken(entry: Any) -> int:
    return 0 if entry is None or entry is ... else entry.ndim if _is_mask(entry) else 1


def _true_places(mask: Tensor | np.ndarray, shape: Shape) -> tuple[np.ndarray, ...]:
    if len(mask.shape) != len(shape) or any(own not in (size, 0) for own, size in zip(mask.shape, shape)):
        raise IndexingError(f"a mask of shape {mask.shape} does not fit the dims {shape} that it selects from")
    if isinstance(mask, Tensor):
        if now.engine.records:
            raise TraceError(
                f"the shape that the mask at {user_line()} selects depends on data, which jit and dry_run do not have; "
                "use mp.where(mask, x, 0), which keeps the shape"
            )
        mask = Tensor.numpy(mask)
    return np.nonzero(np.atleast_1d(mask))


def _range(entry: int | slice, size: int) -> range:
    try:
        taken = range(size)[entry]
    except IndexError:
        raise IndexingError(f"index {entry} is out of range for a dim of size {size} (at {user_line()})") from None
    except TraceError:
        raise
    except (TypeError, ValueError):
        raise IndexingError(f"a slice needs whole numbers or None, and a step other than 0, not {entry}") from None
    return range(taken, taken + 1) if isinstance(taken, int) else taken or range(0)


class _Selection:
    """What a key selects from a tensor, as a linear map (`of`) and its transpose (`spread`), or to write to."""

    def __init__(self, x: Tensor, key: Any) -> None:
        self._value = read(x)
        self._ranges: list[range] = []
        self._sizes: list[int] = []
        """The shape after slicing, without the dims of integers and with those of Nones."""
        self._arrays: dict[int, Tensor] = {}
        """For dims of that shape, the indices into them."""
        self._axis = 0
        """Where the dims of the arrays go in the result."""
        self._read(key)
        self._index = self._merged_index()
        rest = [size for dim, size in enumerate(self._sizes) if dim not in self._arrays]
        self._before, self._after = tuple(rest[: self._axis]), tuple(rest[self._axis :])
        self._looked_up = tuple(self._sizes[dim] for dim in self._arrays)
        self._places = range(self._axis, self._axis + len(self._arrays))
        self.shape = as_shape(self._before + (() if self._index is None else self._index.shape) + self._after)

    def _read(self, key: Any) -> None:
        entries = [_entry(entry) for entry in (key if isinstance(key, tuple) else [key])]
        shape, ellipses = self._value.shape, sum(entry is ... for entry in entries)
        spare = len(shape) - sum(map(_dims_taken, entries))
        if spare < 0 or ellipses > 1:
            raise IndexingError(f"too many indices for shape {shape}: use one for each dim, and '...' at most once")
        scalars_and_arrays = [at for at, entry in enumerate(entries) if isinstance(entry, int | Tensor | np.ndarray)]
        together = not scalars_and_arrays or scalars_and_arrays[-1] - scalars_and_arrays[0] < len(scalars_and_arrays)
        has_arrays = any(isinstance(entry, Tensor | np.ndarray) for entry in entries)
        for entry in entries if ellipses else [*entries, ...]:
            dim = len(self._ranges)
            if entry is None:
                self._sizes.append(1)
            elif entry is ...:
                self._ranges += map(range, shape[dim : dim + spare])
                self._sizes += shape[dim : dim + spare]
            elif isinstance(entry, int | slice):
                self._ranges.append(_range(entry, shape[dim]))
                self._sizes += [len(self._ranges[-1])] * isinstance(entry, slice)
            else:
                sizes = shape[dim : dim + _dims_taken(entry)]
                self._ranges += map(range, sizes)
                for index, size in zip(_true_places(entry, sizes) if _is_mask(entry) else [entry], sizes or (1,)):
                    self._arrays[len(self._sizes)] = checked(index, size)
                    self._sizes.append(size)
        if has_arrays and together:
            self._axis = min(self._arrays)

    def _merged_index(self) -> Tensor | None:
        """One index into the dims of all the arrays, merged."""
        shapes = [index.shape for index in self._arrays.values()]
        try:
            np.broadcast_shapes(*shapes)
        except ValueError:
            raise IndexingError(f"index arrays must broadcast together, but have the shapes {shapes}") from None
        merged = None
        for dim, index in self._arrays.items():
            merged = index if merged is None else merged * self._sizes[dim] + index
        return merged

    def of(self, x: Tensor) -> Tensor:
        """The selected elements."""
        return self._sliced(x) if self._index is None else picked_along(self._table(x), self._index, self._axis)

    def spread(self, values: Tensor) -> Tensor:
        """A tensor of zeros, to whose selected elements `values` are added."""
        hint, values = self._value, self._scattered(values, "sum")
        if self._slices_nothing():
            return values
        return wrap(movement.embed(read(values), ranges=tuple(self._ranges), shape=self._value.shape, hint=hint))

    def written(self, x: Tensor, values: Tensor) -> Tensor:
        """`x`, whose selected elements are `values`."""
        values = wrap(movement.broadcast(read(values), shape=self.shape))
        if self._index is not None:
            rows = reshaped(values, (*self._before, self._index.size, *self._after))
            values = self._from_table(put(read(rows), read(ravel(self._index)), read(self._table(x)), axis=self._axis))
        part = read(reshaped(values, tuple(map(len, self._ranges))))
        is_all = self._index is not None and self._slices_nothing()
        return wrap(part if is_all else replaced(read(x), tuple(self._ranges), part))

    def bounded(self, x: Tensor, values: Tensor, kind: str) -> Tensor:
        """`x`, whose selected elements are the "max" or the "min" of themselves and `values`."""
        combine, bounds = maximum if kind == "max" else minimum, self._scattered(values, kind)
        if self._slices_nothing():
            return combine(x, bounds)
        part = combine(reshaped(self._sliced(x), bounds.shape), bounds)
        return wrap(replaced(read(x), tuple(self._ranges), read(part)))

    def _scattered(self, values: Tensor, kind: str) -> Tensor:
        """For each element of the slice, the reduction of the `values` that land on it."""
        values = wrap(movement.broadcast(read(values), shape=self.shape))
        if self._index is not None:
            count, lead, trail = self._index.size, self._before, self._after
            has_same_dims = list(self._arrays) == [self._axis] and tuple(self._sizes) == self._value.shape
            table = scatter(
                read(reshaped(values, (*lead, count, *trail))),
                read(reshaped(self._index, (1,) * len(lead) + (count,) + (1,) * len(trail))),
                axis=self._axis,
                shape=(*lead, math.prod(self._looked_up), *trail),
                kind=kind,
                hint=self._value if has_same_dims else None,
            )
            values = self._from_table(table)
        return reshaped(values, tuple(map(len, self._ranges)))

    def _slices_nothing(self) -> bool:
        return self._ranges == list(map(range, self._value.shape))

    def _sliced(self, x: Tensor) -> Tensor:
        return reshaped(wrap(slice_or_look_up(read(x), tuple(self._ranges))), tuple(self._sizes))

    def _table(self, x: Tensor) -> Tensor:
        """The slice of `x`, with the dims of all the arrays merged into one at `_axis`."""
        return flatten(moveaxis(self._sliced(x), list(self._arrays), self._places), self._places[0], self._places[-1])

    def _from_table(self, table: Value) -> Tensor:
        parted = reshaped(wrap(table), self._before + self._looked_up + self._after)
        return moveaxis(parted, self._places, list(self._arrays))


@operator
def getitem(x: Operand, key: Any) -> Tensor:
    """`x[key]`, for any key that NumPy takes. A mask that is a Tensor is gathered, and cannot be used under `jit`."""
    x = as_tensor(x)
    return _Selection(x, key).of(x)


class At:
    """`x.at[key]`: makes copies of `x` in which `x[key]` has changed. They keep the dtype and the cuts of `x`."""

    def __init__(self, x: Tensor, key: Any = ...) -> None:
        self._x, self._key = x, key

    def __getitem__(self, key: Any) -> "At":
        return At(self._x, key)

    def set(self, value: Operand) -> Tensor:
        """With `value` in the selected places. Where the key repeats a place, the last wins."""
        x = as_tensor(self._x)
        if (mask := self._plain_mask(value)) is not None:
            return where(mask, wrap(as_value(value, x.dtype)), x)
        selection = _Selection(x, self._key)
        return selection.written(x, _fitted(wrap(as_value(value, x.dtype)).astype(x.dtype), selection.shape))

    def add(self, value: Operand) -> Tensor:
        """With `value` added to the selected places, as many times as the key names each."""
        return _add_at(as_tensor(self._x), value, self._key, self._plain_mask(value))

    def max(self, value: Operand) -> Tensor:
        """With the largest of each selected element and all the values that land on it. Ties share the gradient."""
        return self._bounded(value, "max")

    def min(self, value: Operand) -> Tensor:
        """The same with the smallest."""
        return self._bounded(value, "min")

    def _bounded(self, value: Operand, kind: str) -> Tensor:
        x = as_tensor(self._x)
        if x.dtype in dtypes.COMPLEX:
            raise DTypeError(f"complex numbers have no {kind}; take that of .real or abs() of them")
        bound = wrap(as_value(value, x.dtype))
        if (mask := self._plain_mask(value)) is not None:
            return where(mask, (maximum if kind == "max" else minimum)(x, bound), x)
        selection = _Selection(x, self._key)
        return selection.bounded(x, _fitted(bound, selection.shape), kind)

    def _plain_mask(self, value: Operand) -> Tensor | None:
        """The key, ready to broadcast, if it is one mask and `value` one number. That needs no data and no gather."""
        x, key = self._x, self._key
        is_number = is_scalar(value) or (isinstance(value, Tensor) and not value.ndim)
        if not is_number or not _is_mask(key):
            return None
        mask, shape = as_tensor(key), as_tensor(x).shape
        return reshaped(mask, mask.shape + (1,) * (x.ndim - mask.ndim)) if mask.shape == shape[: mask.ndim] else None


@widening(floating=False)
def _add_at(x: Tensor, value: Operand, key: Any, mask: Tensor | None) -> Tensor:
    if mask is not None:
        return where(mask, x + wrap(as_value(value, x.dtype)), x)
    selection = _Selection(x, key)
    addend = wrap(as_value(value, x.dtype)).astype(dtypes.int32 if x.dtype == dtypes.bool_ else x.dtype)
    return x + selection.spread(_fitted(addend, selection.shape))


def _fitted(given: Tensor, shape: Shape) -> Tensor:
    """`given` without the leading dims of size 1 that would keep it from broadcasting to `shape`."""
    surplus = max(given.ndim - len(shape), 0)
    if any(size not in (1, wanted) for size, wanted in zip(given.shape[::-1], shape[::-1] + (1,) * surplus)):
        raise ShapeError(f"cannot write values of shape {given.shape} to a selection of shape {shape}")
    return reshaped(given, given.shape[surplus:])


METHODS["at"] = At
