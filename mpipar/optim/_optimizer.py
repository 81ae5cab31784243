"""What all optimizers share: parameter groups, state, and splitting the update over an axis."""

import math
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from numbers import Real
from typing import Any

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError, DTypeError, ShapeError, TraceError
from mpipar._base.pytorch import refuse_pytorch
from mpipar._ir.context import now, setting
from mpipar._ir.graph import LazyValue, Value, initializer_of
from mpipar._ops.assembly import stack
from mpipar._partition.layouts import laid_out_as_gradient, state_layout
from mpipar._partition.zero import split_over
from mpipar._sharding.layout import TensorType, replicated
from mpipar._tensor.creation import filled
from mpipar._tensor.state import assign, assign_all, relayout_state
from mpipar._tensor.tensor import Tensor, read, wrap

Settings = Mapping[str, Any]
State = dict[str, Tensor]


def lazy_state(type: TensorType, number: float = 0) -> Value:
    """A value filled with `number`, which takes no memory until it is first read."""
    return LazyValue(type, lambda type: filled(type, number))


def _state(type: TensorType, number: float = 0) -> Tensor:
    return wrap(lazy_state(type, number))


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
            raise ArgumentError("a group's parameters are fixed; use add_param_group, or make a new optimizer")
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


class StateDict(dict[str, Tensor]):
    """What `Optimizer.state_dict` returns. Unless it is edited, `save` and `load` treat it as the optimizer itself."""

    optimizer: "Optimizer | None" = None
    original: Mapping[str, Tensor] = {}

    def __missing__(self, key: str) -> Tensor:
        """The zeros that a frozen parameter would start from."""
        return (self.optimizer._tensors(used=False) if self.optimizer and key not in self.original else {})[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # a copy holds the tensors alone

    def unedited_source(self) -> "Optimizer | None":
        """The optimizer, if the entries are still those that it gave."""
        same = self.keys() == self.original.keys() and all(self[key] is x for key, x in self.original.items())
        return self.optimizer if same else None


class _DeclaredState(dict[str, Tensor]):
    """The state that `update_parameter` gets."""

    def __missing__(self, name: str) -> Tensor:
        raise _undeclared(name)


def _undeclared(name: str) -> ArgumentError:
    return ArgumentError(f"the optimizer has no state {name!r}; list it in what its state_names returns")


def _as_pairs(x: Tensor) -> Tensor:
    return stack([x.real, x.imag], -1)


def _as_complex(pairs: Tensor) -> Tensor:
    return pairs[..., 0] + 1j * pairs[..., 1]


def as_list(params: Any, taker: str) -> list[Any]:
    """One parameter or an iterable of them, as a list."""
    refuse_pytorch(params, taker)
    if not np.iterable(params) and not isinstance(params, Tensor):
        raise DTypeError(f"{taker} takes tensors, such as model.parameters(), not a {type(params).__name__}")
    if isinstance(params, set | frozenset):  # its order differs between ranks, and that of the program does not
        params = sorted(params, key=lambda x: x._value.serial if isinstance(x, Tensor) else 0)
    given = [params] if isinstance(params, Tensor) else list(params)
    for item in given:
        refuse_pytorch(item, taker)
    return given


class Optimizer:
    """Base class of the optimizers. A subclass defines `update_parameter`, and `state_names` if it keeps state.

    It then has groups, `shard_over`, `jit`, `mp.save` and `mp.load`.

    Args:
        params: Parameters, or groups: dicts of `params` and the settings in which they differ from `defaults`.
        defaults: The settings, with `lr` among them.
        shard_over: A mesh axis over which state and update are split (ZeRO).
    """

    def __init__(self, params: Iterable[Any], defaults: dict[str, Any], shard_over: str | None = None) -> None:
        if not isinstance(defaults, dict) or "lr" not in defaults:
            raise ArgumentError(f"an optimizer's defaults are a dict with a learning rate 'lr', not {defaults!r}")
        given = as_list(params, "an optimizer")
        self.param_groups: list[Group] = []
        self._shares: list[float] = []
        self._states: dict[Tensor, dict[str, Tensor]] = {}
        self._defaults, self._shard_over, self._group_count = defaults, shard_over, 0
        self._add_groups(given if given and isinstance(given[0], dict) else [{"params": given}])
        if not self._states:
            raise ArgumentError("the optimizer got no parameters; a generator of them can be used only once")

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Train more parameters from now on. Compiled steps trace again.

        Args:
            param_group: `params`, and the settings in which they differ from the constructor's arguments.
        """
        if now.engine.records and now.engine.root is not now.engine:
            raise TraceError("add_param_group cannot be called under jit; call it between two steps")
        self._add_groups([param_group])

    def _add_groups(self, given: list[dict[str, Any]]) -> None:
        """Nothing changes unless all the groups are valid."""
        groups, shares, default_rate = [], [], self._defaults["lr"]
        states: dict[Tensor, dict[str, Tensor]] = {}
        for group in given:
            if not isinstance(group, dict) or "params" not in group:
                raise ArgumentError("a parameter group is a dict, such as {'params': layer.parameters(), 'lr': 0.1}")
            members = as_list(group["params"], "an optimizer")
            settings = self._defaults | {key: value for key, value in group.items() if key != "params"}
            groups.append(Group(members, settings))
            shares.append(settings["lr"] / default_rate if default_rate else 1.0)
            for parameter in members:
                if not isinstance(parameter, Tensor) or (parameter.requires_grad and parameter._value.owner is None):
                    raise DTypeError(f"an optimizer takes leaf tensors, such as model.parameters(), not {parameter!r}")
                if parameter in self._states or parameter in states:
                    raise ArgumentError(f"{parameter._value.type} was given twice, and would be updated twice")
                split_over(parameter._value.type, self._shard_over)
                states[parameter] = {}
            self._check(settings | {"params": members})
        for parameter in states:
            parameter._shard_over = self._shard_over
        self.param_groups += groups
        self._shares += shares
        self._states |= states
        self._group_count = len(self.param_groups)
        list(self._all_state())  # the state belongs to this world, though it takes no memory until it is used

    def _groups(self) -> list[Group]:
        """`param_groups`, read so that a compiled step notices one more."""
        now.engine.touch(self, "_group_count")
        return self.param_groups

    @property
    def lr(self) -> float:
        """The learning rate. Setting it scales the groups that were given a rate of their own in proportion."""
        index = next((index for index, share in enumerate(self._shares) if share), 0)
        return self.param_groups[index]["lr"] / (self._shares[index] or 1)

    @lr.setter
    def lr(self, rate: Any) -> None:
        for group, share in zip(self._groups(), self._shares):
            group["lr"] = (rate if isinstance(rate, Tensor) else _rate(rate)) * share

    def zero_grad(self) -> None:
        """Drop the gradients."""
        for group in self._groups():
            for parameter in group["params"]:
                parameter.grad = None

    def step(self) -> None:
        """Update each parameter that has a gradient."""
        updated, values = [], []
        with setting(taping=False, stage=None, autocast=None):
            for group in self._groups():
                for parameter in group["params"]:
                    if (gradient := parameter.grad) is None:
                        continue
                    wide, value = dtypes.computing(parameter.dtype), read(parameter)
                    own, gradient = (
                        wrap(laid_out_as_gradient(x, value, parameter._shard_over, "optimizer")).astype(wide)
                        for x in (value, read(gradient))
                    )
                    new = self._update(own, gradient, self._state_of(parameter, group), group, group._rate)
                    updated.append(parameter)
                    values.append(new)
                    if not now.engine.records:  # eagerly, a second copy of all the parameters would buy nothing
                        assign_all([updated.pop()], [values.pop()], "updated parameters")
        assign_all(updated, values, "updated parameters")

    def state_dict(self) -> dict[str, Tensor]:
        """The tensors themselves: `state.N.name` for the Nth parameter, and `lr.N` for the Nth group.

        A frozen parameter is not listed, unless it has been updated before.
        """
        rates = {f"lr.{index}": group._rate for index, group in enumerate(self.param_groups)}
        found = StateDict(self._tensors(used=True) | rates)
        found.optimizer, found.original = self, dict(found)
        return found

    def _tensors(self, used: bool) -> dict[str, Tensor]:
        """By key, the state of the parameters that have any or, without `used`, the lazy zeros of the others."""
        return {
            f"state.{index}.{name}": tensor
            for index, (_, parameter, state) in enumerate(self._all_state())
            if self._has_state(parameter) == used
            for name, tensor in state.items()
        }

    def _all_state(self) -> Iterator[tuple[int, Tensor, dict[str, Tensor]]]:
        """Each parameter, between the index of its group and its state."""
        for index, group in enumerate(self._groups()):
            for parameter in group["params"]:
                yield index, parameter, self._state_of(parameter, group)

    def _has_state(self, parameter: Tensor) -> bool:
        """Whether it is trainable, or its state has been used and so is more than lazy zeros."""
        return parameter.requires_grad or any(
            initializer_of(x._value) is None for x in self._states[parameter].values()
        )

    def _state_of(self, parameter: Tensor, group: Group) -> dict[str, Tensor]:
        """Zeros at first, and laid out as the parameter's gradient is now."""
        if parameter not in self._states:
            raise ArgumentError(f"{parameter._value.type} was put into param_groups directly; use add_param_group")
        state, type = self._states[parameter], parameter._value.type
        for name in self._state_names(group):
            if name not in state:
                shape, dtype = ((), dtypes.float64) if name == "step" else (type.shape, type.dtype)
                layout = state_layout(shape, type, parameter._shard_over)
                state[name] = _state(TensorType(shape, dtypes.computing(dtype), layout))
            relayout_state(state[name], parameter)
        return state

    def check_group(self, group: Settings) -> None:
        """A hook that may raise for a new group: its `params` and its settings."""

    def state_names(self, group: Settings) -> Iterable[str]:
        """A hook that names the state of each parameter of a group. By default there is none.

        All state starts at zero. `"step"` is a float64 scalar. The others have the shape and cuts of the gradient, and
        its dtype, or float32 if that is half precision.
        """
        return ()

    def update_parameter(self, value: Tensor, gradient: Tensor, state: State, group: Settings, lr: Tensor) -> Tensor:
        """The hook that returns a parameter's new value. Write it for one process: a sum is that of the whole tensor.

        Args:
            value: The parameter's value, in float32 if that is half precision. A complex one, with its gradient and
                its state, comes as real and imaginary parts along a new last dim.
            gradient: Its gradient, of the same dtype.
            state: Its state by name. Set an entry, or change it with `+=` and its kin, to store it for the next step.
            group: The settings of its group.
            lr: The group's rate as a float64 scalar tensor. Unlike `group["lr"]`, it can be used under `jit`.
        """
        raise NotImplementedError(
            f"{type(self).__name__} needs a method update_parameter(self, value, gradient, state, group, lr) that "
            "returns the parameter's new value"
        )

    def _check(self, group: Settings) -> None:
        self.check_group(group)

    def _state_names(self, group: Group) -> tuple[str, ...]:
        names = self.state_names(group)
        if isinstance(names, str):
            raise DTypeError(f"state_names returns a tuple of names, such as ({names!r},), not a string")
        return tuple(names)

    def _update(self, value: Tensor, gradient: Tensor, state: State, group: Group, lr: Tensor) -> Tensor:
        """Run `update_parameter`, and assign the state that it has set."""
        if value.dtype in dtypes.COMPLEX:
            pairs = {name: _as_pairs(x) if x.dtype in dtypes.COMPLEX else x for name, x in state.items()}
            new = self._update(_as_pairs(value), _as_pairs(gradient), pairs, group, lr)
            names = [name for name in state if pairs[name] is not state[name]]
            assign_all([state[name] for name in names], [_as_complex(pairs[name]) for name in names], "optimizer state")
            return _as_complex(new)
        entries = _DeclaredState(state)
        with setting(optimizer_state=entries):
            new = self.update_parameter(value, gradient, entries, group, lr)
        if not isinstance(new, Tensor):
            raise DTypeError(f"update_parameter must return the parameter's new value, not {type(new).__name__}")
        if new.shape != value.shape:
            raise ShapeError(f"update_parameter returned the shape {new.shape} for a parameter of shape {value.shape}")
        if undeclared := sorted(entries.keys() - state.keys()):
            raise _undeclared(undeclared[0])
        new = wrap(read(new))  # it may be one of the tensors that are assigned next
        changed = [name for name, x in entries.items() if x is not state[name]]
        assign_all([state[name] for name in changed], [entries[name] for name in changed], "optimizer state")
        return new
