"""`paddle.optimizer`."""

from mpipar.compat._foreign import uncovered
from mpipar.compat.paddle.optimizer import lr
from mpipar.compat.paddle.optimizer._optimizers import SGD, Adam, AdamW, Momentum, Optimizer

__all__ = ["SGD", "Adam", "AdamW", "Momentum", "Optimizer", "lr"]
__getattr__ = uncovered("paddle.optimizer")
