"""`paddle.nn.initializer`. Fans are those of the whole parameter, however it is cut."""

import math
from dataclasses import dataclass
from typing import Any

import mpipar as mp
from mpipar.compat._foreign import require, uncovered

__all__ = ["Assign", "Constant", "Initializer", "KaimingNormal", "KaimingUniform", "Normal", "Uniform"]
__all__ += ["XavierNormal", "XavierUniform", "calculate_gain"]
__getattr__ = uncovered("paddle.nn.initializer")


class Initializer:
    """Calling one writes a first value to a parameter. Each rank computes only its block."""

    def __call__(self, param: mp.Tensor, block: Any = None) -> None:
        """Overwrite `param`."""
        mp.assign(param, self._value(param))

    def _value(self, like: mp.Tensor) -> Any:
        raise NotImplementedError(f"{type(self).__name__} needs a method __call__(self, param, block=None)")


def _uniform(like: mp.Tensor, low: float, high: float) -> mp.Tensor:
    return mp.random.uniform(like.shape, low, high, like.dtype, mesh=like.mesh, placements=like.placements)


def _normal(like: mp.Tensor, mean: float, std: float) -> mp.Tensor:
    return mp.random.normal(like.shape, mean, std, like.dtype, mesh=like.mesh, placements=like.placements)


def _fans(like: mp.Tensor) -> tuple[int, int]:
    """A matrix is [in, out], and a filter [out, in, ...]."""
    shape = [max(size, 1) for size in like.shape] or [1]
    if len(shape) <= 2:
        return shape[0], shape[-1]
    return shape[1] * math.prod(shape[2:]), shape[0] * math.prod(shape[2:])


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on a standard deviation that suits an activation. `param` is the slope of `"leaky_relu"`."""
    gains = {"linear": 1, "conv1d": 1, "conv2d": 1, "conv3d": 1, "sigmoid": 1, "tanh": 5 / 3, "relu": 2**0.5}
    gains |= {"leaky_relu": math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2)), "selu": 0.75}
    require("nonlinearity", nonlinearity, *gains)
    return gains[nonlinearity]


@dataclass
class Constant(Initializer):
    """One number everywhere."""

    value: float = 0.0

    def _value(self, like: mp.Tensor) -> Any:
        return mp.full_like(like, self.value)


@dataclass(eq=False)
class Assign(Initializer):
    """A given array, list or tensor."""

    value: Any
    name: str | None = None

    def _value(self, like: mp.Tensor) -> Any:
        value = mp.tensor(self.value, like.dtype)
        if value.shape not in (tuple(like.shape), (like.size,)):
            raise mp.ShapeError(f"Assign has a value of shape {value.shape} for a parameter of shape {like.shape}")
        return mp.reshape(value, like.shape)


@dataclass
class Uniform(Initializer):
    """Uniform between `low` and `high`."""

    low: float = -1.0
    high: float = 1.0
    name: str | None = None

    def _value(self, like: mp.Tensor) -> Any:
        return _uniform(like, self.low, self.high)


@dataclass
class Normal(Initializer):
    """Normal, with this mean and standard deviation."""

    mean: float = 0.0
    std: float = 1.0
    name: str | None = None

    def _value(self, like: mp.Tensor) -> Any:
        return _normal(like, self.mean, self.std)


@dataclass
class XavierNormal(Initializer):
    """Normal, with a variance of `2 * gain**2 / (fan_in + fan_out)`."""

    fan_in: float | None = None
    fan_out: float | None = None
    gain: float = 1.0
    name: str | None = None

    def _std(self, like: mp.Tensor) -> float:
        fan_in, fan_out = _fans(like)
        return self.gain * math.sqrt(2 / ((self.fan_in or fan_in) + (self.fan_out or fan_out)))

    def _value(self, like: mp.Tensor) -> Any:
        return _normal(like, 0, self._std(like))


class XavierUniform(XavierNormal):
    """Uniform, with the variance of `XavierNormal`."""

    def _value(self, like: mp.Tensor) -> Any:
        bound = math.sqrt(3) * self._std(like)
        return _uniform(like, -bound, bound)


@dataclass
class KaimingNormal(Initializer):
    """Normal, with a variance of `gain**2 / fan_in` for the gain of `nonlinearity`."""

    fan_in: float | None = None
    negative_slope: float = 0.0
    nonlinearity: str = "relu"

    def _std(self, like: mp.Tensor) -> float:
        return calculate_gain(self.nonlinearity, self.negative_slope) / math.sqrt(self.fan_in or _fans(like)[0])

    def _value(self, like: mp.Tensor) -> Any:
        return _normal(like, 0, self._std(like))


class KaimingUniform(KaimingNormal):
    """Uniform, with the variance of `KaimingNormal`."""

    def _value(self, like: mp.Tensor) -> Any:
        bound = math.sqrt(3) * self._std(like)
        return _uniform(like, -bound, bound)
