"""A model's weights as `transformers` stores them: safetensors files with other keys than ours."""

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from mpipar._tensor.tensor import Tensor
from mpipar._tensor.world import rank
from mpipar._transforms.gradients import no_grad
from mpipar.io._blocks import CheckedReader, Stored
from mpipar.io._checkpoint import check_fit, install
from mpipar.io._errors import FormatError, listed
from mpipar.io._hub import INDEX, WEIGHTS, weight_files, write_into
from mpipar.io._safetensors import CHECKSUMS, Entry, read_header, write_file
from mpipar.io._together import PathLike, by_rank_zero, together
from mpipar.models._config import CONFIG

_HEAD = "lm_head.weight"
_COMPARED_BYTES = 1 << 24


class Naming(NamedTuple):
    """How a family of models keeps its weights in files."""

    model: str
    prefix: str
    """Of all keys but the head's. A file may lack it."""
    blocks: str
    outside: Mapping[str, str]
    inside: Mapping[str, str]
    """The files' names for our layers, outside the blocks and inside them."""
    skipped: re.Pattern[str]
    """Constants that older files have."""
    fused: tuple[str, ...] = ()
    """Layers that lie side by side in one array."""
    transposes: bool = False
    """Whether a block's matrices are [out, in]."""


class _Weight(NamedTuple):
    """A tensor, as the part from `column` on of the array `key`, which has `shape`, or as that array's transpose."""

    tensor: Tensor
    key: str
    shape: tuple[int, ...]
    column: int
    is_transposed: bool


def _weights(state: Mapping[str, Tensor], naming: Naming) -> Iterator[_Weight]:
    for path, tensor in state.items():
        *owner, layer, kind = ["", *path.split(".")]
        is_inside = owner[1:2] == ["blocks"] and len(owner) > 2
        name = (naming.inside if is_inside else naming.outside).get(layer)
        if name is None or kind not in ("weight", "bias"):
            cure = "call nn.merge_lora first" if "lora" in kind else "use mp.save and mp.load for a model that has more"
            raise FormatError(f"the files of a {naming.model} have no place for {path!r}; {cure}")
        key = f"{naming.blocks}.{owner[2]}.{name}.{kind}" if is_inside else f"{name}.{kind}"
        parts, index = (len(naming.fused), naming.fused.index(layer)) if layer in naming.fused else (1, 0)
        shape = (*tensor.shape[:-1], parts * tensor.shape[-1])
        is_transposed = naming.transposes and is_inside and tensor.ndim == 2
        yield _Weight(tensor, key, shape[::-1] if is_transposed else shape, index * tensor.shape[-1], is_transposed)


def _as_read(stored: Stored, weight: _Weight) -> Stored:
    if weight.is_transposed:
        return stored._replace(shape=stored.shape[::-1], fortran=True)
    return stored._replace(column=weight.column)


class WeightFiles:
    """The arrays in a model's files, by their keys without the prefix.

    Args:
        name_or_folder: As for `from_pretrained`.
        config: The model's settings, from `read_config`.
        naming: That of the model's family.

    Attributes:
        tied: Whether the output layer is the token table. As in `transformers`, a tied table may be stored under
            either key or both, and a file in which the two differ is untied whatever its config says.
    """

    def __init__(self, name_or_folder: PathLike, config: dict[str, Any], naming: Naming) -> None:
        self._naming, self._table = naming, f"{naming.outside['tokens']}.weight"
        self._arrays: dict[str, Stored] = {}
        self._paths: dict[str, Path] = {}
        named = config.get("transformers_weights")
        self._folder, paths = weight_files(name_or_folder, [named] if named else [WEIGHTS, INDEX])
        with together(f"read {self._folder}"):
            unused = [key for path in paths for key in self._add(path)]
        if unused and rank() == 0:
            message = f"{name_or_folder} has tensors that {naming.model} does not use: {listed(unused)}"
            warnings.warn(message, stacklevel=3)
        self.tied = bool(config["tie_word_embeddings"])
        if self.tied and {self._table, _HEAD} <= self._arrays.keys():
            self.tied = by_rank_zero(self._has_equal_tables, f"read {self._folder}")
        if self.tied and _HEAD in self._arrays:
            self._arrays.setdefault(self._table, self._arrays.pop(_HEAD))
            self._paths.setdefault(self._table, self._paths.pop(_HEAD))

    def _add(self, path: Path) -> list[str]:
        """Note the arrays of one file, and return the keys of those of other heads, such as a classifier."""
        with open(path, "rb") as file:
            arrays = read_header(file, path)[0]
        naming, unused = self._naming, []
        for full_key, stored in arrays.items():
            key = full_key.removeprefix(naming.prefix)
            if naming.skipped.fullmatch(key):
                continue
            if key.partition(".")[0] not in (naming.blocks, *naming.outside.values()):
                unused.append(repr(full_key))
            elif key in self._arrays:
                raise FormatError(f"{key!r} is stored twice, in {self._paths[key]} and {path}; remove one")
            else:
                self._arrays[key], self._paths[key] = stored, path
        return unused

    def _has_equal_tables(self) -> bool:
        table, head = self._arrays[self._table], self._arrays[_HEAD]
        if table.shape != head.shape:
            return False

        def piece(key: str, start: int, count: int) -> np.ndarray:
            stored = self._arrays[key]
            return np.fromfile(
                self._paths[key], stored.dtype, count, offset=stored.offset + start * stored.dtype.itemsize
            )

        size, step = table.nbytes // table.dtype.itemsize, _COMPARED_BYTES // table.dtype.itemsize
        spans = [(start, min(step, size - start)) for start in range(0, size, step)]
        return all(np.array_equal(piece(self._table, *span), piece(_HEAD, *span)) for span in spans)

    def load(self, state: Mapping[str, Tensor]) -> None:
        """Fill a model's `state_dict`. Each rank reads its blocks straight from the files."""
        folder, arrays, reader = self._folder, self._arrays, CheckedReader()
        with together(f"read {folder}"), ExitStack() as stack:
            opened = {path: stack.enter_context(open(path, "rb")) for path in set(self._paths.values())}
            files: dict[str, BinaryIO] = {key: opened[path] for key, path in self._paths.items()}
            weights = list(_weights(state, self._naming))
            check_fit(folder, {w.key: (w.tensor.dtype, w.shape) for w in weights}, arrays, strict=True)
            new = [
                (w.tensor, reader.read(files[w.key], w.key, _as_read(arrays[w.key], w), w.tensor._value.type))
                for w in weights
            ]
        reader.verify(folder, f"write the file again without the entry {CHECKSUMS} of its metadata")
        install(new)


def save_folder(folder: PathLike, config: str, state: Mapping[str, Tensor], naming: Naming) -> None:
    """Write a model's `state_dict`, and the text of its config.json."""
    with no_grad():
        entries = [
            Entry(x.T if is_transposed else x, key if key == _HEAD else naming.prefix + key, shape, column)
            for x, key, shape, column, is_transposed in _weights(state, naming)
        ]
    write_file(write_into(folder, CONFIG, config) / WEIGHTS, entries, {"format": "pt"})
