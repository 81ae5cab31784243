"""Llama's architecture, which SmolLM, Mistral and Qwen2 share."""

import math
from collections.abc import Collection, Sequence
from typing import Any

from mpipar import nn
from mpipar._base.errors import ArgumentError, ShapeError
from mpipar._tensor.creation import arange
from mpipar._tensor.mesh import ProcessMesh
from mpipar._tensor.operands import Operand, as_tensor
from mpipar._tensor.tensor import Tensor
from mpipar.io._hub import read_texts, write_into
from mpipar.io._together import PathLike
from mpipar.models import _llama_files
from mpipar.models._activations import ACTIVATIONS
from mpipar.models._cache import Cache, self_attention
from mpipar.models._config import config_text
from mpipar.models._decoder import STD, Decoder, Head, Settings, apply_settings, current_settings
from mpipar.models._llama_files import ARCHITECTURES, ATTENTION, FEED_FORWARD, NAMING, SIZES
from mpipar.models._pretrained import WeightFiles, save_folder
from mpipar.models._rotary import Rotary

_LINEAR = ATTENTION + FEED_FORWARD
_COMPANIONS = ("generation_config.json",)
"""Files that only other programs read. They are saved as they came."""


class Embed(nn.Module):
    """Tokens as vectors."""

    def __init__(self, vocab_size: int, width: int) -> None:
        self.tokens = nn.Embedding(vocab_size, width, std=STD)

    def forward(self, tokens: Tensor, at: Tensor | None = None) -> Tensor:
        """[batch, sequence] to [batch, sequence, width], at any positions."""
        return self.tokens(tokens)


class Block(nn.Module):
    """Causal self-attention with rotary positions and a gated feed-forward net, each after a norm and added on."""

    def __init__(
        self,
        width: int,
        heads: int,
        key_heads: int,
        head_width: int,
        inner_width: int,
        layers: int,
        dropout: float,
        rotary: Rotary,
        window: int | None,
        biases: Collection[str],
    ) -> None:
        residual = STD / math.sqrt(2 * layers)
        self.attention_norm = nn.RMSNorm(width)
        self.query = nn.Linear(width, heads * head_width, "query" in biases, std=STD)
        self.key = nn.Linear(width, key_heads * head_width, "key" in biases, std=STD)
        self.value = nn.Linear(width, key_heads * head_width, "value" in biases, std=STD)
        self.output = nn.Linear(heads * head_width, width, "output" in biases, std=residual)
        self.feed_forward_norm = nn.RMSNorm(width)
        self.gate = nn.Linear(width, inner_width, "gate" in biases, std=STD)
        self.up = nn.Linear(width, inner_width, "up" in biases, std=STD)
        self.down = nn.Linear(inner_width, width, "down" in biases, std=residual)
        self.attention_dropout = nn.Dropout(dropout)
        self.heads, self.key_heads, self.head_width, self.window = heads, key_heads, head_width, window
        self._rotary = rotary
        self._activation = "silu"

    def forward(self, x: Tensor, cache: Cache | None = None, at: Tensor | None = None) -> Tensor:
        """[batch, sequence, width] to the same. `generate` passes the rest."""
        h, (rows, length, _) = self.attention_norm(x), x.shape
        q = self.query(h).reshape(rows, length, self.heads, self.head_width)
        k, v = (layer(h).reshape(rows, length, self.key_heads, self.head_width) for layer in (self.key, self.value))
        positions = arange(length)[None] if at is None else at
        q, k = (self._rotary.turned(y, positions) for y in (q, k))
        q, k, v = (y.swapaxes(1, 2) for y in (q, k, v))
        p = self.attention_dropout.p if self.attention_dropout.training else 0
        mixed = self_attention(q, k, v, cache, at, window=self.window, dropout=p)
        x = x + self.output(mixed.swapaxes(1, 2).reshape(rows, length, self.heads * self.head_width))
        h = self.feed_forward_norm(x)
        return x + self.down(ACTIVATIONS[self._activation](self.gate(h)) * self.up(h))


