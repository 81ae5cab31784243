"""`paddle.optimizer`."""

from collections.abc import Iterable
from typing import Any

import mpipar as mp
from mpipar.compat._foreign import parameter_groups, require, uncovered
from mpipar.compat.paddle._tensor import Tensor

__all__ = ["SGD", "Adam", "AdamW", "Momentum", "Optimizer"]
__getattr__ = uncovered("paddle.optimizer")


def _groups(parameters: Iterable[Any], rate: float, *covered: str) -> list[dict[str, Any]]:
    """Groups for `mp.optim`. In Paddle, a group's `learning_rate` multiplies the optimizer's."""
    groups = parameter_groups(parameters, "learning_rate", *covered)
    for group in groups:
        if "learning_rate" in group:
            group["lr"] = rate * group.pop("learning_rate")
    return groups


class Optimizer:
    """An optimizer of `mp.optim`, with Paddle's names."""

    def __init__(self, native: mp.optim.Optimizer) -> None:
        self._native = native

    def step(self) -> None:
        """Update each parameter that has a gradient, unless its `stop_gradient` is set."""
        for parameter in self._parameters():
            if not parameter.requires_grad:
                parameter.grad = None
        self._native.step()

    def clear_grad(self, set_to_zero: bool = True) -> None:
        """Fill the gradients with zeros, or with `set_to_zero=False` drop them.

        Momentum and weight decay go on moving a parameter whose gradient is zero, but not one that has none.
        """
        for parameter in self._parameters():
            Tensor.clear_gradient(parameter, set_to_zero)

    def _parameters(self) -> list[Any]:
        return [parameter for group in self._native.param_groups for parameter in group["params"]]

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
        groups = _groups(parameters, learning_rate, "weight_decay")
        super().__init__(mp.optim.SGD(groups, learning_rate, weight_decay=weight_decay or 0))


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
        groups = _groups(parameters, learning_rate, "weight_decay", "momentum")
        super().__init__(mp.optim.SGD(groups, learning_rate, momentum, 0, weight_decay or 0, use_nesterov))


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
        groups = _groups(parameters, learning_rate, "weight_decay", "beta1", "beta2", "epsilon")
        for group in groups:
            group["betas"] = group.pop("beta1", beta1), group.pop("beta2", beta2)
            group["eps"] = group.pop("epsilon", epsilon)
        super().__init__(mp.optim.AdamW(groups, learning_rate, weight_decay, betas=(beta1, beta2), eps=epsilon))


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
        groups = parameter_groups(parameters, "learning_rate", "weight_decay", "beta1", "beta2", "epsilon")
        for group in groups:  # Adam would add it to the gradient, which AdamW does not
            require("a group's weight_decay", group.get("weight_decay", 0), 0)
        super().__init__(learning_rate, beta1, beta2, epsilon, groups, 0)
