"""GPT-2's config.json and the keys of its weights, as `transformers` reads and writes them."""

import math
import re
from typing import Any

from mpipar.io._together import PathLike, together
from mpipar.models._activations import ACTIVATIONS
from mpipar.models._config import (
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

SIZES = {"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12}
"""GPT's first arguments, in order, with the defaults of `transformers`."""
DROPOUTS = ("embd_pdrop", "attn_pdrop", "resid_pdrop")
_SWITCHES = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "tie_word_embeddings": True}
DEFAULTS: dict[str, Any] = {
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
_RULES: dict[str, Rule] = {
    "model_type": one_of("gpt2"),
    **{field: size(default) for field, default in SIZES.items()},
    **{alias: size(SIZES[field]) for alias, field in _ALIASES.items()},
    "activation_function": one_of(*ACTIVATIONS),
    "n_inner": optional(size(4 * SIZES["n_embd"])),
    "layer_norm_epsilon": number(math.inf),
    **dict.fromkeys(DROPOUTS, number(1)),
    **dict.fromkeys(_SWITCHES, one_of(True, False)),
    **COMMON_RULES,
}

_FUSED = ("query", "key", "value")
NAMING = Naming(
    model="GPT",
    prefix="transformer.",
    blocks="h",
    outside={"tokens": "wte", "positions": "wpe", "norm": "ln_f", "head": "lm_head"},
    inside={
        **dict.fromkeys(_FUSED, "attn.c_attn"),
        "attention_norm": "ln_1",
        "output": "attn.c_proj",
        "feed_forward_norm": "ln_2",
        "up": "mlp.c_fc",
        "down": "mlp.c_proj",
    },
    skipped=re.compile(r".*\.attn\.(masked_)?bias"),
    fused=_FUSED,
)


def read_config(name_or_folder: PathLike) -> dict[str, Any]:
    """The model's settings, with defaults and without aliases. It is refused before its weights are downloaded."""
    config = DEFAULTS | read_fields(name_or_folder)
    with together(f"check {CONFIG}"):
        check_fields(name_or_folder, config, _RULES, "GPT")
        names = {field: alias if alias in config else field for alias, field in _ALIASES.items()}
        config |= {field: config.pop(name) for field, name in names.items()}
        check_divides(name_or_folder, (names["n_head"], config["n_head"]), (names["n_embd"], config["n_embd"]))
    return config


def attention_scale(config: dict[str, Any], layer: int) -> float:
    """What multiplies the attention scores in the block with index `layer`."""
    scale = 1 / math.sqrt(config["n_embd"] // config["n_head"]) if config["scale_attn_weights"] else 1.0
    return scale / (layer + 1) if config["scale_attn_by_inverse_layer_idx"] else scale
