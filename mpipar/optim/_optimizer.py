"""What all optimizers share: parameter groups, state, and splitting the update over an axis."""

import math
from collections.abc import Iterable, Iterator, MutableMapping
from numbers import Real
from typing import Any

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError, DTypeError
from mpipar._graph.context import now, setting
from mpipar._graph.primitive import move
from mpipar._sharding.layout import TensorType, replicated
from mpipar._sharding.zero import split_over
from mpipar._tensor.creation import filled
from mpipar._tensor.state import assign, assign_all, gradient_layout, relayout
from mpipar._tensor.tensor import Tensor, put_off, read, wrap


def _state(type: TensorType, number: float = 0) -> Tensor:
    return wrap(put_off(type, lambda type: filled(type, number)))


class Group(MutableMapping[str, Any]):
    """`params` and their settings. A new `lr` reaches a compiled step as data; other changes make it trace again."""

    def __init__(self, params: list[Tensor], settings: dict[str, Any]) -> None:
        self._params = params
        self._rate = _state(TensorType((), dtypes.float64, replicated(now.engine.grid, 0)), _rate(settings["lr"]))
        self._settings = {key: value for key, value in settings.items() if key != "lr"}

    def __getitem__(self, key: str) -> Any:
        if key in ("params", "lr"):
            return self._params if key == "params" else self._rate.item()
        now.engine.touch(self, "_settings")
        return self._settings[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "params":
            raise ArgumentError("a group's parameters are fixed; make a new optimizer")
        if key == "lr":
            assign(self._rate, value if isinstance(value, Tensor) else _rate(value))
        else:
            now.engine.touch(self, "_settings")
            self._settings = {**self._settings, key: value}

    def __delitem__(self, key: str) -> None:
        raise ArgumentError("a group's settings can be changed but not removed")

    def __iter__(self) -> Iterator[str]:
        return iter(["params", "lr", *self._settings])

    def __len__(self) -> int:
        return 2 + len(self._settings)


def _rate(lr: Any) -> float:
    if not isinstance(lr, Real | np.floating) or not 0 <= float(lr) < math.inf:
        raise ArgumentError(f"a learning rate is a finite number of at least 0, not {lr!r}")
    return float(lr)


class Optimizer:
    """Base class of the optimizers. State is float32 for parameters in half precision."""

    def __init__(self, params: Iterable[Any], defaults: dict[str, Any], shard_over: str | None) -> None:
        given: list[Any] = [params] if isinstance(params, Tensor) else list(params)
        self.param_groups: list[Group] = []
        self._shares: list[float] = []
        self._states: dict[Tensor, dict[str, Tensor]] = {}
        for group in given if given and isinstance(given[0], dict) else [{"params": given}]:
            members = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
            settings = defaults | {key: value for key, value in group.items() if key != "params"}
            self._check(settings)
            self.param_groups.append(Group(members, settings))
            self._shares.append(settings["lr"] / defaults["lr"] if defaults["lr"] else 1.0)
            for parameter in members:
                if not isinstance(parameter, Tensor) or (parameter.requires_grad and parameter._value.owner is None):
                    raise DTypeError(f"an optimizer takes leaf tensors, such as model.parameters(), not {parameter!r}")
                if parameter in self._states:
                    raise ArgumentError(f"{parameter._value.type} was given twice, and would be updated twice")
                self._states[parameter] = {}
        if not self._states:
            raise ArgumentError("the optimizer got no parameters; a generator of them can be used only once")
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        for parameter in parameters:
            split_over(parameter._value.type, shard_over)  # refuse before anything has changed
        for parameter in parameters:
            parameter._shard_over = shard_over
        self.state_dict()  # the state belongs to this world, though it takes no memory until it is used

    @property
    def lr(self) -> float:
        """The learning rate. Setting it scales the groups that were given a rate of their own in proportion."""
        return self.param_groups[0]["lr"] / (self._shares[0] or 1)

    @lr.setter
    def lr(self, rate: Any) -> None:
        for group, share in zip(self.param_groups, self._shares):
            group["lr"] = (rate if isinstance(rate, Tensor) else _rate(rate)) * share

    def zero_grad(self) -> None:
        """Drop the gradients."""
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def step(self) -> None:
        """Update each parameter that has a gradient."""
        updated, values = [], []
        with setting(taping=False, stage=None):
            for group in self.param_groups:
                for parameter in group["params"]:
                    if (gradient := parameter.grad) is None:
                        continue
                    wide, layout = dtypes.computing(parameter.dtype), gradient_layout(parameter)
                    own, gradient = (
                        wrap(move(read(x), layout, "optimizer")).astype(wide) for x in (parameter, gradient)
                    )
                    new = self._update(own, gradient, self._state_of(parameter, group), group, group._rate)
                    updated.append(parameter)
                    values.append(new)
                    if not now.engine.records:  # eagerly, a second copy of all the parameters would buy nothing
                        assign_all([updated.pop()], [values.pop()], "updated parameters")
        assign_all(updated, values, "updated parameters")

    def state_dict(self) -> dict[str, Tensor]:
        """The tensors themselves: `state.N.name` for the Nth parameter, and `lr.N` for the Nth group."""
        pairs = [(parameter, group) for group in self.param_groups for parameter in group["params"]]
        states = enumerate(self._state_of(parameter, group) for parameter, group in pairs)
        found = {f"state.{index}.{name}": tensor for index, state in states for name, tensor in state.items()}
        return found | {f"lr.{index}": group._rate for index, group in enumerate(self.param_groups)}

    def _state_of(self, parameter: Tensor, group: Group) -> dict[str, Tensor]:
        """Zeros at first, and laid out as the parameter's gradient is now."""
        state, layout = self._states[parameter], gradient_layout(parameter)
        moments = TensorType(parameter._value.shape, dtypes.computing(parameter.dtype), layout)
        names = self._state_names(group)
        for name in names:
            type = TensorType((), dtypes.float64, replicated(layout.grid, 0)) if name == "step" else moments
            relayout(state.setdefault(name, _state(type)), type.layout)
        return state

    def _check(self, settings: dict[str, Any]) -> None:
        """Refuse settings that make no sense."""
        raise NotImplementedError

    def _state_names(self, group: Group) -> tuple[str, ...]:
        """The state of one parameter: `step` is a scalar, and the others have its shape."""
        raise NotImplementedError

    def _update(self, value: Tensor, gradient: Tensor, state: dict[str, Tensor], group: Group, lr: Tensor) -> Tensor:
        """Assign the new state, and return the parameter's new value."""
        raise NotImplementedError
