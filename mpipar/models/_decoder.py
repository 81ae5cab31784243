"""What GPT and Llama share: an embedding, blocks and a head; their layout on a mesh; and generating."""

import warnings
from collections.abc import Container, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from mpipar import nn
from mpipar._base.errors import ShardingError
from mpipar._ops.indexing import picked_along
from mpipar._sharding.placements import Placements, Shard
from mpipar._tensor.mesh import ProcessMesh
from mpipar._tensor.tensor import Tensor
from mpipar._transforms.gradients import no_grad, without_recompute
from mpipar._transforms.jit import Jitted, jit
from mpipar._transforms.wrappers import unwrapped
from mpipar.io._errors import FormatError
from mpipar.models._cache import Cache, empty_cache
from mpipar.models._generate import Scorer, as_prompts, as_stops, extend
from mpipar.models._sampling import Sampler
from mpipar.nn._module import members
from mpipar.nn._parallelize import parallelize

STD = 0.02
"""Of new weights."""

Settings = Mapping[str, tuple[str, list[Any]]]
"""For a field of config.json, the attribute that holds it, and the modules that have that attribute."""


class Head(nn.Module):
    """Vectors as scores for each token, through a table that may be the embedding's own."""

    def __init__(self, norm: nn.Module, table: nn.Parameter) -> None:
        self.norm = norm
        self.weight = table

    def forward(self, x: Tensor) -> Tensor:
        """[batch, sequence, width] to [batch, sequence, vocabulary]."""
        return self.norm(x) @ self.weight.T


