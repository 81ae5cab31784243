"""Modules and layers."""

from mpipar.nn._composite import Composite
from mpipar.nn._images import AvgPool2d, BatchNorm2d, Conv2d, MaxPool2d
from mpipar.nn._layers import (
    GELU,
    Dropout,
    Embedding,
    Flatten,
    LayerNorm,
    Linear,
    MicroBatchInterleaved,
    ReLU,
    RMSNorm,
    Sequential,
)
from mpipar.nn._module import Module, Parameter

__all__ = [
    "AvgPool2d",
    "BatchNorm2d",
    "Composite",
    "Conv2d",
    "Dropout",
    "Embedding",
    "Flatten",
    "GELU",
    "LayerNorm",
    "Linear",
    "MaxPool2d",
    "MicroBatchInterleaved",
    "Module",
    "Parameter",
    "RMSNorm",
    "ReLU",
    "Sequential",
]
