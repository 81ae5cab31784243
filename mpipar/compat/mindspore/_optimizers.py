"""Optimizers. Each is MindSpore's formula for one parameter, on the hooks of `mp.optim.Optimizer`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import mpipar as mp
from mpipar.compat._foreign import parameter_groups, refuse, retyped
from mpipar.compat.mindspore._tensor import ParameterTuple, Tensor
from mpipar.compat.mindspore.ops import PRIMITIVES

State = dict[str, mp.Tensor]
Group = Mapping[str, Any]


class _Native(mp.optim.Optimizer):
    """Keeps the state of an `Optimizer`, wherever the parameters lie. Each parameter is a group."""

    def __init__(self, formula: "Optimizer", groups: list[dict[str, Any]]) -> None:
        self._formula = formula
        super().__init__(groups, {"lr": 0})

    def state_names(self, group: Group) -> tuple[str, ...]:
        return ("step", *self._formula.state)

    def update_parameter(
        self, value: mp.Tensor, gradient: mp.Tensor, state: State, group: Group, lr: mp.Tensor
    ) -> mp.Tensor:
        formula, old = self._formula, dict(state)
        state["step"] = state["step"] + 1
        gradient = gradient if formula._loss_scale == 1 else gradient / formula._loss_scale
        new = formula.update(value, gradient, state, group, lr.astype(value.dtype))
        if formula.is_lazy and getattr(group["params"][0], "_is_sparse", False):
            is_used = mp.any(gradient != 0, tuple(range(1, value.ndim)), keepdims=True)
            state.update({name: mp.where(is_used, state[name], old[name]) for name in formula.state})
            return mp.where(is_used, new, value)
        return new


def _schedule(rate: Any) -> Callable[[mp.Tensor], Any] | float:
    """A number, or a function of the step. A scalar tensor is read at each step, and a list has a rate for each."""
    if callable(rate):
        return lambda step: rate(retyped(Tensor, step))
    if isinstance(rate, mp.Tensor) and not rate.ndim:
        return lambda step: rate
    if isinstance(rate, Iterable):
        rates = rate if isinstance(rate, mp.Tensor) else mp.tensor(list(rate), mp.float64)
        if rates.ndim > 1:
            raise mp.ArgumentError(f"learning rates are one for each step, not of shape {rates.shape}")
        return lambda step: rates[step]
    return rate


def _check(holds: bool, message: str) -> None:
    if not holds:
        raise mp.ArgumentError(message)


class Optimizer:
    """Called with a gradient for each of its `parameters`, it updates them.

    Unless the caller made groups, parameters with `beta` or `gamma` in their names do not decay.
    """

    state: tuple[str, ...] = ()
    """The names of what it keeps for each parameter, beside the `step`, which is 1 in the first update."""
    is_lazy = False
    """Whether it leaves alone the rows of a table that a sparse lookup did not use."""
    _exempt: tuple[str, ...] = ("beta", "gamma")

    def __init__(self, params: Iterable[Any], learning_rate: Any, weight_decay: float, loss_scale: float = 1) -> None:
        given = list(params)
        is_grouped = bool(given) and isinstance(given[0], dict)
        order = [p for group in given if is_grouped for p in group.get("order_params", ())]
        groups: list[dict[str, Any]] = []
        for group in parameter_groups([g for g in given if not is_grouped or "params" in g], "lr", "weight_decay"):
            rate = _schedule(group.get("lr", learning_rate))
            rates = {"lr": 0, "schedule": rate} if callable(rate) else {"lr": rate, "schedule": None}
            for p in group["params"]:
                is_exempt = not is_grouped and any(word in getattr(p, "name", "") for word in self._exempt)
                decay = 0 if is_exempt else group.get("weight_decay", weight_decay)
                _check(decay >= 0, f"weight_decay cannot be negative, but is {decay}")
                wide = mp.float64 if p.dtype == mp.float64 else mp.float32
                factored = [mp.zeros(shape, wide) for shape in self.factored_state(p.shape)]
                groups.append({"params": [p], "weight_decay": decay, "factored": factored, **rates})
        listed = [group["params"][0] for group in groups]
        _check(not order or set(order) == set(listed), "order_params must list the parameters of the groups")
        _check(loss_scale > 0, f"loss_scale must be positive, not {loss_scale}")
        self.parameters = ParameterTuple(order or listed)
        self._start(groups, loss_scale)

    def _start(self, groups: list[dict[str, Any]], loss_scale: float) -> None:
        self._groups, self._loss_scale, self.global_step = groups, loss_scale, Tensor(0, mp.int32)
        self._native = _Native(self, groups)

    def __init_subclass__(cls) -> None:
        if "construct" in vars(cls) and Optimizer in cls.__bases__:
            refuse(f"an optimizer that is written from scratch, as {cls.__name__} is")

    def __call__(self, gradients: Sequence[mp.Tensor], skip: mp.Tensor | None = None) -> None:
        """Take one step, unless `skip` is true."""
        written = [] if skip is None else [*self.parameters, *self._native.state_dict().values(), self.global_step]
        written += [x for group in self._groups if skip is not None for x in group["factored"]]
        before = [x.detach() for x in written]
        with mp.no_grad():
            self.construct(retyped(Tensor, tuple(gradients)))
            for x, old in zip(written, before):
                mp.assign(x, mp.where(skip, old, x))

    def construct(self, gradients: Sequence[mp.Tensor]) -> None:
        """The step. A subclass may change the gradients, and then call this."""
        if len(gradients) != len(self.parameters):
            raise mp.ArgumentError(
                f"the optimizer has {len(self.parameters)} parameters, but got {len(gradients)} gradients"
            )
        rate_of = cache(lambda schedule: mp.reshape(schedule(self.global_step), ()))
        for group in self._native.param_groups:
            if group["schedule"]:
                group["lr"] = rate_of(group["schedule"])
        for parameter, gradient in zip(self.parameters, gradients):
            parameter.grad = gradient
        self._native.step()
        self._native.zero_grad()
        mp.assign(self.global_step, self.global_step + 1)

    def factored_state(self, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
        """The shapes of the state that does not have its parameter's. It is the group's `factored`."""
        return []

    def update(self, value: mp.Tensor, gradient: mp.Tensor, state: State, group: Group, rate: mp.Tensor) -> mp.Tensor:
        """A parameter's new value. By default its decay is added to its gradient."""
        decay = group["weight_decay"]
        return self.descend(value, gradient + decay * value if decay else gradient, state, rate)

    def descend(self, value: mp.Tensor, gradient: mp.Tensor, state: State, rate: mp.Tensor) -> mp.Tensor:
        """A parameter's new value, from a gradient that includes the decay."""
        raise NotImplementedError


