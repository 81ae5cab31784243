"""Optimizers, and the Cells that make a training step."""

from collections.abc import Iterable, Sequence
from typing import Any

import mpipar as mp
from mpipar.compat._foreign import parameter_groups
from mpipar.compat.mindspore._cell import Cell
from mpipar.compat.mindspore._gradients import differentiate
from mpipar.compat.mindspore._tensor import ParameterTuple


def _groups(params: Iterable[Any], decay: float) -> tuple[list[dict[str, Any]], list[float]]:
    """Groups for `mp.optim`, and the weight decay of each parameter in them.

    Unless the caller made groups, parameters with `beta` or `gamma` in their names do not decay.
    """
    given = list(params)
    groups = parameter_groups(given, "lr", "weight_decay")
    if given and isinstance(given[0], dict):
        decays = [group.get("weight_decay", decay) for group in groups for _ in group["params"]]
    else:
        decays = [0 if any(word in getattr(p, "name", "") for word in ("beta", "gamma")) else decay for p in given]
    if min(decays, default=0) < 0:
        raise mp.ArgumentError(f"weight_decay cannot be negative, but is {min(decays)}")
    return [{key: value for key, value in group.items() if key != "weight_decay"} for group in groups], decays


class Optimizer:
    """Called with a gradient for each of its `parameters`, it updates them. Weight decay is added to the gradients."""

    def __init__(self, native: mp.optim.Optimizer, loss_scale: float, decay: float | Sequence[float] = 0) -> None:
        self._native, self._loss_scale = native, loss_scale
        self.parameters = ParameterTuple(p for group in native.param_groups for p in group["params"])
        self._decays = decay if isinstance(decay, Sequence) else _groups(self.parameters, decay)[1]

    def __call__(self, gradients: Sequence[mp.Tensor]) -> None:
        """Take one step."""
        if len(gradients) != len(self.parameters):
            raise mp.ArgumentError(
                f"the optimizer has {len(self.parameters)} parameters, but got {len(gradients)} gradients"
            )
        with mp.no_grad():
            for index, (parameter, gradient, decay) in enumerate(zip(self.parameters, gradients, self._decays)):
                gradient = gradient if self._loss_scale == 1 else gradient / self._loss_scale
                parameter.grad = self._direction(index, gradient + decay * parameter if decay else gradient)
        self._native.step()
        self._native.zero_grad()

    def _direction(self, index: int, gradient: mp.Tensor) -> mp.Tensor:
        """What the native optimizer gets as the gradient of the parameter at `index`."""
        return gradient


class SGD(Optimizer):
    """Stochastic gradient descent."""

    def __init__(
        self,
        params: Iterable[Any],
        learning_rate: float = 0.1,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        loss_scale: float = 1.0,
    ) -> None:
        groups, decays = _groups(params, weight_decay)
        super().__init__(mp.optim.SGD(groups, learning_rate, momentum, dampening, 0, nesterov), loss_scale, decays)


class Momentum(Optimizer):
    """Gradient descent with momentum."""

    def __init__(
        self,
        params: Iterable[Any],
        learning_rate: float,
        momentum: float,
        weight_decay: float = 0.0,
        loss_scale: float = 1.0,
        use_nesterov: bool = False,
    ) -> None:
        groups, decays = _groups(params, weight_decay)
        super().__init__(mp.optim.SGD(groups, learning_rate, momentum, nesterov=use_nesterov), loss_scale, decays)


class Adam(Optimizer):
    """Adam with `eps` added before the bias correction, where `mp.optim.AdamW` adds it after."""

    def __init__(
        self,
        params: Iterable[Any],
        learning_rate: float = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
        *,
        weight_decay: float = 0.0,
        loss_scale: float = 1.0,
    ) -> None:
        if not (0 <= beta1 < 1 and 0 <= beta2 < 1 and eps >= 0):
            raise mp.ArgumentError(f"Adam needs betas in [0, 1) and an eps of at least 0, not {beta1}, {beta2}, {eps}")
        groups, decays = _groups(params, weight_decay)
        super().__init__(mp.optim.SGD(groups, learning_rate), loss_scale, decays)
        self._beta1, self._beta2, self._eps = beta1, beta2, eps
        self._steps = mp.zeros((), mp.float64)
        self._moments = [
            [mp.zeros_like(p, mp.float64 if p.dtype == mp.float64 else mp.float32) for _ in range(2)]
            for p in self.parameters
        ]

    def __call__(self, gradients: Sequence[mp.Tensor]) -> None:
        """Take one step."""
        super().__call__(gradients)
        mp.assign(self._steps, self._steps + 1)

    def _direction(self, index: int, gradient: mp.Tensor) -> mp.Tensor:
        (first, second), step = self._moments[index], self._steps + 1
        gradient = mp.astype(gradient, first.dtype)
        mp.assign(first, self._beta1 * first + (1 - self._beta1) * gradient)
        mp.assign(second, self._beta2 * second + (1 - self._beta2) * gradient * gradient)
        correction = mp.sqrt(1 - self._beta2**step) / (1 - self._beta1**step)
        return correction.astype(first.dtype) * first / (mp.sqrt(second) + self._eps)


class WithLossCell(Cell):
    """`loss_fn(backbone(data), label)`."""

    def __init__(self, backbone: Cell, loss_fn: Cell) -> None:
        super().__init__(auto_prefix=False)
        self.backbone_network, self.loss_fn = backbone, loss_fn

    def construct(self, data: Any, label: Any) -> Any:
        """The loss."""
        return self.loss_fn(self.backbone_network(data), label)


class TrainOneStepCell(Cell):
    """One step of `optimizer` down the gradient of `network`'s result, whose cotangent is all `sens`."""

    def __init__(self, network: Cell, optimizer: Optimizer, sens: float = 1.0) -> None:
        super().__init__(auto_prefix=False)
        self.network, self.optimizer, self.sens = network, optimizer, sens

    def construct(self, *inputs: Any) -> Any:
        """The loss before the step."""
        loss, _, gradients = differentiate(self.network, inputs, [], self.optimizer.parameters, self.sens)
        self.optimizer(gradients)
        return loss