class Llama(Decoder):
    """Llama, SmolLM, Mistral or Qwen2: `model(tokens)` gives the logits of the next token at each position.

    Args:
        vocab_size: The number of different tokens.
        context: The length that the model is meant for. It takes longer sequences too, as in `transformers`.
        width: The size of a token's vector.
        layers: The number of blocks.
        heads: Heads of queries in a block.
        dropout: The probability that an attention weight is dropped, in train mode.
        mesh: Lay the model out on it: matrices over its `tp` axis, and blocks over its `pp` axis, if it has them.
        key_heads: Heads of keys and values, each of which serves a group of queries. By default `heads`.
        head_width: The size of a head, which is even. By default `width // heads`.
        inner_width: The size of a feed-forward net's hidden layer. By default three times `width`.
        tied: Score tokens with the embedding's table. With False, the output layer has a table of its own.
        rope_theta: The base of the rotary frequencies.
        window: A token sees this many tokens at most, itself included. A list has one for each block.
        biases: Which of a block's `query`, `key`, `value`, `output`, `gate`, `up` and `down` have a bias.
    """

    _outgrows_context = True
    _cached_passes = Embed.forward, Block.forward

    def __init__(
        self,
        vocab_size: int = 256,
        context: int = 64,
        width: int = 128,
        layers: int = 2,
        heads: int = 4,
        dropout: float = 0.0,
        mesh: ProcessMesh | None = None,
        *,
        key_heads: int | None = None,
        head_width: int | None = None,
        inner_width: int | None = None,
        tied: bool = True,
        rope_theta: float = 10000.0,
        window: int | Sequence[int | None] | None = None,
        biases: Collection[str] = (),
    ) -> None:
        key_heads = heads if key_heads is None else key_heads
        head_width = width // max(heads, 1) if head_width is None else head_width
        inner_width = 3 * width if inner_width is None else inner_width
        windows = list(window) if isinstance(window, Sequence) else [window] * layers
        if min(vocab_size, context, width, layers, heads, key_heads, head_width, inner_width) < 1 or heads % key_heads:
            raise ArgumentError(f"sizes must be at least 1, and key_heads ({key_heads}) must divide heads ({heads})")
        if head_width % 2:
            raise ArgumentError(f"a head's entries turn in pairs, so head_width must be even, not {head_width}")
        if not 0 <= dropout < 1:
            raise ArgumentError(f"dropout must be at least 0 and below 1, not {dropout}")
        if not 0 < rope_theta < math.inf:
            raise ArgumentError(f"rope_theta must be a positive number, not {rope_theta}")
        if len(windows) != layers or any(size is not None and size < 1 for size in windows):
            raise ArgumentError(f"window is None, a length of at least 1, or {layers} of those, not {window}")
        if not isinstance(biases, Collection) or not set(biases) <= set(_LINEAR):
            raise ArgumentError(f"biases is a list of some of {', '.join(_LINEAR)}, not {biases!r}")
        self.vocab_size, self.context, self.width, self.heads = vocab_size, context, width, heads
        self.embed = Embed(vocab_size, width)
        sizes = width, heads, key_heads, head_width, inner_width, layers
        self.blocks = [Block(*sizes, dropout, Rotary(rope_theta), size, biases) for size in windows]
        table = (self.embed.tokens if tied else nn.Embedding(vocab_size, width, std=STD)).weight
        self.head = Head(nn.RMSNorm(width), table)
        self._config: dict[str, Any] = {}
        self._companions: dict[str, str] = {}
        if mesh is not None:
            # Ranks that would have to send each other heads of keys all compute them, which costs little.
            is_even = "tp" not in mesh.dim_names or key_heads % mesh.size("tp") == 0 or key_heads == heads
            self._lay_out(mesh, ("query", "gate", "up", *(("key", "value") if is_even else ())))

    def forward(self, tokens: Operand) -> Tensor:
        """Logits [batch, sequence, vocabulary] for tokens [batch, sequence]."""
        tokens = as_tensor(tokens)
        if tokens.ndim != 2:
            raise ShapeError(f"Llama takes tokens of shape [batch, sequence], not {list(tokens.shape)}")
        return self.head(self._vectors(tokens))

    @classmethod
    def from_pretrained(
        cls, name_or_folder: PathLike, mesh: ProcessMesh | None = None, *, dropout: float | None = None
    ) -> "Llama":
        """A model that `transformers` saved, in float32 and in eval mode. Each rank reads only its blocks.

        Args:
            name_or_folder: A folder, or a name on the Hugging Face Hub, which rank 0 downloads (extra `hub`).
            mesh: Lay the model out over its `tp` and `pp` axes.
            dropout: Of attention weights in train mode. By default the model's own.

        Raises:
            FormatError: The model has a setting that Llama cannot compute, or weights that do not fit its settings.
        """
        config = _llama_files.read_config(name_or_folder)
        if dropout is not None:
            config["attention_dropout"] = dropout
        files = WeightFiles(name_or_folder, config, NAMING)
        vocab_size, context, width, layers, heads = (config[field] for field in SIZES)
        variant = {
            "key_heads": config["num_key_value_heads"],
            "head_width": config["head_dim"],
            "inner_width": config["intermediate_size"],
            "tied": files.tied,
            "window": _llama_files.windows_of(config),
            "biases": _llama_files.biases_of(config),
        }
        model = cls(vocab_size, context, width, layers, heads, config["attention_dropout"], mesh, **variant)
        model._config, model._companions = config, read_texts(name_or_folder, _COMPANIONS)
        apply_settings(model._settings(), config)
        files.load(model.state_dict())
        return model.eval()

    def save_pretrained(self, folder: PathLike) -> None:
        """Write `config.json` and `model.safetensors`, for `from_pretrained` or for `transformers`."""
        state = self._weights_to_save(NAMING.inside)
        sizes = len(self.head.weight), self.context, self.width, len(self.blocks), self.heads
        config = self._config | dict(zip(SIZES, sizes))
        config |= current_settings(self._settings(), "Llama", ["attention_dropout"])
        config["intermediate_size"] = self.blocks[0].up.weight.shape[1]
        config["tie_word_embeddings"] = self.head.weight is self.embed.tokens.weight
        biases = {name for name in _LINEAR if getattr(self.blocks[0], name).bias is not None}
        fields = _llama_files.fields_to_save(config, biases, [block.window for block in self.blocks])
        save_folder(folder, config_text(fields, ARCHITECTURES[fields["model_type"]]), state, NAMING)
        for name, text in self._companions.items():
            write_into(folder, name, text)

    def _settings(self) -> Settings:
        return {
            "rms_norm_eps": ("eps", [module for module in self.modules() if isinstance(module, nn.RMSNorm)]),
            "attention_dropout": ("p", [block.attention_dropout for block in self.blocks]),
            "hidden_act": ("_activation", self.blocks),
            "rope_parameters": ("_rotary", self.blocks),
            "num_key_value_heads": ("key_heads", self.blocks),
            "head_dim": ("head_width", self.blocks),
        }
