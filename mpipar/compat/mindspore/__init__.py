"""MindSpore's spellings: `from mpipar.compat import mindspore as ms`."""

from mpipar import bfloat16, bool_, float16, float32, float64, int8, int16, int32, int64, uint8
from mpipar import random as _random
from mpipar.compat._foreign import uncovered
from mpipar.compat.mindspore import communication, context, dtype, nn, ops
from mpipar.compat.mindspore._gradients import grad, value_and_grad
from mpipar.compat.mindspore._graphs import Executor, jit
from mpipar.compat.mindspore._tensor import Parameter, ParameterTuple, Tensor, initializer
from mpipar.compat.mindspore.context import (
    GRAPH_MODE,
    PYNATIVE_MODE,
    ParallelMode,
    get_auto_parallel_context,
    get_context,
    reset_auto_parallel_context,
    set_auto_parallel_context,
    set_context,
)

__all__ = [
    "GRAPH_MODE",
    "PYNATIVE_MODE",
    "ParallelMode",
    "Parameter",
    "ParameterTuple",
    "Tensor",
    "_cell_graph_executor",
    "bfloat16",
    "bool_",
    "communication",
    "context",
    "dtype",
    "float16",
    "float32",
    "float64",
    "get_auto_parallel_context",
    "get_context",
    "grad",
    "initializer",
    "int16",
    "int32",
    "int64",
    "int8",
    "jit",
    "nn",
    "ops",
    "reset_auto_parallel_context",
    "set_auto_parallel_context",
    "set_context",
    "set_seed",
    "uint8",
    "value_and_grad",
]
__getattr__ = uncovered("mindspore")

set_seed = _random.seed
_cell_graph_executor = Executor()
