"""First values. Each initializer is a function from a shape to a tensor."""

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import mpipar as mp
from mpipar.compat._foreign import refuse, require

Shape = Sequence[int]
Draw = Callable[[Shape], mp.Tensor]


def _fan(shape: Shape, mode: str) -> int:
    require("mode", mode, "fan_in", "fan_out")
    return math.prod(shape[2:]) * shape[int(mode == "fan_in" and len(shape) > 1)]


def _he_deviation(shape: Shape, negative_slope: float, mode: str, nonlinearity: str) -> float:
    gains = {"leaky_relu": math.sqrt(2 / (1 + negative_slope**2)), "relu": math.sqrt(2), "tanh": 5 / 3, "sigmoid": 1}
    require("nonlinearity", nonlinearity, *gains)
    return gains[nonlinearity] / math.sqrt(_fan(shape, mode))


def _xavier_deviation(shape: Shape, gain: float) -> float:
    return gain * math.sqrt(2 / (_fan(shape, "fan_in") + _fan(shape, "fan_out")))


def Constant(value: float) -> Draw:
    """One number."""
    return lambda shape: mp.full(shape, value)


def Zero() -> Draw:
    """Zeros."""
    return mp.zeros


def One() -> Draw:
    """Ones."""
    return mp.ones


def Uniform(scale: float = 0.07) -> Draw:
    """Uniform within `scale` of 0."""
    return lambda shape: mp.random.uniform(shape, -scale, scale)


def Normal(sigma: float = 0.01, mean: float = 0.0) -> Draw:
    """Normal."""
    return lambda shape: mp.random.normal(shape, mean, sigma)


def TruncatedNormal(sigma: float = 0.01) -> Draw:
    """Normal within two `sigma` of 0."""

    def draw(shape: Shape) -> mp.Tensor:
        x = mp.random.normal(shape)
        for _ in range(5):  # 4.6% are drawn again each time, which leaves one in 10**8 to be clipped
            x = mp.where(abs(x) > 2, mp.random.normal(shape), x)
        return sigma * mp.clip(x, -2, 2)

    return draw


def XavierUniform(gain: float = 1) -> Draw:
    """Uniform, scaled by the inputs and outputs of a unit."""
    return lambda shape: Uniform(math.sqrt(3) * _xavier_deviation(shape, gain))(shape)


def XavierNormal(gain: float = 1) -> Draw:
    """Normal, scaled by the inputs and outputs of a unit."""
    return lambda shape: Normal(_xavier_deviation(shape, gain))(shape)


def HeUniform(negative_slope: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Draw:
    """Uniform, scaled by the inputs or the outputs of a unit."""
    return lambda shape: Uniform(math.sqrt(3) * _he_deviation(shape, negative_slope, mode, nonlinearity))(shape)


def HeNormal(negative_slope: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Draw:
    """Normal, scaled by the inputs or the outputs of a unit."""
    return lambda shape: Normal(_he_deviation(shape, negative_slope, mode, nonlinearity))(shape)


_RANDOM: list[Callable[[], Draw]] = [Uniform, Normal, TruncatedNormal, XavierUniform, XavierNormal, HeUniform, HeNormal]
_NAMED = {"zeros": Zero, "zero": Zero, "ones": One, "one": One} | {kind.__name__.lower(): kind for kind in _RANDOM}


def first_value(init: Any, shape: Any, dtype: Any) -> mp.Tensor:
    """What `init` stands for: a tensor, a number, an initializer, or its name, such as `xavier_uniform`."""
    shape = (shape,) if isinstance(shape, int) else shape
    if isinstance(init, mp.Tensor):
        if shape is not None and tuple(shape) != init.shape:
            raise mp.ShapeError(f"the first value has shape {init.shape}, but one of {tuple(shape)} is needed")
        return init
    if isinstance(init, Real):
        return mp.full(shape, init, dtype)
    if not callable(init):
        init = (_NAMED.get(str(init).lower().replace("_", "")) or refuse(f"the initializer {init!r}"))()
    return mp.astype(init(tuple(shape)), dtype)