class Decoder(nn.Module):
    """A language model that is `head(blocks(embed(tokens)))`."""

    vocab_size: int
    context: int
    width: int
    heads: int
    embed: Any
    blocks: list[Any]
    head: Head
    _outgrows_context: bool
    _cached_passes: Container[Any]
    """The `forward` functions of its own embedding and blocks. A user's replacement knows nothing of a cache."""

    def _lay_out(self, mesh: ProcessMesh, columns: tuple[str, ...]) -> None:
        """Megatron's cuts: two all-reduces a block in each direction, and a vocabulary-parallel table."""
        count = mesh.size("pp") if "pp" in mesh.dim_names else 1
        if count > len(self.blocks):
            raise ShardingError(f"{count} pipeline stages need at least {count} layers, not {len(self.blocks)}")
        stages = [mesh.select(pp=stage) for stage in range(count)] if count > 1 else [mesh]

        def cuts(dims: dict[str, int]) -> dict[str, Placements]:
            return {path: {"tp": Shard(dim)} for path, dim in dims.items() if "tp" in mesh.dim_names}

        matrices = {f"{name}.weight": 1 for name in columns} | {"output.weight": 0, "down.weight": 0}
        for index, block in enumerate(self.blocks):
            biases = {f"{name}.bias": 0 for name in columns if getattr(block, name).bias is not None}
            parallelize(block, stages[index * count // len(self.blocks)], cuts(matrices | biases))
        parallelize(self.head, stages[-1], cuts({"weight": 0}))
        parallelize(self.embed, stages[0], cuts({"tokens.weight": 0}))

    def _weights_to_save(self, layers: Container[str]) -> dict[str, Tensor]:
        """The tensors by path, with those of a block's `layers` under every block that has them, shared or not."""
        state = self.state_dict()
        for path, x in members(self):
            if isinstance(x, Tensor) and path.startswith("blocks.") and path.split(".")[-2] in layers:
                state[path] = x
        family, (table, head) = type(self).__name__, (x.weight.shape for x in (self.embed.tokens, self.head))
        if table != head:
            raise FormatError(f"{family} has one shape for its table and its head, not {table} and {head}; use mp.save")
        first, *others = (
            {path.removeprefix(prefix): x.shape for path, x in state.items() if path.startswith(prefix)}
            for prefix in (f"blocks.{index}." for index in range(len(self.blocks)))
        )
        for index, shapes in enumerate(others, 1):
            if differing := sorted(name for name, _ in shapes.items() ^ first.items()):
                cure = "call nn.merge_lora first" if any("lora" in name for name in differing) else "use mp.save"
                raise FormatError(f"{family}'s blocks are alike, but 0 and {index} differ in {differing[0]!r}; {cure}")
        return state

    def _vectors(self, tokens: Tensor, caches: list[Cache] | None = None, at: Tensor | None = None) -> Tensor:
        x = self.embed(tokens) if at is None else self.embed(tokens, at=at)
        for index, block in enumerate(self.blocks):
            x = block(x) if caches is None else block(x, cache=caches[index], at=at)
        return x

    def _new_caches(self, slots: int) -> list[Cache] | None:
        def is_own(module: Any) -> bool:
            return getattr(without_recompute(getattr(module, "forward", None)), "__func__", None) in self._cached_passes

        blocks = [*map(unwrapped, self.blocks)]
        if not all(map(is_own, (unwrapped(self.embed), *blocks))):
            return None
        if not all(isinstance(unwrapped(block.key), nn.Linear) for block in blocks):
            return None
        return [empty_cache(block.key.weight, block.heads, block.key_heads, slots) for block in blocks]

    @cached_property
    def _next_logits(self) -> Jitted:
        def next_logits(window: Tensor, last: Tensor, caches: list[Cache] | None) -> Tensor:
            rows, length = window.shape
            vectors = self._vectors(window, caches).reshape(-1, self.width)
            return self.head(picked_along(vectors, last + length * np.arange(rows), 0))

        return jit(next_logits)

    @cached_property
    def _cached_logits(self) -> Jitted:
        def cached_logits(tokens: Tensor, at: Tensor, caches: list[Cache]) -> Tensor:
            return self.head(self._vectors(tokens, caches, at).reshape(-1, self.width))

        return jit(cached_logits)

    def __getstate__(self) -> dict[str, Any]:
        """A copy compiles plans of its own, for its own parameters."""
        return {name: value for name, value in vars(self).items() if name not in ("_next_logits", "_cached_logits")}

    def generate(
        self,
        prompt: Any,
        max_new_tokens: int,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        eos: Any = None,
    ) -> Any:
        """Continue a prompt, without dropout. Every rank gets the same tokens, and so does every mesh.

        Args:
            prompt: A sequence of tokens, or a batch of such sequences, which may differ in length. GPT sees the last
                `context` tokens of each, and Llama all of them.
            max_new_tokens: The most tokens to add.
            temperature: Divides the logits before a token is drawn from the random stream. 0 is greedy.
            top_k: Draw only from this many of the likeliest tokens.
            top_p: Of those, draw only from the fewest likeliest whose probabilities add up to this.
            eos: A token, or several. A row ends with the first of them that is drawn for it.

        Returns:
            The prompt and its continuation as an array. For a batch it has a row for each prompt, or is a list of
            arrays if their lengths differ.
        """
        rows, is_batch = as_prompts(prompt, self.vocab_size)
        choose, stops = Sampler(temperature, top_k, top_p), as_stops(eos, self.vocab_size)
        scorer = Scorer(self._new_caches, self._next_logits, self._cached_logits, self.context, self._outgrows_context)
        modes = [(module, module.training) for module in self.modules()]
        self.eval()
        try:
            with no_grad():
                extend(rows, scorer, max_new_tokens, choose, stops)
        finally:
            for module, mode in modes:
                module.train(mode)
        if len(set(map(len, rows))) > 1:
            return [np.array(row) for row in rows]
        return np.array(rows if is_batch else rows[0])


def apply_settings(settings: Settings, config: Mapping[str, Any]) -> None:
    """Give the modules the values of `config`."""
    for field, (attribute, modules) in settings.items():
        for module in modules:
            setattr(module, attribute, config[field])


def current_settings(settings: Settings, family: str, dropouts: Container[str]) -> dict[str, Any]:
    """The values that the modules have now. Only in `dropouts`, which change no logits, may they disagree."""
    config = {}
    for field, (attribute, modules) in settings.items():
        values = list(dict.fromkeys(getattr(module, attribute) for module in modules))
        config[field] = values[0]
        if len(values) > 1:
            problem = f"{family} has one {field}, but this model has {values}"
            if field not in dropouts:
                raise FormatError(f"{problem}; make them equal, or use mp.save")
            warnings.warn(f"{problem}; the first is saved", stacklevel=3)
    return config
