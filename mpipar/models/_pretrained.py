"""GPT-2 as `transformers` stores it: config.json, and safetensors files with other keys than ours."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from mpipar._tensor.tensor import Tensor
from mpipar.io._blocks import Stored, read_value, write_tensors
from mpipar.io._checkpoint import check_fit, install
from mpipar.io._errors import FormatError, MissingFileError
from mpipar.io._hub import model_folder, read_json, write_into
from mpipar.io._safetensors import make_header, read_header
from mpipar.io._together import PathLike, together

_CONFIG, _WEIGHTS, _INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_PREFIX = "transformer."
SIZES = {"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12}
"""GPT's first arguments, in order, with the defaults of `transformers`."""
_NUMBERS = {"resid_pdrop": 0.1, "layer_norm_epsilon": 1e-5}
_FIXED: dict[str, tuple[Any, ...]] = {
    "model_type": ("gpt2",),
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "tie_word_embeddings": (True,),
}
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
}
_NOT_WEIGHTS = re.compile(r".*\.attn\.(masked_)?bias|lm_head\.weight")  # causal masks, and the tied table again


class _Weight(NamedTuple):
    """A tensor of ours, as the part from `column` on of their array `key`, which has `shape`."""

    tensor: Tensor
    key: str
    shape: tuple[int, ...]
    column: int


def _weights(state: Mapping[str, Tensor]) -> Iterator[_Weight]:
    for path, tensor in state.items():
        *owner, layer, kind = path.split(".")
        if layer not in _LAYERS:
            raise FormatError(f"GPT-2 has no place for {path!r}; use mp.save and mp.load for a model that has more")
        key = f"{f'h.{owner[1]}.' if owner[:1] == ['blocks'] else ''}{_LAYERS[layer]}.{kind}"
        parts, index = (len(_FUSED), _FUSED.index(layer)) if layer in _FUSED else (1, 0)
        yield _Weight(tensor, key, (*tensor.shape[:-1], parts * tensor.shape[-1]), index * tensor.shape[-1])


def _arrays(weights: list[_Weight], prefix: str = "") -> dict[str, tuple[np.dtype, tuple[int, ...]]]:
    return {prefix + weight.key: (weight.tensor.dtype, weight.shape) for weight in weights}


def read_config(name_or_folder: PathLike) -> dict[str, Any]:
    """The model's settings, defaults included. Another architecture is refused before its weights are downloaded."""
    path = model_folder(name_or_folder, [_CONFIG]) / _CONFIG
    with together(f"read {path}"):
        config = SIZES | _NUMBERS | read_json(path)
        wrong = [key for key in SIZES if type(config[key]) is not int or not 0 < config[key] <= 1000 * SIZES[key]]
        wrong += [key for key in _NUMBERS if not isinstance(config[key], int | float)]
        allowed = _FIXED | {"n_inner": (None, None if wrong else 4 * config["n_embd"])}
        wrong += [key for key, values in allowed.items() if config.get(key, values[0]) not in values]
        if wrong:
            found = ", ".join(f"{key}={config[key]!r}" for key in wrong)
            raise FormatError(f"{name_or_folder} has {found}, but GPT loads only models of GPT-2's architecture")
    return config


def load_weights(name_or_folder: PathLike, state: Mapping[str, Tensor]) -> None:
    """Fill a GPT's `state_dict`. Each rank reads its blocks straight from the files."""
    folder = model_folder(name_or_folder, [_WEIGHTS, _INDEX, "model-*.safetensors"])
    with together(f"read {folder}"), ExitStack() as stack:
        arrays: dict[str, Stored] = {}
        files: dict[str, BinaryIO] = {}
        for path in _weight_files(folder):
            file = stack.enter_context(open(path, "rb"))
            for key, stored in read_header(file, path)[0].items():
                if not _NOT_WEIGHTS.fullmatch(key):
                    arrays[key.removeprefix(_PREFIX)], files[key.removeprefix(_PREFIX)] = stored, file
        weights = list(_weights(state))
        check_fit(folder, _arrays(weights), arrays, strict=True)
        new = [
            (tensor, read_value(files[key], arrays[key]._replace(column=column), tensor._value.type))
            for tensor, key, _, column in weights
        ]
    install(new)


def _weight_files(folder: Path) -> list[Path]:
    if (folder / _WEIGHTS).exists():
        return [folder / _WEIGHTS]
    if not (folder / _INDEX).exists():
        raise MissingFileError(f"there is no {_WEIGHTS} in {folder}; convert pickled weights, which are never opened")
    names = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(names, dict):
        raise FormatError(f"{folder / _INDEX} is damaged: it has no weight_map")
    return [folder / name for name in sorted({Path(str(name)).name for name in names.values()})]


def save_folder(folder: PathLike, config: dict[str, Any], state: Mapping[str, Tensor]) -> None:
    """Write the files from which `transformers` makes a GPT2LMHeadModel."""
    weights = list(_weights(state))
    defaults = {key: values[0] for key, values in _FIXED.items()} | {"bos_token_id": None, "eos_token_id": None}
    config = defaults | {key: value for key, value in config.items() if key not in ("dtype", "torch_dtype")}
    text = json.dumps(config | {"architectures": ["GPT2LMHeadModel"]}, indent=2, sort_keys=True)
    head, places = make_header(_arrays(weights, _PREFIX), {"format": "pt"})
    parts = [(places[_PREFIX + key]._replace(column=column), tensor) for tensor, key, _, column in weights]
    write_tensors(write_into(folder, _CONFIG, text + "\n") / _WEIGHTS, head, parts)
