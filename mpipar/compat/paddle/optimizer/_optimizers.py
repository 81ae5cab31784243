"""The optimizers. Each sorts its parameters into groups of one of `mp.optim`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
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

    _schedule: LRScheduler | None = None
    _grad_clip: Any = None
    _regularizers: Sequence[tuple[Any, Any]] = ()

    def __init__(self, native: mp.optim.Optimizer) -> None:
        if not isinstance(native, mp.optim.Optimizer):
            refuse("a subclass of paddle's Optimizer, only Optimizer(native) around a subclass of mp.optim.Optimizer")
        self._native = native
        self._parameter_list: list[Any] = [parameter for group in native.param_groups for parameter in group["params"]]

    def _shard(self, axis: str) -> None:
        """From now on, split state and update over a mesh axis."""
        refuse(f"a stage of ZeRO around a native optimizer, only its own shard_over={axis!r}")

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
        if self._schedule is not None:
            raise mp.ArgumentError("this optimizer's rate is its scheduler's; call the scheduler's step()")
        self._native.lr = value

    def state_dict(self) -> dict[str, Any]:
        """The tensors of `mp.optim`'s `state_dict` but for the rates, and a scheduler's state as `LR_Scheduler`."""
        state: dict[str, Any] = {key: x for key, x in self._native.state_dict().items() if not key.startswith("lr.")}
        if self._schedule is not None:
            state["LR_Scheduler"] = self._schedule.state_dict()
        return state

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`. A rate that is a plain number stays what it is."""
        if (own := set(self.state_dict())) != set(state_dict):
            missing, surplus = sorted(own - set(state_dict)), sorted(set(state_dict) - own)
            raise mp.ArgumentError(f"the state does not fit this optimizer: missing {missing}, surplus {surplus}")
        self._load(state_dict)
        if self._schedule is not None:
            self._schedule.set_state_dict(state_dict["LR_Scheduler"])

    def _load(self, state: Mapping[str, Any]) -> None:
        own = self._native.state_dict()
        for key in sorted(state.keys() - {"LR_Scheduler"}):
            mp.assign(own[key], state[key])


class _Translated(Optimizer):
    """Sorts the parameters into groups for `_algorithm`, by the settings that they have now."""

    _algorithm: Callable[..., mp.optim.Optimizer]
    _group_settings: tuple[str, ...] = ()
    """What a group may set, apart from `learning_rate` and `weight_decay`."""

    def __init__(
        self, learning_rate: Any, parameters: Iterable[Any], grad_clip: Any, multi_precision: bool, **defaults: Any
    ) -> None:
        if grad_clip is not None and not hasattr(grad_clip, "_apply"):
            refuse(f"grad_clip={grad_clip!r}, only ClipGradByGlobalNorm, ClipGradByNorm or ClipGradByValue")
        if isinstance(learning_rate, LRScheduler):
            self._schedule, learning_rate = learning_rate, learning_rate()
        self._grad_clip, self._parameter_list, self._regularizers = grad_clip, [], []
        alike: dict[tuple[Any, ...], list[Any]] = {}
        given = [parameters] if isinstance(parameters, mp.Tensor) else list(parameters)
        is_grouped = any(isinstance(entry, dict) for entry in given)  # then Paddle ignores a ParamAttr's rate
        for group in parameter_groups(given, "learning_rate", "weight_decay", *self._group_settings):
            for parameter in group["params"]:
                if multi_precision and parameter.dtype.itemsize < 4:
                    refuse("multi_precision=True for half-precision parameters, only for float32 ones under auto_cast")
                own_rate, own_penalty = _attributes(parameter)
                settings = {"learning_rate": 1.0 if is_grouped else own_rate} | defaults | group
                native, penalty = self._translate(parameter, settings)
                if penalty := own_penalty or penalty:
                    self._regularizers.append((parameter, penalty if hasattr(penalty, "coeff") else L2Decay(penalty)))
                alike.setdefault(tuple(native.items()), []).append(parameter)
                self._parameter_list.append(parameter)
        self._groups = [dict(native, params=members) for native, members in alike.items()]
        self._sorted_by = [*map(_attributes, self._parameter_list)]
        self._build(learning_rate)

    def _translate(self, parameter: Any, settings: Settings) -> tuple[Settings, Any]:
        """A parameter's settings for `mp.optim`, whose `lr` multiplies the optimizer's, and its regularizer."""
        raise NotImplementedError

    def _build(self, rate: float, shard_over: str | None = None) -> None:
        self._native = type(self)._algorithm(self._groups, 1.0, shard_over=shard_over)
        self._native.lr = rate
        if self._schedule is not None:
            self._schedule._optimizers().add(self._native)

    def _shard(self, axis: str) -> None:
        state = self.state_dict()
        self._build(self.get_lr(), axis)
        self._load(state)

    def step(self) -> None:
        """Update each parameter that has a gradient, unless its `stop_gradient` is set."""
        if self._sorted_by != [*map(_attributes, self._parameter_list)]:
            refuse("a change of a parameter's optimize_attr or regularizer, only before the optimizer is made")
        super().step()


def _attributes(parameter: Any) -> tuple[float, Any]:
    """The factor on its rate, and its regularizer. Plain tensors have neither."""
    return getattr(parameter, "optimize_attr", {}).get("learning_rate", 1.0), getattr(parameter, "regularizer", None)


class SGD(_Translated):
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


class Momentum(_Translated):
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
        return native | {"nesterov": settings["use_nesterov"] and settings["momentum"] != 0}, settings["weight_decay"]


def _moments(settings: Settings) -> Settings:
    betas = settings["beta1"], settings["beta2"]
    return {"lr": settings["learning_rate"], "betas": betas, "eps": settings["epsilon"]}


class Adam(_Translated):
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


class AdamW(_Translated):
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
