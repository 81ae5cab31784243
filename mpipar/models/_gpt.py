"""GPT-2's architecture."""

import math
import warnings
from functools import cached_property
from typing import Any

import numpy as np

from mpipar import nn
from mpipar._base.errors import ArgumentError, ShapeError, ShardingError
from mpipar._ops.attention import attention
from mpipar._sharding.placements import Placements, Shard
from mpipar._tensor.mesh import ProcessMesh
from mpipar._tensor.operands import Operand, as_tensor
from mpipar._tensor.tensor import Tensor
from mpipar._transforms.gradients import no_grad
from mpipar._transforms.jit import Jitted, jit
from mpipar.io._errors import FormatError
from mpipar.io._together import PathLike
from mpipar.models import _config, _generate, _pretrained
from mpipar.models._activations import ACTIVATIONS
from mpipar.nn._parallelize import parallelize

_STD = 0.02
_COLUMNS, _ROWS = ("query", "key", "value", "up"), ("output", "down")


class Embed(nn.Module):
    """Tokens and their positions, as vectors."""

    def __init__(self, vocab_size: int, context: int, width: int, dropout: float) -> None:
        self.tokens = nn.Embedding(vocab_size, width, std=_STD)
        self.positions = nn.Embedding(context, width, std=_STD)
        self.dropout = nn.Dropout(dropout)

    def forward(self, tokens: Tensor) -> Tensor:
        """[batch, sequence] to [batch, sequence, width]."""
        return self.dropout(self.tokens(tokens) + self.positions.weight[: tokens.shape[1]])


