"""Modules and layers."""

from mpipar.nn._layers import Dropout, Embedding, LayerNorm, Linear, MicroBatchInterleaved, Sequential
from mpipar.nn._module import Module, Parameter

__all__ = ["Dropout", "Embedding", "LayerNorm", "Linear", "MicroBatchInterleaved", "Module", "Parameter", "Sequential"]
