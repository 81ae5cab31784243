"""`paddle.optimizer`."""

from collections.abc import Iterable
from typing import Any

import mpipar as mp
from mpipar.compat._foreign import uncovered

__all__ = ["SGD", "Adam", "AdamW", "Momentum", "Optimizer"]
__getattr__ = uncovered("paddle.optimizer")


class Optimizer:
    """An optimizer of `mp.optim`, with Paddle's names."""

    def __init__(self, native: mp.optim.Optimizer) -> None:
        self._native = native

    def step(self) -> None:
        """Update each parameter that has a gradient."""
        self._native.step()

    def clear_grad(self) -> None:
        """Drop the gradients."""
        self._native.zero_grad()

    def get_lr(self) -> float:
        """The learning rate."""
        return self._native.lr

    def set_lr(self, value: float) -> None:
        """Change the learning rate."""
        self._native.lr = value


class SGD(Optimizer):
    """Stochastic gradient descent."""

    def __init__(
        self, learning_rate: float = 0.001, parameters: Iterable[Any] = (), weight_decay: float | None = None
    ) -> None:
        super().__init__(mp.optim.SGD(parameters, learning_rate, weight_decay=weight_decay or 0))


class Momentum(Optimizer):
    """Gradient descent with momentum."""

    def __init__(
        self,
        learning_rate: float = 0.001,
        momentum: float = 0.9,
        parameters: Iterable[Any] = (),
        use_nesterov: bool = False,
        weight_decay: float | None = None,
    ) -> None:
        super().__init__(mp.optim.SGD(parameters, learning_rate, momentum, 0, weight_decay or 0, use_nesterov))


class AdamW(Optimizer):
    """Adam with decoupled weight decay."""

    def __init__(
        self,
        learning_rate: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameters: Iterable[Any] = (),
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(mp.optim.AdamW(parameters, learning_rate, weight_decay, betas=(beta1, beta2), eps=epsilon))


class Adam(AdamW):
    """Adam, without weight decay."""

    def __init__(
        self,
        learning_rate: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameters: Iterable[Any] = (),
    ) -> None:
        super().__init__(learning_rate, beta1, beta2, epsilon, parameters, 0)