class Block(nn.Module):
    """Causal self-attention and a feed-forward net, each after a norm and added to its input."""

    def __init__(self, width: int, heads: int, layers: int, dropout: float, inner_width: int) -> None:
        residual = _STD / math.sqrt(2 * layers)
        self.attention_norm = nn.LayerNorm(width)
        self.query, self.key, self.value = (nn.Linear(width, width, std=_STD) for _ in range(3))
        self.output = nn.Linear(width, width, std=residual)
        self.feed_forward_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, inner_width, std=_STD)
        self.down = nn.Linear(inner_width, width, std=residual)
        self.dropout = nn.Dropout(dropout)
        self.attention_dropout = nn.Dropout(dropout)
        self.heads = heads
        self._scale: float | None = None
        self._activation = "gelu_new"

    def forward(self, x: Tensor) -> Tensor:
        """[batch, sequence, width] to the same."""
        h, by_head = self.attention_norm(x), (*x.shape[:2], self.heads, x.shape[2] // self.heads)
        q, k, v = (layer(h).reshape(by_head).swapaxes(1, 2) for layer in (self.query, self.key, self.value))
        p = self.attention_dropout.p if self.attention_dropout.training else 0
        mixed = attention(q, k, v, causal=True, scale=self._scale, dropout=p)
        x = x + self.dropout(self.output(mixed.swapaxes(1, 2).reshape(x.shape)))
        return x + self.dropout(self.down(ACTIVATIONS[self._activation](self.up(self.feed_forward_norm(x)))))


class Head(nn.Module):
    """Vectors as scores for each token, through a table that may be the embedding's own."""

    def __init__(self, table: nn.Parameter) -> None:
        self.norm = nn.LayerNorm(table.shape[1])
        self.weight = table

    def forward(self, x: Tensor) -> Tensor:
        """[batch, sequence, width] to [batch, sequence, vocabulary]."""
        return self.norm(x) @ self.weight.T


class GPT(nn.Module):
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
        self.head = Head((self.embed.tokens if tied else nn.Embedding(vocab_size, width, std=_STD)).weight)
        self._config: dict[str, Any] = {}
        if mesh is not None:
            self._lay_out(mesh)

    def _lay_out(self, mesh: ProcessMesh) -> None:
        """Megatron's cuts: two all-reduces a block in each direction, and a vocabulary-parallel table."""
        count = mesh.size("pp") if "pp" in mesh.dim_names else 1
        if count > len(self.blocks):
            raise ShardingError(f"{count} pipeline stages need at least {count} layers, not {len(self.blocks)}")
        stages = [mesh.select(pp=stage) for stage in range(count)] if count > 1 else [mesh]

        def cuts(dims: dict[str, int]) -> dict[str, Placements]:
            return {path: {"tp": Shard(dim)} for path, dim in dims.items() if "tp" in mesh.dim_names}

        matrices = {f"{name}.weight": 1 for name in _COLUMNS} | {f"{name}.weight": 0 for name in _ROWS}
        for index, block in enumerate(self.blocks):
            plan = cuts(matrices | {f"{name}.bias": 0 for name in _COLUMNS})
            parallelize(block, stages[index * count // len(self.blocks)], plan)
        parallelize(self.head, stages[-1], cuts({"weight": 0}))
        parallelize(self.embed, stages[0], cuts({"tokens.weight": 0}))

    def forward(self, tokens: Operand) -> Tensor:
        """Logits [batch, sequence, vocabulary] for tokens [batch, sequence]."""
        tokens = as_tensor(tokens)
        if tokens.ndim != 2 or tokens.shape[1] > self.context:
            raise ShapeError(f"GPT takes tokens of shape [batch, at most {self.context}], not {list(tokens.shape)}")
        return self.head(self._vectors(tokens))

    def _vectors(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return x

    @cached_property
    def _next_logits(self) -> Jitted:
        def next_logits(window: Tensor, last: Tensor) -> Tensor:
            rows, length = window.shape
            return self.head(self._vectors(window).reshape(-1, self.width).take(last + length * np.arange(rows), 0))

        return jit(next_logits)

    def generate(self, prompt: Any, max_new_tokens: int, temperature: float = 1.0, top_k: int | None = None) -> Any:
        """Continue a prompt, without dropout. Every rank gets the same tokens, and so does every mesh.

        Args:
            prompt: A sequence of tokens, or a batch of such sequences, which may differ in length. The model sees
                the last `context` tokens of each.
            max_new_tokens: The number of tokens to add.
            temperature: Divides the logits before a token is drawn from the random stream. 0 is greedy.
            top_k: Draw only from this many of the likeliest tokens.

        Returns:
            The prompt and its continuation as an array. For a batch it has a row for each prompt, or is a list of
            arrays if their lengths differ.
        """
        rows, is_batch = _generate.as_prompts(prompt, self.vocab_size)
        modes = [(module, module.training) for module in self.modules()]
        self.eval()
        try:
            with no_grad():
                _generate.extend(rows, self._next_logits, self.context, max_new_tokens, temperature, top_k)
        finally:
            for module, mode in modes:
                module.train(mode)
        if len(set(map(len, rows))) > 1:
            return [np.array(row) for row in rows]
        return np.array(rows if is_batch else rows[0])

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
        config = _config.read_config(name_or_folder)
        if dropout is not None:
            config |= dict.fromkeys(_config.DROPOUTS, dropout)
        files = _pretrained.WeightFiles(name_or_folder, config)
        vocab_size, context, width, layers, heads = (config[field] for field in _config.SIZES)
        variant: dict[str, Any] = {} if files.tied else {"tied": False}  # a subclass need not take what it never gets
        if config["n_inner"] not in (None, 4 * width):
            variant["inner_width"] = config["n_inner"]
        model = cls(vocab_size, context, width, layers, heads, config["resid_pdrop"], mesh, **variant)
        model._config = config
        for field, (attribute, modules) in model._settings().items():
            for module in modules:
                setattr(module, attribute, config[field])
        for layer, block in enumerate(model.blocks):
            block._scale = _config.attention_scale(config, layer)
        files.load(model.state_dict())
        return model.eval()

    def save_pretrained(self, folder: PathLike) -> None:
        """Write `config.json` and `model.safetensors`, for `from_pretrained` or for `transformers`."""
        sizes = self.vocab_size, self.context, self.width, len(self.blocks), self.heads
        config = self._config | dict(zip(_config.SIZES, sizes))
        config["n_inner"] = self.blocks[0].up.weight.shape[1]
        config["tie_word_embeddings"] = self.head.weight is self.embed.tokens.weight
        for field, (attribute, modules) in self._settings().items():
            values = list(dict.fromkeys(getattr(module, attribute) for module in modules))
            config[field] = values[0]
            if len(values) > 1:
                problem = f"GPT-2 has one {field}, but this model has {values}"
                if field not in _config.DROPOUTS:  # the saved model would give other logits
                    raise FormatError(f"{problem}; make them equal, or use mp.save")
                warnings.warn(f"{problem}; the first is saved", stacklevel=2)
        _pretrained.save_folder(folder, config, self.state_dict())

    def _settings(self) -> dict[str, tuple[str, list[Any]]]:
        """For a field of config.json, the attribute that holds it, and the modules that have that attribute."""
        return {
            "layer_norm_epsilon": ("eps", [module for module in self.modules() if isinstance(module, nn.LayerNorm)]),
            "embd_pdrop": ("p", [self.embed.dropout]),
            "attn_pdrop": ("p", [block.attention_dropout for block in self.blocks]),
            "resid_pdrop": ("p", [block.dropout for block in self.blocks]),
            "activation_function": ("_activation", list(self.blocks)),
        }
