"""The DataLoader."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from mpipar._base import dtypes
from mpipar._base.digest import array_digest, text_digest
from mpipar._base.errors import ArgumentError, DTypeError, MismatchError, ShardingError
from mpipar._ir.context import now
from mpipar._partition.calls import move
from mpipar._runtime.consensus import agree, from_all_ranks
from mpipar._sharding.layout import Layout, TensorType, make_layout
from mpipar._sharding.placements import Placements, Shard
from mpipar._tensor.host import as_array, holding
from mpipar._tensor.mesh import ProcessMesh, layout_from
from mpipar._tensor.tensor import Tensor, read, wrap
from mpipar._transforms.trees import Structure, flatten, plain_mappings, unflatten
from mpipar.io._datasets import as_source, describe, unlike
from mpipar.io._shuffle import shuffled
from mpipar.io._together import together


class _Part(NamedTuple):
    """What a rank tells the others about the rows that it has read."""

    first: int
    structure: Structure
    fields: list[tuple[str, tuple[int, ...]]]
    form: str
    digest: int


class DataLoader:
    """Batches of a dataset as Tensors: the same batches on any rank count, of which each rank reads only its rows.

    A loop over it runs to the end of the present epoch. It remembers its position, so a new loop goes on where the
    last one was left, and so does a loop after `mp.load`.

    Args:
        dataset: An array or a memory map; a tuple or a dict of them; or anything with `__len__` and `__getitem__`
            whose items are arrays or numbers, or tuples or dicts of them. A batch is nested as an item is.
        global_batch: The rows of a batch, on all ranks together.
        mesh: The ranks that hold the batches. By default all ranks hold them whole.
        placements: For every tensor of a batch. One that lacks a dim that they cut is replicated instead.
        shuffle: Take the items in a new random order in each epoch.
        seed: Chooses these orders, without using the random stream.
        drop_last: Leave out an epoch's last batch if it is short. It is never padded.
        collate_fn: Makes a batch of a list of items, which may then be anything: `pad_batch`, for one. Every rank reads
            and collates all the items, and keeps its blocks. Arrays and lists of numbers in the result become Tensors.

    Attributes:
        epoch: The number of epochs whose last batch has been handed out.
    """

    def __init__(
        self,
        dataset: Any,
        global_batch: int,
        mesh: ProcessMesh | None = None,
        placements: Placements | None = None,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        if collate_fn is not None and not callable(collate_fn):
            raise DTypeError(f"collate_fn is a function of a list of items, not a {type(collate_fn).__name__}")
        self._collate = collate_fn
        if not all(isinstance(number, int | np.integer) for number in (global_batch, seed)) or global_batch < 1:
            raise ArgumentError(f"global_batch (1 or more) and seed are whole numbers, not {global_batch!r}, {seed!r}")
        self._batch, self._shuffle, self._seed = int(global_batch), bool(shuffle), int(seed)
        self._least = self._batch if drop_last else 1
        self._layout = _widest_layout(mesh, placements)
        self.epoch = self._position = 0
        with together("read the dataset"):
            self._source = as_source(dataset, collate_fn is not None)
            if self._source.size < self._least:
                raise ArgumentError(f"the dataset has {self._source.size} items, and a batch needs {self._least}")
        settings = self._batch, self._least, self._shuffle, self._seed, self._layout.digest, collate_fn is None
        cure = "give every rank the whole dataset (seed NumPy alike) and the same arguments"
        digest = text_digest(repr((settings, self._source.fingerprint())))
        agree(digest, "the dataset or the settings of a DataLoader", cure)

    def __len__(self) -> int:
        """The number of batches in a whole epoch."""
        return (self._source.size - self._least) // self._batch + 1

    def __iter__(self) -> Iterator[Any]:
        epoch = self.epoch
        while self.epoch == epoch:
            stop = min(self._position + self._batch, self._source.size)
            positions = np.arange(self._position, stop)
            batch = self._read(positions) if self._collate is None else self._collated(positions, self._collate)
            self._move_to(epoch, stop)
            yield batch

    def forever(self) -> Iterator[Any]:
        """The batches of one epoch after another."""
        while True:
            yield from self

    def state_dict(self) -> dict[str, Any]:
        """The position, counted in items, and what fixes their order."""
        order = {"size": self._source.size, "shuffle": self._shuffle, "seed": self._seed}
        return order | {"epoch": self.epoch, "position": self._position}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`, with its seed. The batch size and the mesh may have changed."""
        if problem := self._misfit(state):
            raise ArgumentError(f"the state does not fit this loader: {problem}")
        self._seed = state["seed"]
        self._move_to(state["epoch"], state["position"])

    def _misfit(self, state: Any) -> str | None:
        own = self.state_dict()
        if not isinstance(state, Mapping) or any(type(state.get(key)) is not type(own[key]) for key in own):
            return f"it needs {', '.join(own)}"
        if (state["size"], state["shuffle"]) != (own["size"], own["shuffle"]):
            saved, present = (f"{x['size']:,} items with shuffle={x['shuffle']}" for x in (state, own))
            return f"it was saved for {saved}, not {present}; use the same data"
        return None if 0 <= state["position"] < own["size"] else "its position lies outside the dataset"

    def _move_to(self, epoch: int, position: int) -> None:
        is_over = self._source.size - position < self._least
        self.epoch, self._position = (epoch + 1, 0) if is_over else (epoch, position)

    def _type(self, shape: tuple[int, ...], dtype: Any) -> TensorType:
        dims = (self._layout.dims + ((),) * len(shape))[: len(shape)]
        return TensorType(shape, dtypes.as_dtype(dtype), make_layout(self._layout.grid, dims))

    def _rows(self, positions: np.ndarray) -> np.ndarray:
        return shuffled(positions, self._source.size, self._seed, self.epoch) if self._shuffle else positions

    def _collated(self, positions: np.ndarray, collate: Callable[[list[Any]], Any]) -> Any:
        """A row of the result may depend on all the items, as its length does after padding."""
        with together("read the dataset"):
            items = [self._source.item(row) for row in self._rows(positions).tolist()]
        batch = collate(items)
        leaves: list[Any] = []
        with together("collate a batch"):
            structure = flatten(plain_mappings(batch), leaves, _is_list_of_numbers)
            arrays = {at: as_array(x) for at, x in enumerate(leaves) if _is_array(x) or _is_list_of_numbers(x)}
            types = {at: self._type(array.shape, array.dtype) for at, array in arrays.items()}
        digest = hash(tuple((at, types[at].digest, array_digest(array)) for at, array in arrays.items()))
        agree(digest, "the result of collate_fn", "make it depend only on its items, and those only on their indices")
        for at, x in enumerate(leaves):
            if at in arrays:
                box = types[at].box(now.engine.rank)
                block = arrays[at][box.slices] if box else np.empty(types[at].local_shape(now.engine.rank))
                leaves[at] = wrap(holding(types[at], block, digest + at))
            elif isinstance(x, Tensor):
                leaves[at] = wrap(move(read(x), self._type(x._value.shape, x.dtype).layout, "a batch"))
        return unflatten(structure, leaves)

    def _read(self, positions: np.ndarray) -> Any:
        rank, count = now.engine.rank, len(positions)
        box = self._type((count,), dtypes.int64).box(rank)
        rows = self._rows(positions[:1] if now.engine.records else positions[box.slices if box else slice(0)])
        part: _Part | None = None
        arrays: list[np.ndarray] = []
        with together("read the dataset"):
            if len(rows):
                structure, arrays = self._source.read(rows)
                fields = [(dtypes.as_dtype(array.dtype).name, array.shape[1:]) for array in arrays]
                digest = hash(tuple(map(array_digest, arrays)))
                part = _Part(int(rows[0]), structure, fields, describe([array[0] for array in arrays]), digest)
        parts = _consistent([part for part in from_all_ranks(part, "a batch") if part is not None])
        digest, tensors = hash(tuple(part.digest for part in parts)), []
        for index, (dtype, shape) in enumerate(parts[0].fields):
            type = self._type((count, *shape), dtype)
            box = type.box(rank)
            block = (
                arrays[index][(slice(None), *box.slices[1:])] if box and arrays else np.empty(type.local_shape(rank))
            )
            tensors.append(wrap(holding(type, block, digest + index)))
        return unflatten(parts[0].structure, tensors)