class SGD(Optimizer):
    """Stochastic gradient descent. The first step is not damped."""

    def __init__(
        self,
        params: Iterable[Any],
        learning_rate: Any = 0.1,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        loss_scale: float = 1.0,
    ) -> None:
        _check(momentum >= 0, f"momentum cannot be negative, but is {momentum}")
        _check(not nesterov or (momentum > 0 and not dampening), "nesterov needs a momentum and no dampening")
        self.momentum, self._dampening, self._nesterov = momentum, dampening, nesterov
        self.state = ("velocity",) if momentum else ()
        super().__init__(params, learning_rate, weight_decay, loss_scale)

    def descend(self, value: mp.Tensor, gradient: mp.Tensor, state: State, rate: mp.Tensor) -> mp.Tensor:
        """A step against the gradient, or its momentum."""
        if not self.momentum:
            return value - rate * gradient
        damped = mp.where(state["step"] > 1, 1 - self._dampening, 1) * gradient if self._dampening else gradient
        velocity = state["velocity"] = self.momentum * state["velocity"] + damped
        return value - rate * (gradient + self.momentum * velocity if self._nesterov else velocity)


class Momentum(SGD):
    """Gradient descent with momentum."""

    def __init__(
        self,
        params: Iterable[Any],
        learning_rate: Any,
        momentum: float,
        weight_decay: float = 0.0,
        loss_scale: float = 1.0,
        use_nesterov: bool = False,
    ) -> None:
        super().__init__(params, learning_rate, momentum, 0, weight_decay, use_nesterov, loss_scale)


