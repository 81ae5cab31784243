"""The config.json of Llama, Mistral and Qwen2, and the keys of their weights, as `transformers` has them."""

import math
import re
from collections.abc import Set
from typing import Any

from mpipar.io._errors import FormatError
from mpipar.io._together import PathLike, together
from mpipar.models._activations import ACTIVATIONS
from mpipar.models._config import (
    ABSENT,
    COMMON_RULES,
    CONFIG,
    Rule,
    check_divides,
    check_fields,
    number,
    one_of,
    optional,
    read_fields,
    size,
)
from mpipar.models._pretrained import Naming
from mpipar.models._rotary import Rotary

ARCHITECTURES = {"llama": "LlamaForCausalLM", "mistral": "MistralForCausalLM", "qwen2": "Qwen2ForCausalLM"}
ATTENTION, FEED_FORWARD = ("query", "key", "value", "output"), ("gate", "up", "down")
NAMING = Naming(
    model="Llama",
    prefix="model.",
    blocks="layers",
    outside={"tokens": "embed_tokens", "norm": "norm", "head": "lm_head"},
    inside={
        **{layer: f"self_attn.{layer[0]}_proj" for layer in ATTENTION},
        **{layer: f"mlp.{layer}_proj" for layer in FEED_FORWARD},
        "attention_norm": "input_layernorm",
        "feed_forward_norm": "post_attention_layernorm",
    },
    skipped=re.compile(r"(.*\.)?rotary_emb\.inv_freq"),
    transposes=True,
)

