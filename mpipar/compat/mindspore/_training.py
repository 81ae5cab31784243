"""Optimizers, and the Cells that make a training step."""

from collections.abc import Iterable, Sequence
from typing import Any

import mpipar as mp
from mpipar.compat.mindspore._cell import Cell
from mpipar.compat.mindspore._gradients import differentiate
from mpipar.compat.mindspore._tensor import ParameterTuple


class Optimizer:
    """Called with a gradient for each of its `parameters`, it updates them."""

    def __init__(self, native: mp.optim.Optimizer, loss_scale: float, decay: float = 0) -> None:
        self._native, self._loss_scale, self._decay = native, loss_scale, decay
        self.parameters = ParameterTuple(p for group in native.param_groups for p in group["params"])

    def __call__(self, gradients: Sequence[mp.Tensor]) -> None:
        """Take one step."""
        if len(gradients) != len(self.parameters):
            raise mp.ArgumentError(
                f"the optimizer has {len(self.parameters)} parameters, but got {len(gradients)} gradients"
            )
        with mp.no_grad():
            for parameter, gradient in zip(self.parameters, gradients):
                gradient = gradient if self._loss_scale == 1 else gradient / self._loss_scale
                decays = self._decay and not any(word in parameter.name for word in ("beta", "gamma"))
                parameter.grad = gradient + self._decay * parameter if decays else gradient
        self._native.step()
        self._native.zero_grad()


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
        super().__init__(mp.optim.SGD(params, learning_rate, momentum, dampening, weight_decay, nesterov), loss_scale)


class Momentum(Optimizer):
    """Gradient descent with momentum. Parameters with `beta` or `gamma` in their names do not decay."""

    def __init__(
        self,
        params: Iterable[Any],
        learning_rate: float,
        momentum: float,
        weight_decay: float = 0.0,
        loss_scale: float = 1.0,
        use_nesterov: bool = False,
    ) -> None:
        super().__init__(mp.optim.SGD(params, learning_rate, momentum, nesterov=use_nesterov), loss_scale, weight_decay)


class Adam(Optimizer):
    """Adam, whose weight decay is added to the gradient as in `Momentum`."""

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
        native = mp.optim.AdamW(params, learning_rate, 0, betas=(beta1, beta2), eps=eps)
        super().__init__(native, loss_scale, weight_decay)


class WithLossCell(Cell):
    """`loss_fn(backbone(data), label)`."""

    def __init__(self, backbone: Cell, loss_fn: Cell) -> None:
        super().__init__()
        self.backbone_network, self.loss_fn = backbone, loss_fn

    def construct(self, data: Any, label: Any) -> Any:
        """The loss."""
        return self.loss_fn(self.backbone_network(data), label)


class TrainOneStepCell(Cell):
    """One step of `optimizer` down the gradient of `network`'s result, whose cotangent is all `sens`."""

    def __init__(self, network: Cell, optimizer: Optimizer, sens: float = 1.0) -> None:
        super().__init__()
        self.network, self.optimizer, self.sens = network, optimizer, sens

    def construct(self, *inputs: Any) -> Any:
        """The loss before the step."""
        loss, _, gradients = differentiate(self.network, inputs, [], self.optimizer.parameters, self.sens)
        self.optimizer(gradients)
        return loss
