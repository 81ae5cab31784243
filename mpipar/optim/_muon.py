"""Muon: the momentum of a matrix, made nearly orthogonal."""

import math
from collections.abc import Iterable
from typing import Any

from mpipar._ops.pointwise import maximum
from mpipar._partition.layouts import cut_only_along, laid_out_like, settled
from mpipar._tensor.tensor import Tensor, read, wrap
from mpipar.optim._algorithms import norm, require
from mpipar.optim._optimizer import Optimizer, Settings, State

_ADJUSTMENTS = None, "original", "match_rms_adamw"


class Muon(Optimizer):
    """Muon, for the matrices of hidden layers, with the arguments of `torch.optim.Muon`.

    It iterates in float32, or in float64 for such parameters, where PyTorch does in bfloat16. A cut matrix is never
    gathered: each iteration sums a square of its shorter side over the ranks.

    Args:
        params: Matrices, or groups of them. Give the other parameters to another optimizer.
        lr: The learning rate.
        weight_decay: Decoupled, as in `AdamW`.
        momentum: How much of the running mean of the gradients is kept in a step.
        nesterov: Use Nesterov's form of the momentum.
        ns_coefficients: Of the odd polynomial of the Newton-Schulz iteration.
        eps: The least norm by which the momentum is divided.
        ns_steps: The number of iterations.
        adjust_lr_fn: Scales the rate: None or `"original"` by `sqrt(max(1, outputs / inputs))`, and
            `"match_rms_adamw"` by `0.2 * sqrt(max(outputs, inputs))`.
        input_dim: The dim that counts the inputs: 1 as in PyTorch, or 0 for the weights of `nn.Linear`.
        shard_over: A mesh axis over which state and update are split (ZeRO).
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        input_dim: int = 1,
        shard_over: str | None = None,
    ) -> None:
        defaults = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov}
        iteration = {"ns_coefficients": ns_coefficients, "eps": eps, "ns_steps": ns_steps}
        scaling = {"adjust_lr_fn": adjust_lr_fn, "input_dim": input_dim}
        super().__init__(params, defaults | iteration | scaling, shard_over)

    def check_group(self, group: Settings) -> None:
        """Refuse parameters that are no matrices, and settings out of range."""
        for parameter in group["params"]:
            require(parameter.dtype.kind != "c", "Muon takes no complex parameters; give those to an AdamW")
            require(parameter.ndim == 2, f"Muon takes matrices, not {parameter._value.type}; give that to an AdamW")
        for name in "momentum", "weight_decay", "eps":
            require(group[name] >= 0, f"{name} cannot be negative")
        steps, adjustment = group["ns_steps"], group["adjust_lr_fn"]
        require(isinstance(steps, int) and 0 <= steps < 100, f"ns_steps is a whole number below 100, not {steps!r}")
        require(len(group["ns_coefficients"]) == 3, "ns_coefficients are three numbers")
        require(adjustment in _ADJUSTMENTS, f"adjust_lr_fn is one of {_ADJUSTMENTS}, not {adjustment!r}")
        require(group["input_dim"] in (0, 1), f"input_dim is 0 or 1, not {group['input_dim']!r}")

    def state_names(self, group: Settings) -> tuple[str, ...]:
        """The running mean of the gradients."""
        return ("momentum_buffer",)

    def update_parameter(self, value: Tensor, gradient: Tensor, state: State, group: Settings, lr: Tensor) -> Tensor:
        """The decay, and a step against the orthogonalised momentum."""
        beta = group["momentum"]
        mean = state["momentum_buffer"] = beta * state["momentum_buffer"] + (1 - beta) * gradient
        direction = _orthogonalised(beta * mean + (1 - beta) * gradient if group["nesterov"] else mean, group)
        inputs, outputs = value.shape[:: -1 if group["input_dim"] else 1]
        if group["adjust_lr_fn"] == "match_rms_adamw":
            scale = 0.2 * math.sqrt(max(inputs, outputs))
        else:
            scale = math.sqrt(max(1, outputs / max(inputs, 1)))
        decay, rate = (x.astype(value.dtype) for x in (1 - lr * group["weight_decay"], lr * scale))
        return value * decay - rate * direction


def _orthogonalised(matrix: Tensor, group: Settings) -> Tensor:
    """`matrix` with its singular values near 1, and its cuts."""
    (a, b, c), is_tall = group["ns_coefficients"], matrix.shape[0] > matrix.shape[1]
    x = wrap(cut_only_along(read(matrix.T if is_tall else matrix), 1, "Muon's iteration"))
    x = x / maximum(norm(x), group["eps"])
    for _ in range(group["ns_steps"]):
        gram = wrap(settled(read(x @ x.T), "Muon's iteration"))
        x = a * x + (b * gram + c * (gram @ gram)) @ x
    return wrap(laid_out_like(read(x.T if is_tall else x), read(matrix), "Muon's update"))
