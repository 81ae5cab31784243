"""`paddle.nn`."""

from mpipar.compat._foreign import uncovered
from mpipar.compat.paddle.nn import functional
from mpipar.compat.paddle.nn._layers import (
    GELU,
    CrossEntropyLoss,
    Dropout,
    Embedding,
    L1Loss,
    Layer,
    LayerNorm,
    Linear,
    MSELoss,
    ReLU,
    Sequential,
    Sigmoid,
    Silu,
    Softmax,
    Tanh,
)

__all__ = [
    "CrossEntropyLoss",
    "Dropout",
    "Embedding",
    "GELU",
    "L1Loss",
    "Layer",
    "LayerNorm",
    "Linear",
    "MSELoss",
    "ReLU",
    "Sequential",
    "Sigmoid",
    "Silu",
    "Softmax",
    "Tanh",
    "functional",
]
__getattr__ = uncovered("paddle.nn")
