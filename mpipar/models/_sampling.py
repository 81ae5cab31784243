"""Chooses tokens by their logits."""

import math
from dataclasses import dataclass

import numpy as np

from mpipar import random
from mpipar._base.errors import ArgumentError
from mpipar._transforms.jit import jit

_draw = jit(random.categorical)


@dataclass(frozen=True)
class Sampler:
    """The arguments of `generate` that have these names. They apply in this order, as in `transformers`."""

    temperature: float
    top_k: int | None
    top_p: float | None

    def __post_init__(self) -> None:
        temperature, top_k, top_p = self.temperature, self.top_k, self.top_p
        if not isinstance(temperature, int | float | np.number) or not 0 <= temperature < math.inf:
            raise ArgumentError(f"temperature is 0, for the likeliest token, or a positive number, not {temperature!r}")
        if top_k is not None and (not isinstance(top_k, int | np.integer) or top_k < 1):
            raise ArgumentError(f"top_k is a whole number of at least 1, or None, not {top_k!r}")
        if top_p is not None and (not isinstance(top_p, int | float | np.number) or not 0 <= top_p <= 1):
            raise ArgumentError(f"top_p is a probability from 0 to 1, or None, not {top_p!r}")

    def __call__(self, logits: np.ndarray) -> list[int]:
        """A token for each row of [batch, vocabulary]. Tokens that tie with the last one that is kept are kept too."""
        likeliest = logits.argmax(-1)  # or the first NaN
        if not np.isfinite(logits[np.arange(len(logits)), likeliest]).all():
            raise ArgumentError("the model's logits are NaN or infinite; check its weights, and whether they diverged")
        if not self.temperature:
            return likeliest.tolist()
        scores = logits.astype(np.float64)
        scores = (scores - scores.max(-1, keepdims=True)) / self.temperature
        if self.top_k is not None and self.top_k < scores.shape[-1]:
            scores[scores < np.partition(scores, -self.top_k)[:, [-self.top_k]]] = -np.inf
        if self.top_p is not None and self.top_p < 1:
            ranked = np.sort(scores)[:, ::-1]
            mass = np.exp(ranked).cumsum(-1)
            last = (mass < self.top_p * mass[:, -1:]).sum(-1, keepdims=True)
            scores[scores < np.take_along_axis(ranked, last, -1)] = -np.inf
        return _draw(scores).numpy().tolist()
