"""Tensor, Parameter and their first values."""

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import numpy as np

import mpipar as mp
from mpipar.compat._arithmetic import mean, over_all_if_empty
from mpipar.compat._foreign import keep_class, refuse, returning, retyped

UNNAMED = "Parameter"


class Tensor(mp.Tensor):
    """`mp.Tensor` with MindSpore's names."""

    _cast_from: "Tensor | None" = None

    def __init__(self, input_data: Any = None, dtype: Any = None, shape: Any = None, init: Any = None) -> None:
        super().__init__(input_data if init is None else initializer(init, shape, dtype or mp.float32), dtype)

    def asnumpy(self) -> np.ndarray:
        """The global value."""
        return self.numpy()

    def mean(self, axis: Any = None, keep_dims: bool = False) -> "Tensor":
        """The mean, of all elements if `axis` is None or `()`."""
        return retyped(Tensor, mean(self, axis, keep_dims))

    def view(self, *shape: Any) -> mp.Tensor:
        """`reshape`."""
        return self.reshape(*shape)


for _name in ("sum", "prod", "max", "min", "var", "std", "all", "any", "squeeze"):
    setattr(Tensor, _name, returning(Tensor, over_all_if_empty(getattr(mp, _name))))
keep_class(Tensor, "mindspore.Tensor")


class Parameter(Tensor, mp.nn.Parameter):
    """A Tensor that a Cell trains."""

    _blocks = 1
    """How many blocks the strategy of the last operator that used it cuts it into."""

    def __init__(self, default_input: Any, name: str | None = None, requires_grad: bool = True) -> None:
        value = default_input if isinstance(default_input, mp.Tensor) else mp.tensor(default_input)
        mp.nn.Parameter.__init__(self, value, requires_grad and value.dtype.kind not in "biu")
        self.name = name or UNNAMED

    def set_data(self, data: Any) -> "Parameter":
        """Write a new value."""
        mp.assign(self, data)
        return self


class ParameterTuple(tuple[Parameter, ...]):
    """The weights that a gradient is taken for."""


def _within(shape: Sequence[int], bound: float) -> mp.Tensor:
    return mp.random.uniform(shape, -bound, bound)


def _fan_in(shape: Sequence[int]) -> int:
    return math.prod(shape[1:])


_INITIALIZERS: dict[str, Callable[[Sequence[int]], mp.Tensor]] = {
    "zeros": mp.zeros,
    "ones": mp.ones,
    "normal": lambda shape: mp.random.normal(shape, 0, 0.01),
    "uniform": lambda shape: _within(shape, 0.07),
    "xavieruniform": lambda shape: _within(shape, math.sqrt(6 / (_fan_in(shape) + shape[0] * math.prod(shape[2:])))),
    "heuniform": lambda shape: _within(shape, math.sqrt(6 / _fan_in(shape))),
    "henormal": lambda shape: mp.random.normal(shape, 0, math.sqrt(2 / _fan_in(shape))),
}


def initializer(init: Any, shape: Any = None, dtype: Any = mp.float32) -> Tensor:
    """A first value: a number, a tensor, or one named `zeros`, `ones`, `normal`, `uniform`, `xavier_uniform`, ..."""
    if isinstance(init, mp.Tensor):
        if shape is not None and tuple(shape) != init.shape:
            raise mp.ShapeError(f"the first value has shape {init.shape}, but one of {tuple(shape)} is needed")
        return retyped(Tensor, init)
    shape = (shape,) if isinstance(shape, int) else shape
    if isinstance(init, Real):
        return retyped(Tensor, mp.full(shape, init, dtype))
    make = _INITIALIZERS.get(str(init).lower().replace("_", "")) or refuse(f"the initializer {init!r}")
    return retyped(Tensor, mp.astype(make(shape), dtype))
