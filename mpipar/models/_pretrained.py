"""GPT-2's weights as `transformers` stores them: safetensors files with other keys than ours."""

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from mpipar._tensor.tensor import Tensor
from mpipar._tensor.world import rank
from mpipar.io._blocks import CheckedReader, Stored
from mpipar.io._checkpoint import check_fit, install
from mpipar.io._errors import FormatError, MissingFileError, listed
from mpipar.io._hub import model_folder, read_json, write_into
from mpipar.io._safetensors import CHECKSUMS, Entry, read_header, write_file
from mpipar.io._together import PathLike, by_rank_zero, together
from mpipar.models._config import CONFIG, config_text

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_PREFIX = "transformer."
_TABLE, _HEAD = "wte.weight", "lm_head.weight"
_COMPARED_BYTES = 1 << 24
_FUSED = ("query", "key", "value")
_LAYERS = dict.fromkeys(_FUSED, "attn.c_attn") | {
    "tokens": "wte",
    "positions": "wpe",
    "attention_norm": "ln_1",
    "output": "attn.c_proj",
    "feed_forward_norm": "ln_2",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
    "norm": "ln_f",
    "head": "lm_head",
}
_MASKS = re.compile(r".*\.attn\.(masked_)?bias")
_OWN_MODULES = ("wte", "wpe", "h", "ln_f", "lm_head")


def _weights(state: Mapping[str, Tensor]) -> Iterator[Entry]:
    for path, tensor in state.items():
        *owner, layer, kind = path.split(".")
        if layer not in _LAYERS:
            raise FormatError(f"GPT-2 has no place for {path!r}; use mp.save and mp.load for a model that has more")
        key = f"{f'h.{owner[1]}.' if owner[:1] == ['blocks'] else ''}{_LAYERS[layer]}.{kind}"
        parts, index = (len(_FUSED), _FUSED.index(layer)) if layer in _FUSED else (1, 0)
        yield Entry(tensor, key, (*tensor.shape[:-1], parts * tensor.shape[-1]), index * tensor.shape[-1])


def _arrays(weights: list[Entry]) -> dict[str, tuple[np.dtype, tuple[int, ...]]]:
    return {weight.key: (weight.tensor.dtype, weight.shape) for weight in weights}


class WeightFiles:
    """The arrays in a model's files, by their keys without the prefix.

    Args:
        name_or_folder: As for `from_pretrained`.
        config: The model's settings, from `read_config`.

    Attributes:
        tied: Whether the output layer is the token table. As in `transformers`, a tied table may be stored under
            either key or both, and a file in which the two differ is untied whatever its config says.
    """

    def __init__(self, name_or_folder: PathLike, config: dict[str, Any]) -> None:
        self._arrays: dict[str, Stored] = {}
        self._paths: dict[str, Path] = {}
        named = config.get("transformers_weights")
        self._folder, paths = _weight_files(name_or_folder, [named] if named else [_WEIGHTS, _INDEX])
        with together(f"read {self._folder}"):
            unused = [key for path in paths for key in self._add(path)]
        if unused and rank() == 0:
            warnings.warn(f"{name_or_folder} has tensors that GPT does not use: {listed(unused)}", stacklevel=3)
        self.tied = bool(config["tie_word_embeddings"])
        if self.tied and {_TABLE, _HEAD} <= self._arrays.keys():
            self.tied = by_rank_zero(self._has_equal_tables, f"read {self._folder}")
        if self.tied and _HEAD in self._arrays:
            self._arrays.setdefault(_TABLE, self._arrays.pop(_HEAD))
            self._paths.setdefault(_TABLE, self._paths.pop(_HEAD))

    def _add(self, path: Path) -> list[str]:
        """Note the arrays of one file, and return the keys of those of other heads, such as a classifier."""
        with open(path, "rb") as file:
            arrays = read_header(file, path)[0]
        unused = []
        for full_key, stored in arrays.items():
            key = full_key.removeprefix(_PREFIX)
            if key.partition(".")[0] not in _OWN_MODULES:
                unused.append(repr(full_key))
            elif key in self._arrays:
                raise FormatError(f"{key!r} is stored twice, in {self._paths[key]} and {path}; remove one")
            elif not _MASKS.fullmatch(key):
                self._arrays[key], self._paths[key] = stored, path
        return unused

    def _has_equal_tables(self) -> bool:
        table, head = self._arrays[_TABLE], self._arrays[_HEAD]
        if table.shape != head.shape:
            return False

        def piece(key: str, start: int, count: int) -> np.ndarray:
            stored = self._arrays[key]
            return np.fromfile(
                self._paths[key], stored.dtype, count, offset=stored.offset + start * stored.dtype.itemsize
            )

        size, step = table.nbytes // table.dtype.itemsize, _COMPARED_BYTES // table.dtype.itemsize
        spans = [(start, min(step, size - start)) for start in range(0, size, step)]
        return all(np.array_equal(piece(_TABLE, *span), piece(_HEAD, *span)) for span in spans)

    def load(self, state: Mapping[str, Tensor]) -> None:
        """Fill a GPT's `state_dict`. Each rank reads its blocks straight from the files."""
        folder, arrays, reader = self._folder, self._arrays, CheckedReader()
        with together(f"read {folder}"), ExitStack() as stack:
            opened = {path: stack.enter_context(open(path, "rb")) for path in set(self._paths.values())}
            files: dict[str, BinaryIO] = {key: opened[path] for key, path in self._paths.items()}
            weights = list(_weights(state))
            check_fit(folder, _arrays(weights), arrays, strict=True)
            new = [
                (tensor, reader.read(files[key], key, arrays[key]._replace(column=column), tensor._value.type))
                for tensor, key, _, column in weights
            ]
        reader.verify(folder, f"write the file again without the entry {CHECKSUMS} of its metadata")
        install(new)


def _weight_files(name_or_folder: PathLike, candidates: list[str]) -> tuple[Path, list[Path]]:
    """The folder, and the first of `candidates` that it has or, if that is an index, the files that it lists."""
    folder = model_folder(name_or_folder, candidates)
    with together(f"read {folder}"):
        first = next((folder / name for name in candidates if (folder / name).exists()), None)
        if first is None:
            raise MissingFileError(
                f"there is no {candidates[0]} in {folder}; convert pickled weights, which are never opened"
            )
        if first.suffix != ".json":
            return folder, [first]
        weight_map = read_json(first).get("weight_map")
        if not isinstance(weight_map, dict) or not weight_map:
            raise FormatError(f"{first} is damaged: it has no weight_map")
    names = sorted({Path(str(name)).name for name in weight_map.values()})
    folder = model_folder(name_or_folder, names)
    return folder, [folder / name for name in names]


def save_folder(folder: PathLike, config: dict[str, Any], state: Mapping[str, Tensor]) -> None:
    """Write the files from which `transformers` makes a GPT2LMHeadModel."""
    weights = [w if w.key == _HEAD else w._replace(key=_PREFIX + w.key) for w in _weights(state)]
    write_file(write_into(folder, CONFIG, config_text(config)) / _WEIGHTS, weights, {"format": "pt"})
