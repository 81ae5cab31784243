"""`paddle.io`: datasets, samplers, and a loader that gives every rank the same global batches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

import mpipar as mp
from mpipar.compat._foreign import require, retyped, uncovered
from mpipar.compat.paddle._tensor import Tensor

__all__ = ["BatchSampler", "DataLoader", "Dataset", "RandomSampler", "Sampler", "SequenceSampler", "Subset"]
__all__ += ["TensorDataset"]
__getattr__ = uncovered("paddle.io")


class Dataset:
    """Base class. A subclass defines `__getitem__` and `__len__`."""


class TensorDataset(Dataset):
    """Item i has row i of each tensor."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        self.tensors = [np.asarray(x) for x in tensors]
        if len(lengths := {len(x) for x in self.tensors}) != 1:
            raise mp.ShapeError(f"the tensors of a dataset need one number of rows, not {sorted(lengths)}")

    def __getitem__(self, index: int) -> Any:
        return tuple(x[index] for x in self.tensors)

    def __len__(self) -> int:
        return len(self.tensors[0])


class Subset(Dataset):
    """The items of `dataset` at `indices`."""

    def __init__(self, dataset: Any, indices: Sequence[int]) -> None:
        self.dataset, self.indices = dataset, indices

    def __getitem__(self, index: int) -> Any:
        return self.dataset[self.indices[index]]

    def __len__(self) -> int:
        return len(self.indices)


class Sampler:
    """Base class of orders of indices. A subclass defines `__iter__`."""

    def __init__(self, data_source: Any = None) -> None:
        self.data_source = data_source

    def __len__(self) -> int:
        return len(self.data_source)


class SequenceSampler(Sampler):
    """The indices in order."""

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))


class RandomSampler(Sampler):
    """The indices in a new order each time. It is drawn from the one stream, so all ranks have the same."""

    def __iter__(self) -> Iterator[int]:
        return iter(np.random.default_rng(mp.random.integers((), 2**62).item()).permutation(len(self)).tolist())


class BatchSampler(Sampler):
    """Lists of `batch_size` indices: of `dataset`, or from `sampler`."""

    def __init__(
        self,
        dataset: Any = None,
        sampler: Any = None,
        shuffle: bool = False,
        batch_size: int = 1,
        drop_last: bool = False,
    ) -> None:
        if (dataset is None) == (sampler is None) or (shuffle and dataset is None):
            raise mp.ArgumentError("a BatchSampler takes either a dataset, which it may shuffle, or a sampler")
        if not isinstance(batch_size, int | np.integer) or batch_size < 1:
            raise mp.ArgumentError(f"batch_size is a whole number of at least 1, not {batch_size!r}")
        self.sampler = sampler if dataset is None else (RandomSampler if shuffle else SequenceSampler)(dataset)
        self.shuffle, self.batch_size, self.drop_last = shuffle, batch_size, drop_last

    def __iter__(self) -> Iterator[list[int]]:
        indices = iter(self.sampler)
        while batch := list(islice(indices, self.batch_size)):
            if len(batch) == self.batch_size or not self.drop_last:
                yield batch

    def __len__(self) -> int:
        return (len(self.sampler) + (0 if self.drop_last else self.batch_size - 1)) // self.batch_size


class DataLoader:
    """Batches of tensors, nested as an item is. Each loop over it is a whole epoch.

    The arguments on workers, buffers and places change nothing: each rank reads its own rows, when they are asked for.
    """

    def __init__(
        self,
        dataset: Any,
        feed_list: Any = None,
        places: Any = None,
        return_list: bool = True,
        batch_sampler: Any = None,
        batch_size: int = 1,
        shuffle: bool = False,
        drop_last: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        use_buffer_reader: bool = True,
        prefetch_factor: int = 2,
        use_shared_memory: bool = True,
        timeout: int = 0,
        worker_init_fn: Any = None,
        persistent_workers: bool = False,
    ) -> None:
        require("feed_list", feed_list, None)
        require("worker_init_fn", worker_init_fn, None)
        if batch_sampler is None:
            batch_sampler = BatchSampler(dataset, None, shuffle, batch_size, drop_last)
        elif (batch_size, shuffle, drop_last) != (1, False, False):
            raise mp.ArgumentError("with a batch_sampler, give batch_size, shuffle and drop_last to that")
        self.dataset, self.batch_sampler, self.collate_fn = dataset, batch_sampler, collate_fn
        self._found: list[mp.Tensor] | None = None

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        return self._batches()

    def __call__(self) -> Iterator[Any]:
        """The batches of one epoch."""
        return iter(self)

    def _batches(self, mesh: Any = None, placements: Any = None) -> Iterator[Any]:
        for indices in self.batch_sampler:
            mp.tensor(indices)  # ranks whose samplers disagree get an error
            items: Any = Subset(self.dataset, indices) if self.collate_fn else _Fields(self.dataset, indices)
            if self.collate_fn is None and self._has_tensors(indices[0]):  # all ranks must make a tensor together
                items = [items[at] for at in range(len(items))]
            (batch,) = mp.io.DataLoader(items, len(items), mesh, placements, collate_fn=self.collate_fn)
            yield each_tensor(lambda x: retyped(Tensor, x), batch)

    def _has_tensors(self, index: int) -> bool:
        """Whether the items hold tensors. Only the first that is asked for is looked at."""
        if self._found is None:
            self._found = []
            each_tensor(self._found.append, self.dataset[index])
        return bool(self._found)


class _Fields(Subset):
    """Items as `mp.io.DataLoader` takes them."""

    def __getitem__(self, index: int) -> Any:
        return _as_fields(super().__getitem__(index))


def _as_fields(item: Any) -> Any:
    """A list has fields as a tuple has, and Python's floats are float64."""
    if isinstance(item, Mapping):
        return {key: _as_fields(field) for key, field in item.items()}
    if isinstance(item, tuple | list):
        return tuple(map(_as_fields, item))
    return np.asarray(item)


def each_tensor(function: Callable[[Any], Any], batch: Any) -> Any:
    """`batch`, with `function` applied to each of its tensors, and lists for its tuples."""
    if isinstance(batch, dict):
        return {key: each_tensor(function, field) for key, field in batch.items()}
    if isinstance(batch, tuple | list):
        return [each_tensor(function, field) for field in batch]
    return function(batch) if isinstance(batch, mp.Tensor) else batch
