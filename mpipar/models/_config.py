"""GPT-2's config.json, as `transformers` reads and writes it."""

import json
import math
from collections.abc import Callable
from typing import Any

from mpipar.io._errors import FormatError
from mpipar.io._hub import model_folder, read_json
from mpipar.io._together import PathLike, together
from mpipar.models._activations import ACTIVATIONS

CONFIG = "config.json"
_ADAPTER = "adapter_config.json"

SIZES = {"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12}
"""GPT's first arguments, in order, with the defaults of `transformers`."""
DROPOUTS = ("embd_pdrop", "attn_pdrop", "resid_pdrop")
_SWITCHES = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "tie_word_embeddings": True}
_DEFAULTS: dict[str, Any] = {
    **SIZES,
    **_SWITCHES,
    **dict.fromkeys(DROPOUTS, 0.1),
    "model_type": "gpt2",
    "n_inner": None,
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
}
_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
"""Other names for a field. If a file has both, the alias counts."""
_OF_THE_FILES = ("dtype", "torch_dtype", "transformers_weights")
"""Fields that describe the files that a model came from, and so not those that it is saved to."""

_Rule = tuple[Callable[[Any], bool], str]


def _size(typical: int) -> _Rule:
    most = 1000 * typical  # a damaged size is refused before a model of that size is built
    return lambda value: type(value) is int and 0 < value <= most, f"a whole number from 1 to {most:,}"


def _number(below: float) -> _Rule:
    return lambda value: isinstance(value, int | float) and 0 <= value < below, f"a number in [0, {below})"


def _one_of(*values: Any) -> _Rule:
    return lambda value: value in values, " or ".join(map(repr, values))


def _optional(rule: _Rule) -> _Rule:
    return lambda value: value is None or rule[0](value), f"None or {rule[1]}"


def _is_weights_file(name: Any) -> bool:
    return isinstance(name, str) and "/" not in name and name.endswith((".safetensors", ".safetensors.index.json"))


_UNSUPPORTED = (
    "add_cross_attention",
    "attention_chunk_size",
    "auto_map",
    "configuration_files",
    "layer_types",
    "per_layer_config",
    "pruned_heads",
    "quantization_config",
    "sliding_window",
)
_RULES: dict[str, _Rule] = {
    "model_type": _one_of("gpt2"),
    **{field: _size(default) for field, default in SIZES.items()},
    **{alias: _size(SIZES[field]) for alias, field in _ALIASES.items()},
    "activation_function": _one_of(*ACTIVATIONS),
    "n_inner": _optional(_size(4 * SIZES["n_embd"])),
    "layer_norm_epsilon": _number(math.inf),
    **dict.fromkeys(DROPOUTS, _number(1)),
    **dict.fromkeys(_SWITCHES, _one_of(True, False)),
    "is_causal": _one_of(True),
    "transformers_weights": _optional((_is_weights_file, "the name of a safetensors file or index in the folder")),
    **dict.fromkeys(_UNSUPPORTED, (lambda value: not value, "no such feature")),
}
"""Each field that affects what `transformers` computes, with a test for the values that GPT takes, and its wording."""


def read_config(name_or_folder: PathLike) -> dict[str, Any]:
    """The model's settings, with defaults and without aliases. It is refused before its weights are downloaded."""
    folder = model_folder(name_or_folder, [CONFIG, _ADAPTER])
    with together(f"read {folder / CONFIG}"):
        if (folder / _ADAPTER).exists():
            raise FormatError(f"{name_or_folder} has an {_ADAPTER}; merge the adapter into the weights and save them")
        config = _DEFAULTS | read_json(folder / CONFIG)
        wrong = [
            f"{field}={config[field]!r:.80} (GPT takes {wording})"
            for field, (accepts, wording) in _RULES.items()
            if field in config and not accepts(config[field])
        ]
        if wrong:
            raise FormatError(f"{name_or_folder} has {', '.join(wrong)}; load a model that GPT can compute")
        names = {field: alias if alias in config else field for alias, field in _ALIASES.items()}
        config |= {field: config.pop(name) for field, name in names.items()}
        if config["n_embd"] % config["n_head"]:
            heads, width = (f"{names[field]}={config[field]}" for field in ("n_head", "n_embd"))
            raise FormatError(f"{name_or_folder} has {heads}, which does not divide {width}; correct its {CONFIG}")
    return config


def attention_scale(config: dict[str, Any], layer: int) -> float:
    """What multiplies the attention scores in the block with index `layer`."""
    scale = 1 / math.sqrt(config["n_embd"] // config["n_head"]) if config["scale_attn_weights"] else 1.0
    return scale / (layer + 1) if config["scale_attn_by_inverse_layer_idx"] else scale


def config_text(config: dict[str, Any]) -> str:
    """The config.json of a GPT2LMHeadModel with these settings."""
    fields = _DEFAULTS | {"bos_token_id": None, "eos_token_id": None} | config | {"architectures": ["GPT2LMHeadModel"]}
    return json.dumps({key: fields[key] for key in sorted(fields) if key not in _OF_THE_FILES}, indent=2) + "\n"
