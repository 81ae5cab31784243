"""MindSpore's spellings: `from mpipar.compat import mindspore as ms`.

It also has the names of `mindspore.common`, `dataset`, `parallel` and `train`, which are views of it.
"""

from mpipar import random as _random
from mpipar.compat._foreign import uncovered
from mpipar.compat.mindspore import _submodules, communication, context, dtype, nn, ops
from mpipar.compat.mindspore._callbacks import Accuracy, Callback, Loss, LossMonitor, Metric, RunContext
from mpipar.compat.mindspore._datasets import GeneratorDataset, NumpySlicesDataset
from mpipar.compat.mindspore._gradients import grad, value_and_grad
from mpipar.compat.mindspore._graphs import Executor as _CellGraphExecutor
from mpipar.compat.mindspore._graphs import jit, lazy_inline
from mpipar.compat.mindspore._initializers import (
    Constant,
    HeNormal,
    HeUniform,
    Normal,
    One,
    TruncatedNormal,
    Uniform,
    XavierNormal,
    XavierUniform,
    Zero,
)
from mpipar.compat.mindspore._model import DynamicLossScaleManager, FixedLossScaleManager, Model, build_train_network
from mpipar.compat.mindspore._settings import (
    _get_algo_single_loop,
    _reset_op_id,
    _set_algo_single_loop,
    _set_multi_subgraphs,
    auto_parallel_context,
    get_algo_parameters,
    get_cost_model_context,
    reset_algo_parameters,
    reset_cost_model_context,
    set_algo_parameters,
    set_cost_model_context,
)
from mpipar.compat.mindspore._tensor import Parameter, ParameterTuple, Tensor, initializer
from mpipar.compat.mindspore.context import *  # noqa: F403
from mpipar.compat.mindspore.dtype import *  # noqa: F403

__all__ = [
    "Accuracy", "Callback", "Constant", "DynamicLossScaleManager", "FixedLossScaleManager", "GeneratorDataset",
    "HeNormal", "HeUniform", "Loss", "LossMonitor", "Metric", "Model", "Normal", "NumpySlicesDataset", "One",
    "Parameter", "ParameterTuple", "RunContext", "Tensor", "TruncatedNormal", "Uniform", "XavierNormal",
    "XavierUniform", "Zero", "_CellGraphExecutor", "_cell_graph_executor", "_get_algo_single_loop", "_reset_op_id",
    "_set_algo_single_loop", "_set_multi_subgraphs", "auto_parallel_context", "build_train_network", "communication",
    "context", "dtype", "get_algo_parameters", "get_cost_model_context", "grad", "initializer", "jit", "lazy_inline",
    "ms_function", "nn", "ops", "reset_algo_parameters", "reset_cost_model_context", "set_algo_parameters",
    "set_cost_model_context", "set_seed", "value_and_grad",
]  # fmt: skip
__all__ += context.__all__ + dtype.__all__ + _submodules.PATHS[""].split()
__getattr__ = uncovered("mindspore")

set_seed, ms_function = _random.seed, jit
_cell_graph_executor = _CellGraphExecutor()
_submodules.install()
