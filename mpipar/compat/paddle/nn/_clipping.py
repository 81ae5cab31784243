"""What an optimizer's `grad_clip` may be. Norms are those of the one-process program."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mpipar as mp


def global_norm(parameters: Sequence[mp.Tensor]) -> mp.Tensor:
    """The joint L2 norm of the gradients, on all ranks."""
    return mp.optim.clip_grad_norm(parameters, math.inf)


def _shrink(parameters: Sequence[Any], limit: float) -> None:
    factor = limit / mp.maximum(global_norm(parameters), limit)
    for parameter in parameters:
        parameter.grad = parameter.grad * factor


@dataclass
class ClipGradByValue:
    """Clips each element. `min` is `-max` by default."""

    max: float
    min: float | None = None

    def _apply(self, parameters: Sequence[Any]) -> None:
        for parameter in parameters:
            parameter.grad = mp.clip(parameter.grad, -self.max if self.min is None else self.min, self.max)


@dataclass
class ClipGradByNorm:
    """Scales each gradient down to an L2 norm of at most `clip_norm`."""

    clip_norm: float

    def _apply(self, parameters: Sequence[Any]) -> None:
        for parameter in parameters:
            _shrink([parameter], self.clip_norm)


@dataclass
class ClipGradByGlobalNorm:
    """Scales all gradients down to a joint L2 norm of at most `clip_norm`."""

    clip_norm: float
    group_name: str = "default_group"
    auto_skip_clip: bool = False

    def _apply(self, parameters: Sequence[Any]) -> None:
        _shrink(parameters, self.clip_norm)