class Adam(Optimizer):
    """Adam with `eps` added before the bias correction, where `mp.optim.Adam` adds it after."""

    state = ("first", "second")

    def __init__(
        self,
        params: Iterable[Any],
        learning_rate: Any = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
        use_locking: bool = False,
        use_nesterov: bool = False,
        weight_decay: float = 0.0,
        loss_scale: float = 1.0,
    ) -> None:
        _check(0 <= beta1 < 1 and 0 <= beta2 < 1, f"beta1 and beta2 must be in [0, 1), not {beta1} and {beta2}")
        _check(eps >= 0, f"eps cannot be negative, but is {eps}")
        self._betas, self._eps, self._nesterov = (beta1, beta2), eps, use_nesterov
        super().__init__(params, learning_rate, weight_decay, loss_scale)

    def _means(self, gradient: mp.Tensor, state: State) -> list[mp.Tensor]:
        """Advance the running means of the gradient and of its square."""
        for name, beta, new in zip(self.state, self._betas, (gradient, gradient * gradient)):
            state[name] = beta * state[name] + (1 - beta) * new
        return [state[name] for name in self.state]

    def _biases(self, state: State) -> list[mp.Tensor]:
        return [(1 - beta ** state["step"]).astype(state["first"].dtype) for beta in self._betas]

    def descend(self, value: mp.Tensor, gradient: mp.Tensor, state: State, rate: mp.Tensor) -> mp.Tensor:
        """Adam's step."""
        (first, second), (first_bias, second_bias) = self._means(gradient, state), self._biases(state)
        if self._nesterov:
            first = self._betas[0] * first + (1 - self._betas[0]) * gradient
        return value - rate * mp.sqrt(second_bias) / first_bias * first / (mp.sqrt(second) + self._eps)


class LazyAdam(Adam):
    """`Adam`, but of a table that is looked up sparsely it changes only the rows that have a gradient."""

    is_lazy = True
    sparse_opt = PRIMITIVES["Identity"]()
    """MindSpore programs mark this operator to run on the host, as everything does here."""


class AdamWeightDecay(Adam):
    """Adam with decoupled decay, and without the bias correction."""

    def __init__(
        self,
        params: Iterable[Any],
        learning_rate: Any = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, learning_rate, beta1, beta2, eps, weight_decay=weight_decay)

    def update(self, value: mp.Tensor, gradient: mp.Tensor, state: State, group: Group, rate: mp.Tensor) -> mp.Tensor:
        """The step and the decay."""
        first, second = self._means(gradient, state)
        return value - rate * (first / (mp.sqrt(second) + self._eps) + group["weight_decay"] * value)


def _norm(x: mp.Tensor) -> mp.Tensor:
    return mp.sqrt(mp.sum(x * x))


class Lamb(AdamWeightDecay):
    """Unlike in `mp.optim.Lamb`, the trust ratio is at most 10, and is taken with `eps` under the root."""

    def update(self, value: mp.Tensor, gradient: mp.Tensor, state: State, group: Group, rate: mp.Tensor) -> mp.Tensor:
        """AdamW's step, times the trust ratio."""
        first, second = (mean / bias for mean, bias in zip(self._means(gradient, state), self._biases(state)))
        decayed = group["weight_decay"] * value
        size, length = _norm(value), _norm(first * mp.rsqrt(second + self._eps) + decayed)
        trust = mp.where((size > 0) & (_norm(gradient) > 0), mp.minimum(size / length, 10), 1)
        return value - rate * trust * (first / (mp.sqrt(second) + self._eps) + decayed)


class Adagrad(Optimizer):
    """Steps divided by the root of `accum` and all squared gradients so far."""

    state = ("squares",)

    def __init__(
        self,
        params: Iterable[Any],
        accum: float = 0.1,
        learning_rate: Any = 0.001,
        *,
        loss_scale: float = 1.0,
        weight_decay: float = 0.0,
    ) -> None:
        self._accum = accum
        super().__init__(params, learning_rate, weight_decay, loss_scale)

    def descend(self, value: mp.Tensor, gradient: mp.Tensor, state: State, rate: mp.Tensor) -> mp.Tensor:
        """Adagrad's step."""
        state["squares"] = state["squares"] + gradient * gradient
        return value - rate * gradient * mp.rsqrt(self._accum + state["squares"])


class FTRL(Optimizer):
    """Follow the regularized leader (McMahan et al., 2013). It is lazy, and all parameters decay."""

    state, is_lazy, sparse_opt, _exempt = ("squares", "linear"), True, LazyAdam.sparse_opt, ()

    def __init__(
        self,
        params: Iterable[Any],
        initial_accum: float = 0.1,
        learning_rate: float = 0.001,
        lr_power: float = -0.5,
        l1: float = 0.0,
        l2: float = 0.0,
        use_locking: bool = False,
        loss_scale: float = 1.0,
        weight_decay: float = 0.0,
    ) -> None:
        _check(min(initial_accum, -lr_power, l1, l2) >= 0, "initial_accum, -lr_power, l1 and l2 cannot be negative")
        self._accum, self._power, self._l1, self._l2 = initial_accum, -lr_power, l1, l2
        super().__init__(params, learning_rate, weight_decay, loss_scale)

    def descend(self, value: mp.Tensor, gradient: mp.Tensor, state: State, rate: mp.Tensor) -> mp.Tensor:
        """The minimum of the regularized sum of all losses so far."""
        squares = state["squares"], state["squares"] + gradient * gradient
        old, new = ((self._accum + x) ** self._power / rate for x in squares)
        linear = state["linear"] + gradient - (new - old) * value
        state.update(squares=squares[1], linear=linear)
        return mp.where(abs(linear) > self._l1, (mp.sign(linear) * self._l1 - linear) / (new + 2 * self._l2), 0)


