"""`paddle.amp`: mixed precision by `mp.autocast`, and loss scaling."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import mpipar as mp
from mpipar.compat._foreign import refuse, require, uncovered
from mpipar.compat.paddle.nn._clipping import global_norm
from mpipar.compat.paddle.optimizer._optimizers import Optimizer

__all__ = ["GradScaler", "auto_cast", "decorate", "is_bfloat16_supported", "is_float16_supported"]
__getattr__ = uncovered("paddle.amp")

_LOWERED = {"conv2d", "einsum", "flash_attn", "matmul", "matmul_v2", "mul"}
"""Paddle's names for what `mp.autocast` computes in half precision."""


def auto_cast(
    enable: bool = True,
    custom_white_list: Iterable[str] | None = None,
    custom_black_list: Iterable[str] | None = None,
    level: str = "O1",
    dtype: Any = "float16",
    use_promote: bool = True,
) -> Any:
    """A block in which products, convolutions and attention are computed in `dtype`, at either level."""
    require("level", level, "O0", "O1", "O2", "OD")
    require("use_promote", use_promote, True)
    if moved := sorted(set(custom_white_list or ()) - _LOWERED | set(custom_black_list or ()) & _LOWERED):
        refuse(f"moving {moved} to another list of auto_cast")
    return mp.autocast(dtype, True) if enable and level != "O0" else mp.autocast(enabled=False)


def decorate(
    models: Any,
    optimizers: Any = None,
    level: str = "O1",
    dtype: Any = "float16",
    master_weight: bool | None = None,
    save_dtype: str | None = None,
    master_grad: bool = False,
) -> Any:
    """The models and optimizers as they are: parameters stay float32, and so are their own master weights."""
    require("level", level, "O1", "O2")
    require("master_weight", master_weight, None, True)
    require("save_dtype", save_dtype, None, "float32")
    return models if optimizers is None else (models, optimizers)


def is_float16_supported(device: str | None = None) -> bool:
    """Always True."""
    return True


is_bfloat16_supported = is_float16_supported


class GradScaler:
    """Scales the loss up and the gradients down again. All ranks skip a step whose gradients overflow on any."""

    def __init__(
        self,
        enable: bool = True,
        init_loss_scaling: float = 2.0**16,
        incr_ratio: float = 2.0,
        decr_ratio: float = 0.5,
        incr_every_n_steps: int = 2000,
        decr_every_n_nan_or_inf: int = 1,
        use_dynamic_loss_scaling: bool = True,
    ) -> None:
        self._enabled, self._is_dynamic = enable, enable and use_dynamic_loss_scaling
        self._scale = mp.tensor(init_loss_scaling if enable else 1, mp.float64)  # data, for a compiled step
        self._rules = {True: (incr_every_n_steps, incr_ratio), False: (decr_every_n_nan_or_inf, decr_ratio)}
        self._streak = {True: 0, False: 0}
        """The finite steps, and the others, in a row."""
        self._is_finite: dict[Optimizer, bool] = {}
        """For each optimizer that has been unscaled since the last `update`."""
        self._stepped: set[Optimizer] = set()

    def scale(self, var: Any) -> Any:
        """The loss times the scale, in float32 at least."""
        return var * self._scale_for(var) if self._enabled else var

    def _scale_for(self, x: mp.Tensor) -> mp.Tensor:
        return self._scale.astype(mp.float64 if x.dtype == mp.float64 else mp.float32)

    def unscale_(self, optimizer: Optimizer) -> None:
        """Divide the gradients by the scale, which `step` does otherwise."""
        if not self._enabled:
            return
        if optimizer in self._is_finite:
            raise mp.ArgumentError("these gradients have been unscaled already; call update() after each step")
        parameters = [parameter for parameter in optimizer._parameter_list if parameter.grad is not None]
        for parameter in parameters:
            parameter.grad = parameter.grad / self._scale_for(parameter)
        self._is_finite[optimizer] = math.isfinite(global_norm(parameters).item())

    def step(self, optimizer: Optimizer) -> None:
        """The optimizer's step on the unscaled gradients, unless one of them is not finite."""
        if self._enabled and (optimizer not in self._is_finite or optimizer in self._stepped):
            self.unscale_(optimizer)
        self._stepped.add(optimizer)
        if self._is_finite.get(optimizer, True):
            optimizer.step()

    def update(self) -> None:
        """End the step. After enough finite steps in a row the scale grows, and after enough others it shrinks."""
        is_finite = all(self._is_finite.values())
        self._is_finite, self._stepped = {}, set()
        if self._is_dynamic:
            (length, ratio), count = self._rules[is_finite], self._streak[is_finite] + 1
            self._streak = {is_finite: count % length, not is_finite: 0}
            mp.assign(self._scale, self._scale * (ratio if count == length else 1))

    def minimize(self, optimizer: Optimizer, *loss: Any) -> None:
        """`step` and `update`."""
        self.step(optimizer)
        self.update()

    def state_dict(self) -> dict[str, Any]:
        """The scale, and how near it is to changing."""
        return {"scale": self._scale.item(), "incr_count": self._streak[True], "decr_count": self._streak[False]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`."""
        mp.assign(self._scale, state_dict["scale"])
        self._streak = {True: state_dict["incr_count"], False: state_dict["decr_count"]}