SIZES = {
    "vocab_size": 32000,
    "max_position_embeddings": 2048,
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
"""Llama's first arguments, in order, with the defaults of `transformers`."""
_SHARED = SIZES | {
    "intermediate_size": 11008,
    "num_key_value_heads": None,
    "head_dim": None,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "attention_dropout": 0.0,
    "tie_word_embeddings": False,
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": _SHARED | {"attention_bias": False, "mlp_bias": False},
    "mistral": _SHARED
    | {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    "qwen2": _SHARED
    | {"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "max_position_embeddings": 32768}
    | {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28},
}

_FULL, _SLIDING = "full_attention", "sliding_attention"
_SWITCH, _LENGTH = one_of(True, False), size(1 << 20)
_POSITIVE: Rule = lambda value: isinstance(value, int | float) and 0 < value < math.inf, "a positive number"
_OBJECT: Rule = lambda value: isinstance(value, dict), "an object"
_LAYER_TYPES: Rule = (
    lambda value: isinstance(value, list) and all(kind in (_FULL, _SLIDING) for kind in value),
    f"a list of {_FULL!r} and {_SLIDING!r}",
)
_RULES: dict[str, Rule] = {
    **{field: size(default) for field, default in SIZES.items()},
    "max_position_embeddings": _LENGTH,
    "intermediate_size": size(11008),
    "num_key_value_heads": optional(size(32)),
    "head_dim": optional(size(128)),
    "hidden_act": one_of(*ACTIVATIONS),
    "rms_norm_eps": number(math.inf),
    "attention_dropout": optional(number(1)),
    "tie_word_embeddings": _SWITCH,
    "rope_scaling": optional(_OBJECT),
    "rope_parameters": optional(_OBJECT),
    "rope_interleaved": ABSENT,
    **COMMON_RULES,
}
_OWN_RULES: dict[str, dict[str, Rule]] = {
    "llama": {"attention_bias": _SWITCH, "mlp_bias": _SWITCH},
    "mistral": {"sliding_window": optional(_LENGTH)},
    "qwen2": {
        "use_sliding_window": _SWITCH,
        "sliding_window": optional(_LENGTH),
        "max_window_layers": number(math.inf),
        "layer_types": optional(_LAYER_TYPES),
    },
}
_OF_A_FAMILY = {field for rules in _OWN_RULES.values() for field in rules}

_SCALINGS = {"default": (), "linear": ("factor",), "llama3": Rotary._fields[2:]}
"""The fields that each kind of scaling needs."""
_ROTARY_RULES: dict[str, Rule] = {
    "rope_theta": _POSITIVE,
    "partial_rotary_factor": optional(one_of(1)),
}
_OF_THE_ROTATION = {*_ROTARY_RULES, "rope_scaling", "rope_parameters", "original_max_position_embeddings"}


def read_config(name_or_folder: PathLike) -> dict[str, Any]:
    """The model's settings with their defaults, and a `Rotary` as `rope_parameters`, however the file spells that."""
    fields = read_fields(name_or_folder)
    with together(f"check {CONFIG}"):
        family = fields.get("model_type", "llama")
        check_fields(name_or_folder, fields, {"model_type": one_of(*ARCHITECTURES)}, "Llama")
        config = _DEFAULTS[family] | {"model_type": family} | fields
        check_fields(name_or_folder, config, _RULES | _ROTARY_RULES | _OWN_RULES[family], "Llama")
        heads = config["num_attention_heads"]
        config["num_key_value_heads"] = key_heads = config["num_key_value_heads"] or heads
        config["head_dim"] = config["head_dim"] or config["hidden_size"] // heads
        config["attention_dropout"] = config["attention_dropout"] or 0.0
        check_divides(name_or_folder, ("num_key_value_heads", key_heads), ("num_attention_heads", heads))
        derived: dict[str, Rule] = {"head_dim": (lambda width: width > 0 and width % 2 == 0, "an even number")}
        if kinds := config.get("layer_types"):
            fits = len(kinds) == config["num_hidden_layers"] and (_SLIDING not in kinds or any(windows_of(config)))
            derived["layer_types"] = lambda _: fits, "one for each layer, and sliding ones only with a window in use"
        check_fields(name_or_folder, config, derived, "Llama")
        rotary = _rotary(name_or_folder, config)
    return {field: x for field, x in config.items() if field not in _OF_THE_ROTATION} | {"rope_parameters": rotary}


def _rotary(name_or_folder: PathLike, config: dict[str, Any]) -> Rotary:
    holder = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    fields = {"rope_theta": config.get("rope_theta", 10000.0)} | (config.get(holder) or {})
    kind = fields.get("rope_type", fields.get("type", "default"))
    rules = _ROTARY_RULES | dict.fromkeys((_FULL, _SLIDING), ABSENT)
    rules["rope_type" if "rope_type" in fields else "type"] = one_of(*_SCALINGS)
    check_fields(name_or_folder, fields, rules, "Llama", f"{holder}.")
    original = "original_max_position_embeddings"
    fields[original] = config.get(original, fields.get(original, config["max_position_embeddings"]))
    scaling = {field: fields.get(field) for field in _SCALINGS[kind]}
    check_fields(name_or_folder, scaling, dict.fromkeys(scaling, _POSITIVE), "Llama", f"{holder}.")
    if kind == "llama3":
        above: Rule = lambda high: high > fields["low_freq_factor"], "more than low_freq_factor"
        check_fields(name_or_folder, scaling, {"high_freq_factor": above}, "Llama", f"{holder}.")
    return Rotary(fields["rope_theta"], kind, **scaling)


def biases_of(config: dict[str, Any]) -> tuple[str, ...]:
    """The linear layers of a block that have a bias."""
    if config["model_type"] == "llama":
        return ATTENTION * bool(config["attention_bias"]) + FEED_FORWARD * bool(config["mlp_bias"])
    return ATTENTION[:3] if config["model_type"] == "qwen2" else ()


def windows_of(config: dict[str, Any]) -> list[int | None]:
    """Each block's sliding window."""
    layers = range(config["num_hidden_layers"])
    if config["model_type"] != "qwen2":
        return [config.get("sliding_window") or None for _ in layers]
    kinds = config.get("layer_types") or [_SLIDING if at >= config["max_window_layers"] else _FULL for at in layers]
    return [config["sliding_window"] if config["use_sliding_window"] and kind == _SLIDING else None for kind in kinds]


def fields_to_save(config: dict[str, Any], biases: Set[str], windows: list[int | None]) -> dict[str, Any]:
    """The config.json of a model with these settings: of the family that it came from, or else of one that has them."""
    window, rotary = max(windows, key=lambda size: size or 0), config["rope_parameters"]
    kinds = [_SLIDING if size else _FULL for size in windows]
    own: dict[str, dict[str, Any]] = {
        "llama": {"attention_bias": "query" in biases, "mlp_bias": "up" in biases},
        "mistral": {"sliding_window": window},
        "qwen2": {
            "use_sliding_window": bool(window),
            "sliding_window": window,
            "max_window_layers": [*kinds, _SLIDING].index(_SLIDING),
            "layer_types": kinds,
        },
    }
    if config["hidden_size"] % config["num_attention_heads"]:  # `transformers` refuses such a Llama
        del own["llama"]
    shared = {field: value for field, value in config.items() if field not in _OF_A_FAMILY | _OF_THE_ROTATION}
    scaling = {field: getattr(rotary, field) for field in _SCALINGS[rotary.rope_type]}
    shared["rope_theta"] = rotary.rope_theta  # the older spelling, which every version reads
    shared["rope_scaling"] = {"rope_type": rotary.rope_type, **scaling} if scaling else None
    for family in sorted(own, key=lambda family: family != config.get("model_type")):
        fields = shared | own[family] | {"model_type": family}
        if set(biases_of(fields)) == biases and windows_of(fields) == windows:
            return fields
    raise FormatError(
        f"none of {', '.join(own)} has biases on {sorted(biases)} and the windows {list(dict.fromkeys(windows))}; "
        "use mp.save"
    )
