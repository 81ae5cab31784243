"""Reads some rows of any kind of dataset."""

import copy
from collections.abc import Mapping, Sized
from typing import Any

import numpy as np

from mpipar._base.digest import array_digest
from mpipar._base.errors import DTypeError, ShapeError
from mpipar._tensor.host import as_array
from mpipar._tensor.tensor import Tensor
from mpipar._transforms.trees import Structure, flatten, unflatten

_SAMPLED_ROWS = 16


class Columns:
    """An array, or a tuple or dict of arrays with a row each for every item."""

    def __init__(self, structure: Structure, arrays: list[np.ndarray]) -> None:
        if len({array.shape[:1] for array in arrays}) > 1 or not arrays[0].ndim:
            raise ShapeError(f"the arrays of a dataset need one number of rows, not shapes {[a.shape for a in arrays]}")
        if any(array.dtype.kind == "O" for array in arrays):
            raise DTypeError("an array of objects cannot be stacked; give the loader a collate_fn, such as pad_batch")
        self._structure, self._arrays, self.size = structure, arrays, len(arrays[0])

    def fingerprint(self) -> object:
        """What ranks compare: a few rows, since the arrays may be far larger than memory."""
        step = -(-self.size // _SAMPLED_ROWS)
        return [(array.shape, array_digest(np.asarray(array)[::step])) for array in self._arrays]

    def read(self, rows: np.ndarray) -> tuple[Structure, list[np.ndarray]]:
        """How a batch is nested, and these rows of each of its arrays."""
        return self._structure, [np.asarray(array[rows]) for array in self._arrays]

    def item(self, row: int) -> Any:
        """A copy of one row of each array, nested as they are."""
        return unflatten(self._structure, [array[row].copy() for array in self._arrays])


class Items:
    """Anything with a length whose items are numbers, lists of them or arrays, or tuples or dicts of those."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self.size = dataset, len(dataset)

    def fingerprint(self) -> object:
        """What ranks compare."""
        return self.size

    def read(self, rows: np.ndarray) -> tuple[Structure, list[np.ndarray]]:
        """How a batch is nested, and these rows of each of its arrays."""
        items: list[list[np.ndarray]] = [[] for _ in rows]
        structures = [flatten(as_arrays(self._dataset[row]), item) for row, item in zip(rows.tolist(), items)]
        forms = [(structure, describe(item)) for structure, item in zip(structures, items)]
        for row, form in zip(rows, forms):
            if form != forms[0]:
                raise unlike(rows[0], forms[0][1], row, form[1])
        return structures[0], [np.stack(field) for field in zip(*items)]

    def item(self, row: int) -> Any:
        """An item as the dataset gives it."""
        return self._dataset[row]


class _Rows:
    """Columns of any kind, such as lists of strings or of sequences, as a list of items."""

    def __init__(self, structure: Structure, columns: list[Any]) -> None:
        lengths = [len(column) if isinstance(column, Sized) else None for column in columns]
        if len(set(lengths)) > 1 or None in lengths:
            raise ShapeError(f"the columns of a dataset need one number of rows, not {lengths}")
        self._structure, self._columns = structure, columns

    def __len__(self) -> int:
        return len(self._columns[0])

    def __getitem__(self, row: int) -> Any:
        return unflatten(self._structure, [copy.copy(column[row]) for column in self._columns])


def as_arrays(item: Any, name: str = "") -> Any:
    """`item` with an array for each of its fields."""
    if isinstance(item, Mapping):
        return {key: as_arrays(field, f"{name}[{key!r}]") for key, field in item.items()}
    if isinstance(item, tuple):
        fields = [as_arrays(field, f"{name}[{index}]") for index, field in enumerate(item)]
        return type(item)(*fields) if hasattr(item, "_fields") else tuple(fields)
    if isinstance(item, Tensor):
        raise DTypeError("the items of a dataset are read by some ranks only, so they must be arrays, not Tensors")
    try:
        return as_array(item)
    except DTypeError as error:
        if not name:
            raise
        cure = "leave it out, or handle it in a collate_fn"
        raise DTypeError(f"the field {name} is no array of numbers; {cure} ({error})") from None


def describe(fields: list[np.ndarray]) -> str:
    """The dtypes and shapes of one item."""
    return ", ".join(f"{field.dtype.name}{list(field.shape)}" for field in fields)


def unlike(row: int, form: str, other_row: int, other_form: str) -> ShapeError:
    """The error for two items that cannot be stacked."""
    return ShapeError(
        f"the items of a batch need the same fields, dtypes and shapes, but item {row} has {form} and item "
        f"{other_row} has {other_form}; convert them in the dataset, or pad them with collate_fn=mp.io.pad_batch"
    )


def as_source(dataset: Any, is_collated: bool) -> Columns | Items:
    """The reader for `dataset`. A list is a list of items, and a tuple or a dict holds columns."""
    if isinstance(dataset, Mapping) and not isinstance(dataset, dict) and isinstance(next(iter(dataset), 0), str):
        dataset = dict(dataset)  # a tokenizer's result, whose length counts its fields
    if isinstance(dataset, np.ndarray | tuple | dict):
        columns: list[Any] = []
        structure = flatten(dataset, columns, lambda x: not isinstance(x, tuple | dict))
        if is_collated and any(isinstance(x, list) or getattr(x, "dtype", None) == np.object_ for x in columns):
            return Items(_Rows(structure, columns))
        arrays: list[np.ndarray] = []
        structure = flatten(as_arrays(dataset), arrays)
        if arrays:
            return Columns(structure, arrays)
    if isinstance(dataset, Tensor) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise DTypeError(
            f"a dataset is an array, a tuple or dict of arrays, or has __len__ and __getitem__; "
            f"a {type(dataset).__name__} is none of these"
        )
    return Items(dataset)
