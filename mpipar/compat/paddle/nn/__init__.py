"""`paddle.nn`."""

from typing import Any

from mpipar.compat._foreign import refuse
from mpipar.compat.paddle._paths import module
from mpipar.compat.paddle.nn import functional, initializer
from mpipar.compat.paddle.nn._clipping import ClipGradByGlobalNorm, ClipGradByNorm, ClipGradByValue
from mpipar.compat.paddle.nn._layer import Layer, LayerList, ParameterList, Sequential
from mpipar.compat.paddle.nn._layers import (
    LOSSES,
    STATELESS,
    BatchNorm1D,
    BatchNorm2D,
    Conv2D,
    Dropout,
    Embedding,
    Flatten,
    Identity,
    LayerNorm,
    Linear,
)

loss = module("nn.loss", **LOSSES)

__all__ = ["Layer", "LayerList", "ParameterList", "Sequential", "functional", "initializer", "loss"]
__all__ += [
    "BatchNorm1D",
    "BatchNorm2D",
    "Conv2D",
    "Dropout",
    "Embedding",
    "Flatten",
    "Identity",
    "LayerNorm",
    "Linear",
]
__all__ += ["ClipGradByGlobalNorm", "ClipGradByNorm", "ClipGradByValue"]
__all__ += [*LOSSES, *STATELESS]


def __getattr__(name: str) -> Any:
    return LOSSES.get(name) or STATELESS.get(name) or refuse(f"paddle.nn.{name}")


def __dir__() -> list[str]:
    return __all__
