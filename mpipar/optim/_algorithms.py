"""SGD and AdamW, with PyTorch's formulas. Under `jit` an update is one pass over memory."""

from collections.abc import Iterable
from typing import Any

from mpipar._base.errors import ArgumentError
from mpipar._ops.pointwise import maximum, sqrt
from mpipar._tensor.state import assign
from mpipar._tensor.tensor import Tensor
from mpipar.optim._optimizer import Group, Optimizer


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise ArgumentError(message)


class SGD(Optimizer):
    """Stochastic gradient descent. `shard_over` names a mesh axis over which state and update are split (ZeRO)."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        shard_over: str | None = None,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"nesterov": nesterov, "maximize": maximize}, shard_over)

    def _check(self, settings: dict[str, Any]) -> None:
        _require(
            min(settings["momentum"], settings["weight_decay"]) >= 0, "momentum and weight_decay cannot be negative"
        )
        suits_nesterov = settings["momentum"] > 0 and not settings["dampening"]
        _require(suits_nesterov or not settings["nesterov"], "nesterov needs a momentum and no dampening")

    def _state_names(self, group: Group) -> tuple[str, ...]:
        return ("momentum", "step") if group["momentum"] else ()

    def _update(self, value: Tensor, gradient: Tensor, state: dict[str, Tensor], group: Group, lr: Tensor) -> Tensor:
        if group["maximize"]:
            gradient = -gradient
        if group["weight_decay"]:
            gradient = gradient + group["weight_decay"] * value
        if group["momentum"]:
            share = 1 - group["dampening"] * (state["step"] > 0).astype(value.dtype)  # the first step is not damped
            velocity = group["momentum"] * state["momentum"] + share * gradient
            assign(state["momentum"], velocity)
            assign(state["step"], state["step"] + 1)
            gradient = gradient + group["momentum"] * velocity if group["nesterov"] else velocity
        return value - lr.astype(value.dtype) * gradient


class AdamW(Optimizer):
    """Adam with decoupled weight decay. `shard_over` names a mesh axis over which state and update are split (ZeRO)."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        weight_decay: float = 0.01,
        shard_over: str | None = None,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        amsgrad: bool = False,
        maximize: bool = False,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"amsgrad": amsgrad, "maximize": maximize}, shard_over)

    def _check(self, settings: dict[str, Any]) -> None:
        _require(
            not isinstance(settings["weight_decay"], tuple), "the third argument is weight_decay; pass betas= by name"
        )
        _require(min(settings["eps"], settings["weight_decay"]) >= 0, "eps and weight_decay cannot be negative")
        betas = settings["betas"]
        _require(
            len(betas) == 2 and all(0 <= beta < 1 for beta in betas), f"betas are two numbers in [0, 1), not {betas}"
        )

    def _state_names(self, group: Group) -> tuple[str, ...]:
        return ("step", "exp_avg", "exp_avg_sq") + ("max_exp_avg_sq",) * bool(group["amsgrad"])

    def _update(self, value: Tensor, gradient: Tensor, state: dict[str, Tensor], group: Group, lr: Tensor) -> Tensor:
        (beta1, beta2), step = group["betas"], state["step"] + 1
        scalars = 1 - lr * group["weight_decay"], lr / (1 - beta1**step), 1 / sqrt(1 - beta2**step)
        decay, rate, correction = (scalar.astype(value.dtype) for scalar in scalars)
        if group["maximize"]:
            gradient = -gradient
        new = {
            "step": step,
            "exp_avg": beta1 * state["exp_avg"] + (1 - beta1) * gradient,
            "exp_avg_sq": beta2 * state["exp_avg_sq"] + (1 - beta2) * (gradient * gradient),
        }
        square = new["exp_avg_sq"]
        if group["amsgrad"]:
            square = new["max_exp_avg_sq"] = maximum(state["max_exp_avg_sq"], square)
        for name, tensor in new.items():
            assign(state[name], tensor)
        return value * decay - rate * new["exp_avg"] / (sqrt(square) * correction + group["eps"])
