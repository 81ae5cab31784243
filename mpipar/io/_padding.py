"""Stacks sequences of different lengths."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from mpipar._base.errors import ArgumentError, DTypeError, ShapeError
from mpipar.io._datasets import as_arrays, describe


def pad_batch(items: Sequence[Any], multiple: int = 32, value: Any = 0) -> Any:
    """Stack items, with each sequence padded at its end. It is a `collate_fn` for a DataLoader.

    Args:
        items: Sequences, which are arrays or lists of numbers, or tuples or dicts of sequences and numbers.
        multiple: Each field gets the least multiple of this that holds its longest sequence, so that `jit` sees few
            shapes. Only the first dim of a sequence is padded.
        value: What to pad with: a number, or a tuple or a dict with one for each field. A key that it lacks gets 0.

    Returns:
        NumPy arrays with a row for each item, nested as an item is.
    """
    if not isinstance(multiple, int | np.integer) or multiple < 1:
        raise ArgumentError(f"multiple is a whole number of at least 1, not {multiple!r}")
    if not isinstance(items, list | tuple) or not items:
        raise ArgumentError("pad_batch takes a list of one or more items; set its options with functools.partial")
    return _padded([as_arrays(item) for item in items], int(multiple), value, "item")


def _fields(item: Any) -> dict[Any, Any] | None:
    return dict(item) if isinstance(item, Mapping) else dict(enumerate(item)) if isinstance(item, tuple) else None


def _padded(items: list[Any], multiple: int, value: Any, name: str) -> Any:
    fields = [_fields(item) for item in items]
    if len({None if own is None else frozenset(own) for own in fields}) > 1:
        raise ShapeError(f"the items of a batch need the same fields, but differ in those of {name}")
    if fields[0] is None:
        return _stacked(items, multiple, value, name)
    if (values := _fields(value)) is None:
        values = dict.fromkeys(fields[0], value)
    if values.keys() - fields[0].keys() or (isinstance(value, tuple) and len(value) != len(fields[0])):
        raise ArgumentError(f"the pad values {value!r} do not fit the fields {list(fields[0])} of {name}")
    padded = {
        key: _padded([item[key] for item in items], multiple, values.get(key, 0), f"{name}[{key!r}]")
        for key in fields[0]
    }
    if isinstance(items[0], dict):
        return padded
    return type(items[0])(*padded.values()) if hasattr(items[0], "_fields") else tuple(padded.values())


def _stacked(arrays: list[np.ndarray], multiple: int, value: Any, name: str) -> np.ndarray:
    filled = [array for array in arrays if array.shape != (0,)] or arrays  # an empty list tells no dtype
    first = filled[0]
    for array in arrays:
        is_alike = (array.dtype, array.ndim, array.shape[1:]) == (first.dtype, first.ndim, first.shape[1:])
        if not is_alike and (array.shape != (0,) or not first.ndim):
            raise ShapeError(
                f"sequences may differ only in their length, but {name} is {describe([first])} and "
                f"{describe([array])}; convert them in the dataset"
            )
    if not first.ndim:
        return np.stack(arrays)
    if not isinstance(value, Real | np.generic):
        raise DTypeError(f"{name} is padded with a number, not with {value!r}")
    with np.errstate(all="ignore"):
        filler = np.array(value).astype(first.dtype)
    if first.dtype.kind in "biu" and filler.item() != value:
        raise DTypeError(f"{name} is {first.dtype}, which cannot hold the pad value {value}; convert it in the dataset")
    length = -(-max(1, *map(len, arrays)) // multiple) * multiple
    batch = np.full((len(arrays), length, *first.shape[1:]), filler, first.dtype)
    for row, array in zip(batch, arrays):
        if len(array):
            row[: len(array)] = array
    return batch
