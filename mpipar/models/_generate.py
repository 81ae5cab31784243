"""Continues prompts, a token at a time."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mpipar import random
from mpipar._base.errors import ArgumentError
from mpipar._tensor.tensor import Tensor

_LEAST_WINDOW = 64


def as_prompts(prompt: Any, vocab_size: int) -> tuple[list[list[int]], bool]:
    """The prompts as lists, and whether there was a batch of them."""
    prompt = prompt.numpy() if isinstance(prompt, Tensor) else prompt
    try:
        is_batch = np.ndim(prompt[0]) > 0 or isinstance(prompt[0], bytes)
        rows = [list(row) for row in (prompt if is_batch else [prompt])]
    except (TypeError, LookupError):
        rows = [[]]
    if not all(
        row and all(isinstance(token, int | np.integer) and 0 <= int(token) < vocab_size for token in row)
        for row in rows
    ):
        raise ArgumentError(f"a prompt is one or more tokens from 0 to {vocab_size - 1}; encode text with a tokenizer")
    return [[int(token) for token in row] for row in rows], is_batch


def extend(
    rows: list[list[int]],
    next_logits: Callable[[np.ndarray, np.ndarray], Tensor],
    context: int,
    count: int,
    temperature: float,
    top_k: int | None,
) -> None:
    """Append `count` tokens to each row. `next_logits(window, last)` scores what follows position `last` of each.

    Rows are padded on the right, where causal attention does not look, to a power of two: few shapes are compiled.
    """
    if not isinstance(count, int | np.integer) or count < 0:
        raise ArgumentError(f"max_new_tokens is a whole number of at least 0, not {count!r}")
    if not isinstance(temperature, int | float | np.number) or not 0 <= temperature < math.inf:
        raise ArgumentError(f"temperature is 0, for the likeliest token, or a positive number, not {temperature!r}")
    if top_k is not None and (not isinstance(top_k, int | np.integer) or top_k < 1):
        raise ArgumentError(f"top_k is a whole number of at least 1, or None, not {top_k!r}")
    for _ in range(count):
        recent = [row[-context:] for row in rows]
        width = min(context, max(_LEAST_WINDOW, 1 << (max(map(len, recent)) - 1).bit_length()))
        window = np.array([row + [0] * (width - len(row)) for row in recent])
        logits = next_logits(window, np.array([len(row) - 1 for row in recent])).numpy()
        for row, token in zip(rows, _choose(logits.astype(np.float64), temperature, top_k).tolist()):
            row.append(token)


def _choose(logits: np.ndarray, temperature: float, top_k: int | None) -> np.ndarray:
    if not temperature:
        return logits.argmax(-1)
    if top_k is not None and top_k < logits.shape[-1]:
        logits = np.where(logits < np.partition(logits, -top_k)[:, [-top_k]], -np.inf, logits)
    return random.categorical((logits - logits.max(-1, keepdims=True)) / temperature).numpy()
