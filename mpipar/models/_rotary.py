"""Rotary position embeddings: queries and keys turn by an angle that grows with their position."""

import math
from typing import NamedTuple

import numpy as np

from mpipar._base.dtypes import float32
from mpipar._ops.assembly import roll
from mpipar._ops.pointwise import cos, sin
from mpipar._tensor.tensor import Tensor


class Rotary(NamedTuple):
    """The fields of these names in config.json. Those of a scaling that `rope_type` does not name are None."""

    rope_theta: float
    rope_type: str = "default"
    factor: float | None = None
    low_freq_factor: float | None = None
    high_freq_factor: float | None = None
    original_max_position_embeddings: int | None = None

    def frequencies(self, width: int) -> np.ndarray:
        """The angle for each position of each pair of entries. It is rounded to float32 where `transformers` does."""
        exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
        plain = 1 / (float(self.rope_theta) ** exponents.astype(np.float64)).astype(np.float32)
        _, _, factor, low, high, context = self
        if factor is None:
            return plain
        if low is None or high is None or context is None:
            return plain / np.float32(factor)
        kept = np.clip((context / (2 * math.pi / plain) - low) / (high - low), 0, 1)  # by the turns in a context
        return ((1 - kept) * plain / factor + kept * plain).astype(np.float32)

    def turned(self, x: Tensor, positions: Tensor) -> Tensor:
        """`x`, [batch, sequence, heads, width], at `positions`, [batch or 1, sequence]. Its two halves are paired."""
        frequencies = self.frequencies(x.shape[-1])
        angles = positions.astype(float32)[:, :, None, None] * np.concatenate([-frequencies, frequencies])
        return (x * cos(angles) + roll(x, len(frequencies), -1) * sin(angles)).astype(x.dtype)