def _rms(x: mp.Tensor) -> mp.Tensor:
    return mp.sqrt(mp.mean(x * x))


class AdaFactor(Optimizer):
    """Adam with a matrix's second moment kept as means of its rows and columns (Shazeer and Stern, 2018).

    `compression` changes nothing: the state stays in float32.
    """

    def __init__(
        self,
        params: Iterable[Any],
        learning_rate: Any = None,
        eps: tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = 0.8,
        beta1: float | None = 0.9,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        compression: bool = False,
    ) -> None:
        _check((learning_rate is None) == relative_step, "AdaFactor needs either a learning_rate or relative_step")
        _check(relative_step or not warmup_init, "warmup_init needs relative_step")
        self._eps, self._clip, self._decay_rate, self._beta1 = eps, clip_threshold, decay_rate, beta1
        self._weight_decay, self._is_relative, self._warms_up = weight_decay, relative_step, warmup_init
        self._is_scaled = scale_parameter and not callable(_schedule(learning_rate))
        self.state = ("first",) if beta1 else ()
        super().__init__(params, 0 if relative_step else learning_rate, 0)

    def factored_state(self, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
        """The means of the squared gradient along the last dim and the one before it, or a vector's own."""
        return [(*shape[:-1], 1), (*shape[:-2], 1, shape[-1])] if len(shape) > 1 else [shape]

    def update(self, value: mp.Tensor, gradient: mp.Tensor, state: State, group: Group, rate: mp.Tensor) -> mp.Tensor:
        """A step of bounded size, and the decay, which every parameter has."""
        step, squares, means = state["step"].astype(value.dtype), gradient * gradient + self._eps[0], group["factored"]
        if self._is_relative:
            rate = mp.minimum(1e-6 * step if self._warms_up else 1e-2, mp.rsqrt(step))
        if self._is_scaled:
            rate = rate * mp.maximum(self._eps[1], _rms(value))
        share = step**-self._decay_rate
        news = [squares.mean(axis, keepdims=True) for axis in (-1, -2)] if value.ndim > 1 else [squares]
        news = [(1 - share) * mean + share * new for mean, new in zip(means, news)]
        for mean, new in zip(means, news):
            mp.assign(mean, new)
        change = gradient * mp.rsqrt(news[-1])
        if value.ndim > 1:
            change = change * mp.rsqrt(news[0] / news[0].mean(-2, keepdims=True))
        change = rate * change / mp.maximum(_rms(change) / self._clip, 1)
        if self._beta1:
            change = state["first"] = self._beta1 * state["first"] + (1 - self._beta1) * change
        return value * (1 - self._weight_decay * rate) - change


class LARS(Optimizer):
    """`optimizer` with each gradient scaled by its parameter's norm over its own (You et al., 2017).

    Parameters that `lars_filter` rejects are neither scaled nor decayed.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        epsilon: float = 1e-5,
        coefficient: float = 0.001,
        use_clip: bool = False,
        lars_filter: Callable[[Any], bool] = lambda x: "LayerNorm" not in x.name and "bias" not in x.name,
    ) -> None:
        self._inner, self._epsilon, self._coefficient, self._use_clip = optimizer, epsilon, coefficient, use_clip
        self.state, self.parameters = optimizer.state, optimizer.parameters
        self._start(
            [group | {"is_scaled": lars_filter(group["params"][0])} for group in optimizer._groups],
            optimizer._loss_scale,
        )

    def update(self, value: mp.Tensor, gradient: mp.Tensor, state: State, group: Group, rate: mp.Tensor) -> mp.Tensor:
        """The inner optimizer's step, on the scaled gradient."""
        if group["is_scaled"]:
            decay, size, length = group["weight_decay"], _norm(value), _norm(gradient)
            trust = self._coefficient * size / (length + decay * size + self._epsilon)
            trust = mp.where((size > 0) & (length > 0), trust, 1)
            gradient = (mp.minimum(trust / rate, 1) if self._use_clip else trust) * (gradient + decay * value)
        return self._inner.update(value, gradient, state, {"weight_decay": 0}, rate)
