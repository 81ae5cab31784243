"""Datasets. Their rows are tuples of NumPy arrays, so each rank may read others."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, count, islice
from typing import Any

import numpy as np

import mpipar as mp
from mpipar.compat._foreign import refuse, require
from mpipar.compat.mindspore._tensor import Tensor

Row = tuple[np.ndarray, ...]


class Dataset:
    """Named columns. `rows(is_joint)` makes one pass over them, which has `size` rows if that is known.

    A joint pass is one that all ranks make. Those are shuffled apart from the others, which one rank may make alone.
    """

    def __init__(self, rows: Callable[[bool], Iterable[Row]], names: Sequence[str], size: int | None) -> None:
        self._rows, self._names, self._size = rows, list(names), size

    def get_col_names(self) -> list[str]:
        """The names of the columns."""
        return self._names

    def get_dataset_size(self) -> int:
        """The rows of one pass."""
        return sum(1 for _ in self._rows(False)) if self._size is None else self._size

    def batch(self, batch_size: int, drop_remainder: bool = False) -> "Dataset":
        """With `batch_size` rows stacked into each."""
        if batch_size < 1:
            raise mp.ArgumentError(f"batch_size must be at least 1, not {batch_size}")

        def batches(is_joint: bool) -> Iterator[Row]:
            rows = iter(self._rows(is_joint))
            while len(taken := list(islice(rows, batch_size))) >= (batch_size if drop_remainder else 1):
                yield tuple(map(np.stack, zip(*taken)))

        spare = 0 if drop_remainder else batch_size - 1
        return Dataset(batches, self._names, self._size and (self._size + spare) // batch_size)

    def repeat(self, count: int) -> "Dataset":
        """With `count` passes in each."""
        require("count >= 1", count >= 1, True)
        size = self._size and self._size * count
        return Dataset(lambda is_joint: chain.from_iterable(map(self._rows, [is_joint] * count)), self._names, size)

    def map(self, operations: Any, input_columns: Any = None) -> "Dataset":
        """With a function, or each of a list, applied to some columns: by default, to the first."""
        chosen = [input_columns] if isinstance(input_columns, str) else input_columns or self._names[:1]
        places = [self._names.index(name) for name in chosen]

        def mapped(row: Row) -> Row:
            values = tuple(row[place] for place in places)
            for operation in operations if isinstance(operations, list) else [operations]:
                values = _as_row(operation(*values))
            new = dict(zip(places, values, strict=True))
            return tuple(new.get(place, x) for place, x in enumerate(row))

        return Dataset(lambda is_joint: map(mapped, self._rows(is_joint)), self._names, self._size)

    def create_tuple_iterator(self, *, num_epochs: int = -1, output_numpy: bool = False) -> Iterator[list[Any]]:
        """One pass. Tensors are global, so ranks that read different rows need `output_numpy`, or a `Model`."""
        return ([x if output_numpy else Tensor(x) for x in row] for row in self._rows(False))

    def create_dict_iterator(self, num_epochs: int = -1, output_numpy: bool = False) -> Iterator[dict[str, Any]]:
        """One pass, with the columns by name."""
        return (dict(zip(self._names, row)) for row in self.create_tuple_iterator(output_numpy=output_numpy))

    def __iter__(self) -> Iterator[list[Any]]:
        return self.create_tuple_iterator()

    def __getattr__(self, name: str) -> Any:
        refuse(f"Dataset.{name}")


def _as_row(item: Any) -> Row:
    return tuple(map(np.asarray, item if isinstance(item, tuple | list) else [item]))


class GeneratorDataset(Dataset):
    """The rows of a sequence, of an iterable, or of a function that returns one.

    A sequence is shuffled unless `shuffle` is False, anew on each pass and alike on all ranks. Shard `shard_id` has
    every `num_shards`th row, and the first rows fill up the shards that would be short.
    """

    def __init__(
        self,
        source: Any,
        column_names: Any,
        *,
        num_parallel_workers: int = 1,
        shuffle: bool | None = None,
        num_shards: int | None = None,
        shard_id: int | None = None,
    ) -> None:
        names = [column_names] if isinstance(column_names, str) else column_names
        shards, shard = num_shards or 1, shard_id or 0
        if (num_shards is None) != (shard_id is None) or shard not in range(shards):
            raise mp.ArgumentError(f"shard_id={shard_id} and {num_shards=} go together, and the first is smaller")
        if not hasattr(source, "__getitem__"):
            if shuffle or num_shards:
                raise mp.ArgumentError("only a source with __getitem__ and __len__ can be shuffled or sharded")
            super().__init__(lambda _: map(_as_row, source() if callable(source) else source), names, None)
            return
        size, passes = -(-len(source) // shards), {False: count(0, 2), True: count(1, 2)}
        seed = 0 if shuffle is False else mp.random.integers((), 2**31).item()

        def rows(is_joint: bool) -> Iterator[Row]:
            order = np.arange(len(source))
            if shuffle is not False:
                np.random.default_rng([seed, next(passes[is_joint])]).shuffle(order)
            return (_as_row(source[int(index)]) for index in np.resize(order, size * shards)[shard::shards])

        super().__init__(rows, names, size)


class NumpySlicesDataset(GeneratorDataset):
    """The rows of an array, or of a tuple or a dict of arrays."""

    def __init__(self, data: Any, column_names: Any = None, **options: Any) -> None:
        columns = list(data.values()) if isinstance(data, Mapping) else data if isinstance(data, tuple) else [data]
        names = list(data) if isinstance(data, Mapping) else [f"column_{index}" for index in range(len(columns))]
        super().__init__(list(zip(*columns, strict=True)), column_names or names, **options)
