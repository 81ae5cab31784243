"""MindSpore's spellings: `from mpipar.compat import mindspore as ms`."""

from mpipar import random as _random
from mpipar.compat._foreign import uncovered
from mpipar.compat.mindspore import communication, context, dtype, nn, ops
from mpipar.compat.mindspore._gradients import grad, value_and_grad
from mpipar.compat.mindspore._graphs import Executor, jit
from mpipar.compat.mindspore._tensor import Parameter, ParameterTuple, Tensor, initializer
from mpipar.compat.mindspore.context import *  # noqa: F403
from mpipar.compat.mindspore.dtype import *  # noqa: F403

__all__ = ["Parameter", "ParameterTuple", "Tensor", "communication", "context", "dtype", "nn", "ops"]
__all__ += ["_cell_graph_executor", "grad", "initializer", "jit", "set_seed", "value_and_grad"]
__all__ += context.__all__ + dtype.__all__
__getattr__ = uncovered("mindspore")

set_seed = _random.seed
_cell_graph_executor = Executor()