def _is_array(x: Any) -> bool:
    holds_no_numbers = isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "OUS"
    return hasattr(x, "__array__") and not isinstance(x, Tensor) and not holds_no_numbers


def _is_list_of_numbers(x: Any) -> bool:
    if type(x) is not list or not x:
        return False
    if all(isinstance(entry, int | float | np.number | np.bool_) for entry in x):
        return True
    return all(map(_is_list_of_numbers, x)) and len(set(map(len, x))) == 1


def _widest_layout(mesh: ProcessMesh | None, placements: Placements | None) -> Layout:
    """The layout of a tensor that has every dim that `placements` cut."""
    given = placements.values() if isinstance(placements, Mapping) else placements
    dims = [p.dim for p in given if isinstance(p, Shard)] if hasattr(given, "__iter__") else []  # type: ignore[union-attr]
    layout = layout_from(mesh, placements, max([0, *dims]) + 1) if min(dims, default=0) >= 0 else None
    if layout is None or layout.pending:
        raise ShardingError(f"a loader places batches by Replicate() and Shard(dim) with dim >= 0, not {placements}")
    return layout


def _consistent(parts: list[_Part]) -> list[_Part]:
    digests: dict[int, int] = {}
    for part in parts:
        if (part.structure, part.fields) != (parts[0].structure, parts[0].fields):
            raise unlike(parts[0].first, parts[0].form, part.first, part.form)
        if digests.setdefault(part.first, part.digest) != part.digest:
            raise MismatchError(
                f"ranks that hold the same rows of a batch, from item {part.first} on, read different values; "
                "make an item depend only on its index, and seed any randomness in the dataset with that index"
            )
    return parts
