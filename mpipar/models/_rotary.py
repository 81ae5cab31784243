"""Rotary position embeddings: queries and keys turn by an angle that grows with their position."""

import math
from typing import NamedTuple

from mpipar._base.dtypes import float32, float64
from mpipar._ops.assembly import roll
from mpipar._ops.pointwise import clip, cos, sin, where
from mpipar._tensor.creation import arange
from mpipar._tensor.tensor import Tensor


class Rotary(NamedTuple):
    """The fields of these names in config.json. Those of a scaling that `rope_type` does not name are None."""

    rope_theta: float
    rope_type: str = "default"
    factor: float | None = None
    low_freq_factor: float | None = None
    high_freq_factor: float | None = None
    original_max_position_embeddings: int | None = None

    def frequencies(self, width: int) -> Tensor:
        """The angle for each position of each entry of a head. It is rounded to float32 where `transformers` does.

        It is made of operators, and not in NumPy, so that a plan finds it equal in all blocks and computes it once.
        """
        exponents = (arange(width) % (width // 2) * 2).astype(float32) / width
        plain = 1 / (float(self.rope_theta) ** exponents.astype(float64)).astype(float32)
        _, _, factor, low, high, context = self
        if factor is None:
            return plain
        if low is None or high is None or context is None:
            return plain / factor
        kept = clip((context / (2 * math.pi / plain) - low) / (high - low), 0, 1)  # by its turns in a context
        return (1 - kept) * plain / factor + kept * plain

    def turned(self, x: Tensor, positions: Tensor) -> Tensor:
        """`x`, [batch, sequence, heads, width], at `positions`, [batch or 1, sequence]. Its two halves are paired."""
        width = x.shape[-1]
        frequencies = self.frequencies(width)
        signed = where(arange(width) < width // 2, -frequencies, frequencies)
        angles = positions.astype(float32)[:, :, None, None] * signed
        return (x * cos(angles) + roll(x, width // 2, -1) * sin(angles)).astype(x.dtype)
