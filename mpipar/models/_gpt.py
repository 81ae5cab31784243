"""GPT-2's architecture."""

import math
from typing import Any

from mpipar import nn
from mpipar._base.errors import ArgumentError, ShapeError
from mpipar._tensor.mesh import ProcessMesh
from mpipar._tensor.operands import Operand, as_tensor
from mpipar._tensor.tensor import Tensor
from mpipar.io._errors import FormatError
from mpipar.io._together import PathLike
from mpipar.models._activations import ACTIVATIONS
from mpipar.models._cache import Cache, self_attention
from mpipar.models._config import config_text
from mpipar.models._decoder import STD, Decoder, Head, Settings, apply_settings, current_settings
from mpipar.models._gpt_files import DEFAULTS, DROPOUTS, NAMING, SIZES, attention_scale, read_config
from mpipar.models._pretrained import WeightFiles, save_folder


class Embed(nn.Module):
    """Tokens and their positions, as vectors."""

    def __init__(self, vocab_size: int, context: int, width: int, dropout: float) -> None:
        self.tokens = nn.Embedding(vocab_size, width, std=STD)
        self.positions = nn.Embedding(context, width, std=STD)
        self.dropout = nn.Dropout(dropout)

    def forward(self, tokens: Tensor, at: Tensor | None = None) -> Tensor:
        """[batch, sequence] to [batch, sequence, width], at the positions `at` or from 0 on."""
        vectors = self.tokens(tokens)
        return self.dropout(vectors + (self.positions.weight[: tokens.shape[1]] if at is None else self.positions(at)))


