"""Learning-rate schedules."""

import math
from collections.abc import Callable

from mpipar._base.errors import ArgumentError


def warmup_cosine(peak: float, steps: int, warmup: int = 0, floor: float = 0.0) -> Callable[[int], float]:
    """A function from the step, counted from 0, to a rate: up to `peak` in `warmup` steps, then down to `floor`.

    Use it as `optimizer.lr = schedule(step)`. After `steps` the rate stays at `floor`.
    """
    if not 0 <= warmup <= steps:
        raise ArgumentError(f"warmup must lie between 0 and steps ({steps}), not {warmup}")

    def rate(step: int) -> float:
        if step < warmup:
            return peak * (step + 1) / warmup
        done = min(1.0, (step - warmup) / max(steps - warmup, 1))
        return floor + (peak - floor) * (1 + math.cos(math.pi * done)) / 2

    return rate
