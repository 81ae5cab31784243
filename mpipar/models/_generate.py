"""Continues prompts, a token at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mpipar._base.errors import ArgumentError
from mpipar._tensor.tensor import Tensor
from mpipar.models._sampling import Sampler

_LEAST_WINDOW = 64
_LEAST_CAPACITY = 256


class Scorer(NamedTuple):
    """A model, as `extend` uses it. Both of its passes give the logits of each row's next token."""

    new_caches: Callable[[int], Any]
    """`(slots)`: empty caches, or None if the model cannot use any."""
    from_window: Callable[[np.ndarray, np.ndarray, Any], Tensor]
    """`(tokens, each row's last position, caches)`, which fills the caches from their start."""
    from_caches: Callable[[np.ndarray, np.ndarray, Any], Tensor]
    """`(each row's last token, its position, caches)`, which adds to the caches."""
    context: int
    outgrows_context: bool
    """Whether it sees all of a row that is longer than `context`, and not only that many tokens."""


def as_prompts(prompt: Any, vocab_size: int) -> tuple[list[list[int]], bool]:
    """The prompts as lists, and whether there was a batch of them."""
    prompt = _as_list(prompt)
    try:
        is_batch = isinstance(first := _as_list(prompt[0]), bytes) or np.ndim(first) > 0
        rows = [[*map(_as_list, _as_list(row))] for row in (prompt if is_batch else [prompt])]
    except (TypeError, LookupError):
        rows = [[]]
    if not all(row and _are_tokens(row, vocab_size) for row in rows):
        raise ArgumentError(f"a prompt is one or more tokens from 0 to {vocab_size - 1}; encode text with a tokenizer")
    return [[int(token) for token in row] for row in rows], is_batch


def as_stops(eos: Any, vocab_size: int) -> set[int]:
    """The tokens that end a row."""
    eos = _as_list(eos)
    stops = [] if eos is None else [*map(_as_list, eos)] if np.iterable(eos) else [eos]
    if not _are_tokens(stops, vocab_size):
        raise ArgumentError(f"eos is a token from 0 to {vocab_size - 1}, a list of such tokens, or None, not {eos!r}")
    return {int(token) for token in stops}


def _as_list(x: Any) -> Any:
    """An array or a tensor of any library as lists, or as a number if it has no dims."""
    return x.tolist() if hasattr(x, "tolist") else x


def _are_tokens(items: list[Any], vocab_size: int) -> bool:
    return all(isinstance(token, int) and 0 <= token < vocab_size for token in items)


def extend(rows: list[list[int]], model: Scorer, count: int, choose: Sampler, stops: set[int]) -> None:
    """Append `count` tokens to each row, or as many as end in one of `stops`.

    Rows are padded on the right, where causal attention does not look. Their length and the capacity of the caches are
    powers of two, so few shapes are compiled. A row that has ended scores its last token again, to no effect.
    """
    if not isinstance(count, int | np.integer) or count < 0:
        raise ArgumentError(f"max_new_tokens is a whole number of at least 0, not {count!r}")
    growing, caches, capacity = set(range(len(rows))), None, 0
    for left in range(count, 0, -1):
        longest = max(map(len, rows))
        if caches is not None and longest <= capacity:
            tokens, positions = np.array([row[-1:] for row in rows]), np.array([[len(row) - 1] for row in rows])
            logits = model.from_caches(tokens, positions, caches)
        else:
            limit = model.context
            if model.outgrows_context and longest >= limit:
                limit = _power_of_two(longest + 1, _LEAST_CAPACITY)
            capacity = min(limit, _power_of_two(longest + left - 1, _LEAST_CAPACITY))
            caches, width = model.new_caches(len(rows) * capacity), min(limit, _power_of_two(longest, _LEAST_WINDOW))
            recent = [row[-width:] for row in rows]
            window = np.array([row + [0] * (width - len(row)) for row in recent])
            logits = model.from_window(window, np.array([len(row) - 1 for row in recent]), caches)
        chosen = choose(logits.numpy())
        for index in growing:
            rows[index].append(chosen[index])
        if not (growing := {index for index in growing if chosen[index] not in stops}):
            return


def _power_of_two(size: int, least: int) -> int:
    return max(least, 1 << int(size - 1).bit_length())
