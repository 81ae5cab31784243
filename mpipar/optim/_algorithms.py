"""SGD and the Adam family, with PyTorch's formulas. Under `jit` an element-wise update is one pass over memory."""

from collections.abc import Iterable
from typing import Any

from mpipar._base.errors import ArgumentError
from mpipar._ops.pointwise import maximum, sqrt, where
from mpipar._tensor.tensor import Tensor
from mpipar.optim._optimizer import Optimizer, Settings, State


def require(holds: bool, message: str) -> None:
    """Refuse a setting."""
    if not holds:
        raise ArgumentError(message)


def norm(x: Tensor) -> Tensor:
    """The L2 norm of all of `x`, however it is cut."""
    return sqrt((x * x).sum())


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

    def check_group(self, group: Settings) -> None:
        """Refuse negative settings, and Nesterov's form without a plain momentum."""
        require(min(group["momentum"], group["weight_decay"]) >= 0, "momentum and weight_decay cannot be negative")
        suits_nesterov = group["momentum"] > 0 and not group["dampening"]
        require(suits_nesterov or not group["nesterov"], "nesterov needs a momentum and no dampening")

    def state_names(self, group: Settings) -> tuple[str, ...]:
        """Only a momentum needs state."""
        return ("momentum", "step") if group["momentum"] else ()

    def update_parameter(self, value: Tensor, gradient: Tensor, state: State, group: Settings, lr: Tensor) -> Tensor:
        """A step against the gradient, or its momentum."""
        if group["maximize"]:
            gradient = -gradient
        if group["weight_decay"]:
            gradient = gradient + group["weight_decay"] * value
        if group["momentum"]:
            share = 1 - group["dampening"] * (state["step"] > 0).astype(value.dtype)  # the first step is not damped
            velocity = group["momentum"] * state["momentum"] + share * gradient
            state.update(momentum=velocity, step=state["step"] + 1)
            gradient = gradient + group["momentum"] * velocity if group["nesterov"] else velocity
        return value - lr.astype(value.dtype) * gradient


class _Moments(Optimizer):
    """An optimizer that keeps running means of the gradient and of its square."""

    def check_group(self, group: Settings) -> None:
        """Refuse negative settings, and betas outside [0, 1)."""
        require(not isinstance(group["weight_decay"], tuple), "the third argument is weight_decay; pass betas= by name")
        require(min(group["eps"], group["weight_decay"]) >= 0, "eps and weight_decay cannot be negative")
        betas = group["betas"]
        is_pair = hasattr(betas, "__len__") and len(betas) == 2
        require(is_pair and all(0 <= beta < 1 for beta in betas), f"betas are two numbers in [0, 1), not {betas}")

    def state_names(self, group: Settings) -> tuple[str, ...]:
        """The step and the two means, with PyTorch's names."""
        return ("step", "exp_avg", "exp_avg_sq") + ("max_exp_avg_sq",) * bool(group.get("amsgrad"))


def _adam_step(gradient: Tensor, state: State, group: Settings, lr: Tensor | float) -> Tensor:
    """Advance the means, and return `lr` times the first over the root of the second, both without their bias."""
    (beta1, beta2), step = group["betas"], state["step"] + 1
    rate, correction = (x.astype(gradient.dtype) for x in (lr / (1 - beta1**step), 1 / sqrt(1 - beta2**step)))
    mean = beta1 * state["exp_avg"] + (1 - beta1) * gradient
    square = beta2 * state["exp_avg_sq"] + (1 - beta2) * (gradient * gradient)
    state.update(step=step, exp_avg=mean, exp_avg_sq=square)
    if group.get("amsgrad"):
        square = state["max_exp_avg_sq"] = maximum(state["max_exp_avg_sq"], square)
    return rate * mean / (sqrt(square) * correction + group["eps"])


class Adam(_Moments):
    """Adam, whose weight decay is added to the gradient. `shard_over` is as for `AdamW`."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        shard_over: str | None = None,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"amsgrad": amsgrad, "maximize": maximize}, shard_over)

    def update_parameter(self, value: Tensor, gradient: Tensor, state: State, group: Settings, lr: Tensor) -> Tensor:
        """Adam's step, on the gradient with the decay."""
        if group["maximize"]:
            gradient = -gradient
        if group["weight_decay"]:
            gradient = gradient + group["weight_decay"] * value
        return value - _adam_step(gradient, state, group, lr)


class AdamW(_Moments):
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

    def update_parameter(self, value: Tensor, gradient: Tensor, state: State, group: Settings, lr: Tensor) -> Tensor:
        """The decay, and Adam's step."""
        decay = (1 - lr * group["weight_decay"]).astype(value.dtype)
        return value * decay - _adam_step(-gradient if group["maximize"] else gradient, state, group, lr)


class Lamb(_Moments):
    """LAMB (You et al., 2020), for large batches. `shard_over` is as for `AdamW`.

    It takes AdamW's direction, decay included, at a length of `lr` times the norm of the whole parameter. Where either
    norm is 0, the step is AdamW's.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        *,
        shard_over: str | None = None,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}, shard_over)

    def update_parameter(self, value: Tensor, gradient: Tensor, state: State, group: Settings, lr: Tensor) -> Tensor:
        """AdamW's step, times the ratio of the two norms."""
        direction = _adam_step(gradient, state, group, 1.0) + group["weight_decay"] * value
        size, length = norm(value), norm(direction)
        is_scaled = (size > 0) & (length > 0)
        trust = where(is_scaled, size, 1) / where(is_scaled, length, 1)
        return value - (lr.astype(value.dtype) * trust) * direction
