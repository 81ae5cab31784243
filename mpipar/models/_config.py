"""Reads a model's config.json, and checks its fields against what a family of models can compute."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from mpipar.io._errors import FormatError
from mpipar.io._hub import model_folder, read_json
from mpipar.io._together import PathLike, together

CONFIG = "config.json"
_ADAPTER = "adapter_config.json"
_OF_THE_FILES = ("dtype", "torch_dtype", "transformers_weights")
"""Fields that describe the files that a model came from, and so not those that it is saved to."""

Rule = tuple[Callable[[Any], bool], str]
"""A test for the values of a field that a model takes, and its wording."""


def size(typical: int) -> Rule:
    """A count. A damaged one is refused before a model of that size is built."""
    most = 1000 * typical
    return lambda value: type(value) is int and 0 < value <= most, f"a whole number from 1 to {most:,}"


def number(below: float) -> Rule:
    """A number from 0 on."""
    return lambda value: isinstance(value, int | float) and 0 <= value < below, f"a number in [0, {below})"


def one_of(*values: Any) -> Rule:
    """Any of `values`."""
    return lambda value: value in values, " or ".join(map(repr, values))


def optional(rule: Rule) -> Rule:
    """The same, or null."""
    return lambda value: value is None or rule[0](value), f"None or {rule[1]}"


def _is_weights_file(name: Any) -> bool:
    return isinstance(name, str) and "/" not in name and name.endswith((".safetensors", ".safetensors.index.json"))


ABSENT: Rule = lambda value: not value, "no such feature"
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
COMMON_RULES: dict[str, Rule] = {
    "is_causal": one_of(True),
    "transformers_weights": optional((_is_weights_file, "the name of a safetensors file or index in the folder")),
    **dict.fromkeys(_UNSUPPORTED, ABSENT),
}
"""The fields that affect what `transformers` computes for any model."""


def read_fields(name_or_folder: PathLike) -> dict[str, Any]:
    """The model's config.json. Its weights are not downloaded."""
    folder = model_folder(name_or_folder, [CONFIG, _ADAPTER])
    with together(f"read {folder / CONFIG}"):
        if (folder / _ADAPTER).exists():
            raise FormatError(f"{name_or_folder} has an {_ADAPTER}; merge the adapter into the weights and save them")
        return read_json(folder / CONFIG)


def check_fields(
    name_or_folder: PathLike, fields: Mapping[str, Any], rules: Mapping[str, Rule], model: str, prefix: str = ""
) -> None:
    """Raise one error that names every field which breaks its rule."""
    wrong = [
        f"{prefix}{field}={fields[field]!r:.80} ({model} takes {wording})"
        for field, (accepts, wording) in rules.items()
        if field in fields and not accepts(fields[field])
    ]
    if wrong:
        raise FormatError(f"{name_or_folder} has {', '.join(wrong)}; load a model that {model} can compute")


def check_divides(name_or_folder: PathLike, part: tuple[str, int], whole: tuple[str, int]) -> None:
    """Raise unless the value of one field divides that of another."""
    if whole[1] % part[1]:
        said = [f"{field}={value}" for field, value in (part, whole)]
        raise FormatError(f"{name_or_folder} has {said[0]}, which does not divide {said[1]}; correct its {CONFIG}")


def config_text(config: Mapping[str, Any], architecture: str) -> str:
    """The config.json from which `transformers` makes a model of this class."""
    fields = {"bos_token_id": None, "eos_token_id": None, **config, "architectures": [architecture]}
    return json.dumps({key: fields[key] for key in sorted(fields) if key not in _OF_THE_FILES}, indent=2) + "\n"
