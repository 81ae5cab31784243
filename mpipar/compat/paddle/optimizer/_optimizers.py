"""The optimizers. Each sorts its parameters into groups of one of `mp.optim`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import mpipar as mp
from mpipar.compat._foreign import parameter_groups, refuse
from mpipar.compat.paddle._tensor import Tensor
from mpipar.compat.paddle.nn._clipping import ClipGradByGlobalNorm
from mpipar.compat.paddle.optimizer.lr import LRScheduler
from mpipar.compat.paddle.regularizer import L2Decay

Settings = dict[str, Any]


class Optimizer:
    """An optimizer of `mp.optim` with Paddle's names, which clips the gradients and adds the regularizers first."""

    _algorithm: Callable[..., mp.optim.Optimizer]
    _group_settings: tuple[str, ...] = ()
    """What a group may set, apart from `learning_rate` and `weight_decay`."""

    def __init__(
        self, learning_rate: Any, parameters: Iterable[Any], grad_clip: Any, multi_precision: bool, **defaults: Any
    ) -> None:
        if grad_clip is not None and not hasattr(grad_clip, "_apply"):
            refuse(f"grad_clip={grad_clip!r}, only ClipGradByGlobalNorm, ClipGradByNorm or ClipGradByValue")
        self._learning_rate, self._grad_clip = learning_rate, grad_clip
        self._parameter_list: list[Any] = []
        self._regularizers: list[tuple[Any, Any]] = []
        alike: dict[tuple[Any, ...], list[Any]] = {}
        given = [parameters] if isinstance(parameters, mp.Tensor) else list(parameters)
        is_grouped = any(isinstance(entry, dict) for entry in given)  # then Paddle ignores a ParamAttr's rate
        for group in parameter_groups(given, "learning_rate", "weight_decay", *self._group_settings):
            for parameter in group["params"]:
                if multi_precision and parameter.dtype.itemsize < 4:
                    refuse("multi_precision=True for half-precision parameters, only for float32 ones under auto_cast")
                settings = {"learning_rate": 1.0} | defaults | group
                settings |= {} if is_grouped else getattr(parameter, "optimize_attr", {})
                native, penalty = self._translate(parameter, settings)
                if penalty := getattr(parameter, "regularizer", None) or penalty:
                    self._regularizers.append((parameter, penalty if hasattr(penalty, "coeff") else L2Decay(penalty)))
                alike.setdefault(tuple(native.items()), []).append(parameter)
                self._parameter_list.append(parameter)
        groups = [dict(native, params=members) for native, members in alike.items()]
        self._groups = sorted(groups, key=lambda group: not group["lr"])  # mp.optim reads the rate from the first
        self._build(learning_rate() if isinstance(learning_rate, LRScheduler) else learning_rate)

    def _translate(self, parameter: Any, settings: Settings) -> tuple[Settings, Any]:
        """A parameter's settings for `mp.optim`, whose `lr` multiplies the optimizer's, and its regularizer."""
        raise NotImplementedError

    def _build(self, rate: float, shard_over: str | None = None) -> None:
        self._native = type(self)._algorithm(self._groups, 1.0, shard_over=shard_over)
        self._native.lr = rate
        if isinstance(self._learning_rate, LRScheduler):
            self._learning_rate._optimizers().add(self._native)

    def _shard(self, axis: str) -> None:
        """From now on, split state and update over a mesh axis."""
        state = self._native.state_dict()
        self._build(self.get_lr(), axis)
        self._load(state)

    def step(self) -> None:
        """Update each parameter that has a gradient, unless its `stop_gradient` is set."""
        for parameter in self._parameter_list:
            if not parameter.requires_grad:
                parameter.grad = None
        adjusts = self._grad_clip is not None or self._regularizers
        kept = {p: gradient for p in self._parameter_list if adjusts and (gradient := p.grad) is not None}
        with mp.no_grad():
            if self._grad_clip is not None:
                self._grad_clip._apply([p for p in kept if getattr(p, "need_clip", True)])
            if isinstance(self._grad_clip, ClipGradByGlobalNorm):  # Paddle does only this in place
                kept = {p: p.grad for p in kept}
            for parameter, regularizer in self._regularizers:
                if parameter.grad is not None:
                    parameter.grad = parameter.grad + regularizer._gradient(parameter)
        self._native.step()
        for parameter, gradient in kept.items():
            parameter.grad = gradient

    def minimize(self, loss: Any) -> None:
        """`step`. As in Paddle's dynamic mode, `loss.backward()` comes first."""
        self.step()

    def clear_grad(self, set_to_zero: bool = True) -> None:
        """Fill the gradients with zeros, or with `set_to_zero=False` drop them.

        Momentum and weight decay go on moving a parameter whose gradient is zero, but not one that has none.
        """
        for parameter in self._parameter_list:
            Tensor.clear_gradient(parameter, set_to_zero)

    def get_lr(self) -> float:
        """The learning rate."""
        return self._native.lr

    def set_lr(self, value: float) -> None:
        """Change the learning rate."""
        if isinstance(self._learning_rate, LRScheduler):
            raise mp.ArgumentError("this optimizer's rate is its scheduler's; call the scheduler's step()")
        self._native.lr = value

    def state_dict(self) -> dict[str, Any]:
        """The tensors of `mp.optim`'s `state_dict`, and a scheduler's state as `LR_Scheduler`."""
        state: dict[str, Any] = dict(self._native.state_dict())
        if isinstance(self._learning_rate, LRScheduler):
            state["LR_Scheduler"] = self._learning_rate.state_dict()
        return state

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`."""
        if (own := set(self.state_dict())) != set(state_dict):
            missing, surplus = sorted(own - set(state_dict)), sorted(set(state_dict) - own)
            raise mp.ArgumentError(f"the state does not fit this optimizer: missing {missing}, surplus {surplus}")
        self._load(state_dict)
        if isinstance(self._learning_rate, LRScheduler):
            self._learning_rate.set_state_dict(state_dict["LR_Scheduler"])

    def _load(self, state: Mapping[str, Any]) -> None:
        own = self._native.state_dict()
        for key in sorted(state.keys() - {"LR_Scheduler"}):
            mp.assign(own[key], state[key])


class SGD(Optimizer):
    """Stochastic gradient descent."""

    _algorithm = mp.optim.SGD

    def __init__(
        self,
        learning_rate: Any = 0.001,
        parameters: Iterable[Any] = (),
        weight_decay: Any = None,
        grad_clip: Any = None,
        multi_precision: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, parameters, grad_clip, multi_precision, weight_decay=weight_decay)

    def _translate(self, parameter: Any, settings: Settings) -> tuple[Settings, Any]:
        return {"lr": settings["learning_rate"]}, settings["weight_decay"]


class Momentum(Optimizer):
    """Gradient descent with momentum."""

    _algorithm, _group_settings = mp.optim.SGD, ("momentum",)

    def __init__(
        self,
        learning_rate: Any = 0.001,
        momentum: float = 0.9,
        parameters: Iterable[Any] = (),
        use_nesterov: bool = False,
        weight_decay: Any = None,
        grad_clip: Any = None,
        multi_precision: bool = False,
        *,
        use_multi_tensor: bool = False,
        name: str | None = None,
    ) -> None:
        defaults = {"momentum": momentum, "use_nesterov": use_nesterov, "weight_decay": weight_decay}
        super().__init__(learning_rate, parameters, grad_clip, multi_precision, **defaults)

    def _translate(self, parameter: Any, settings: Settings) -> tuple[Settings, Any]:
        native = {"lr": settings["learning_rate"], "momentum": settings["momentum"]}
        return native | {"nesterov": settings["use_nesterov"]}, settings["weight_decay"]


def _moments(settings: Settings) -> Settings:
    betas = settings["beta1"], settings["beta2"]
    return {"lr": settings["learning_rate"], "betas": betas, "eps": settings["epsilon"]}


class Adam(Optimizer):
    """Adam, whose weight decay is added to the gradient."""

    _algorithm, _group_settings = mp.optim.Adam, ("beta1", "beta2", "epsilon")

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameters: Iterable[Any] = (),
        weight_decay: Any = None,
        grad_clip: Any = None,
        lazy_mode: bool = False,
        multi_precision: bool = False,
        use_multi_tensor: bool = False,
        name: str | None = None,
    ) -> None:
        defaults = {"beta1": beta1, "beta2": beta2, "epsilon": epsilon, "weight_decay": weight_decay}
        super().__init__(learning_rate, parameters, grad_clip, multi_precision, **defaults)

    def _translate(self, parameter: Any, settings: Settings) -> tuple[Settings, Any]:
        return _moments(settings), settings["weight_decay"]


class AdamW(Optimizer):
    """Adam with decoupled weight decay. `lr_ratio` gets each parameter, and `apply_decay_param_fun` its name."""

    _algorithm, _group_settings = mp.optim.AdamW, ("beta1", "beta2", "epsilon")

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameters: Iterable[Any] = (),
        weight_decay: float = 0.01,
        lr_ratio: Callable[[Any], float] | None = None,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        grad_clip: Any = None,
        lazy_mode: bool = False,
        multi_precision: bool = False,
        name: str | None = None,
    ) -> None:
        self._lr_ratio, self._decays = lr_ratio, apply_decay_param_fun
        defaults = {"beta1": beta1, "beta2": beta2, "epsilon": epsilon, "weight_decay": weight_decay}
        super().__init__(learning_rate, parameters, grad_clip, multi_precision, **defaults)

    def _translate(self, parameter: Any, settings: Settings) -> tuple[Settings, Any]:
        native, decays = _moments(settings), self._decays is None or self._decays(parameter.name)
        native["lr"] *= 1 if self._lr_ratio is None else self._lr_ratio(parameter)
        return native | {"weight_decay": settings["weight_decay"] if decays else 0}, None