class Block(nn.Module):
    """Causal self-attention and a feed-forward net, each after a norm and added to its input."""

    def __init__(self, width: int, heads: int, layers: int, dropout: float, inner_width: int) -> None:
        residual = STD / math.sqrt(2 * layers)
        self.attention_norm = nn.LayerNorm(width)
        self.query, self.key, self.value = (nn.Linear(width, width, std=STD) for _ in range(3))
        self.output = nn.Linear(width, width, std=residual)
        self.feed_forward_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, inner_width, std=STD)
        self.down = nn.Linear(inner_width, width, std=residual)
        self.dropout = nn.Dropout(dropout)
        self.attention_dropout = nn.Dropout(dropout)
        self.heads = self.key_heads = heads
        self._scale: float | None = None
        self._activation = "gelu_new"

    def forward(self, x: Tensor, cache: Cache | None = None, at: Tensor | None = None) -> Tensor:
        """[batch, sequence, width] to the same. `generate` passes the rest."""
        h, by_head = self.attention_norm(x), (*x.shape[:2], self.heads, x.shape[2] // self.heads)
        q, k, v = (layer(h).reshape(by_head).swapaxes(1, 2) for layer in (self.query, self.key, self.value))
        p = self.attention_dropout.p if self.attention_dropout.training else 0
        mixed = self_attention(q, k, v, cache, at, scale=self._scale, dropout=p)
        x = x + self.dropout(self.output(mixed.swapaxes(1, 2).reshape(x.shape)))
        return x + self.dropout(self.down(ACTIVATIONS[self._activation](self.up(self.feed_forward_norm(x)))))


class GPT(Decoder):
    """GPT-2: `model(tokens)` gives the logits of the next token at each position.

    Args:
        vocab_size: The number of different tokens.
        context: The longest sequence.
        width: The size of a token's vector.
        layers: The number of blocks.
        heads: Attention heads in a block.
        dropout: The probability of dropout, in train mode.
        mesh: Lay the model out on it: matrices over its `tp` axis, and blocks over its `pp` axis, if it has them.
        inner_width: The size of a feed-forward net's hidden layer. By default four times `width`.
        tied: Score tokens with the embedding's table. With False, the output layer has a table of its own.
    """

    _outgrows_context = False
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
        inner_width: int | None = None,
        tied: bool = True,
    ) -> None:
        inner_width = 4 * width if inner_width is None else inner_width
        if min(vocab_size, context, width, layers, heads, inner_width) < 1 or width % heads:
            raise ArgumentError(f"sizes must be at least 1, and heads ({heads}) must divide the width ({width})")
        if not 0 <= dropout < 1:
            raise ArgumentError(f"dropout must be at least 0 and below 1, not {dropout}")
        self.vocab_size, self.context, self.width, self.heads = vocab_size, context, width, heads
        self.embed = Embed(vocab_size, context, width, dropout)
        self.blocks = [Block(width, heads, layers, dropout, inner_width) for _ in range(layers)]
        table = (self.embed.tokens if tied else nn.Embedding(vocab_size, width, std=STD)).weight
        self.head = Head(nn.LayerNorm(width), table)
        self._config: dict[str, Any] = {}
        if mesh is not None:
            self._lay_out(mesh, ("query", "key", "value", "up"))

    def forward(self, tokens: Operand) -> Tensor:
        """Logits [batch, sequence, vocabulary] for tokens [batch, sequence]."""
        tokens = as_tensor(tokens)
        if tokens.ndim != 2 or tokens.shape[1] > self.context:
            raise ShapeError(f"GPT takes tokens of shape [batch, at most {self.context}], not {list(tokens.shape)}")
        return self.head(self._vectors(tokens))

    @classmethod
    def from_pretrained(
        cls, name_or_folder: PathLike, mesh: ProcessMesh | None = None, *, dropout: float | None = None
    ) -> "GPT":
        """A GPT-2 that `transformers` saved, in float32 and in eval mode. Each rank reads only its blocks.

        Args:
            name_or_folder: A folder, or a name on the Hugging Face Hub, which rank 0 downloads (extra `hub`).
            mesh: Lay the model out over its `tp` and `pp` axes.
            dropout: One probability for all of train mode's dropouts. By default each has the model's own.

        Raises:
            FormatError: The model has a setting that GPT cannot compute, or weights that do not fit its settings.
        """
        config = read_config(name_or_folder)
        if dropout is not None:
            config |= dict.fromkeys(DROPOUTS, dropout)
        files = WeightFiles(name_or_folder, config, NAMING)
        vocab_size, context, width, layers, heads = (config[field] for field in SIZES)
        variant: dict[str, Any] = {} if files.tied else {"tied": False}  # a subclass need not take what it never gets
        if config["n_inner"] not in (None, 4 * width):
            variant["inner_width"] = config["n_inner"]
        model = cls(vocab_size, context, width, layers, heads, config["resid_pdrop"], mesh, **variant)
        model._config = config
        apply_settings(model._settings(), config)
        for layer, block in enumerate(model.blocks):
            block._scale = attention_scale(config, layer)
        files.load(model.state_dict())
        return model.eval()

    def save_pretrained(self, folder: PathLike) -> None:
        """Write `config.json` and `model.safetensors`, for `from_pretrained` or for `transformers`."""
        state = self._weights_to_save(NAMING.inside)
        sizes = len(self.head.weight), len(self.embed.positions.weight), self.width, len(self.blocks), self.heads
        config = self._config | dict(zip(SIZES, sizes))
        config["n_inner"] = self.blocks[0].up.weight.shape[1]
        config["tie_word_embeddings"] = self.head.weight is self.embed.tokens.weight
        config |= current_settings(self._settings(), "GPT-2", DROPOUTS)
        config, plain = DEFAULTS | config, 1 / math.sqrt(self.width // self.heads)
        for layer, block in enumerate(self.blocks):
            if not math.isclose(block._scale or plain, attention_scale(config, layer)):
                raise FormatError(f"block {layer} scales its attention as GPT-2 would not in that place; use mp.save")
        save_folder(folder, config_text(config, "GPT2LMHeadModel"), state, NAMING)

    def _settings(self) -> Settings:
        return {
            "layer_norm_epsilon": ("eps", [module for module in self.modules() if isinstance(module, nn.LayerNorm)]),
            "embd_pdrop": ("p", [self.embed.dropout]),
            "attn_pdrop": ("p", [block.attention_dropout for block in self.blocks]),
            "resid_pdrop": ("p", [block.dropout for block in self.blocks]),
            "activation_function": ("_activation", list(self.blocks)),
        }
