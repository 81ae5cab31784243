"""`paddle.nn.functional`."""

from collections.abc import Callable
from typing import Any

import mpipar as mp
from mpipar.compat._foreign import refuse, returning
from mpipar.compat.paddle._tensor import Tensor


def _cross_entropy(
    input: Any, label: Any, weight: Any = None, ignore_index: int = -100, reduction: str = "mean"
) -> mp.Tensor:
    """Labels may have a last dim of size 1, which unreduced losses then keep."""
    losses = mp.cross_entropy(input, mp.reshape(label, input.shape[:-1]), weight, ignore_index, reduction)
    return mp.reshape(losses, label.shape) if reduction == "none" else losses


def _layer_norm(x: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, epsilon: float = 1e-5) -> Any:
    return mp.layer_norm(x, mp.ones(normalized_shape, x.dtype) if weight is None else weight, bias, epsilon)


_TABLE: dict[str, Callable[..., Any]] = {
    **{name: getattr(mp, name) for name in ("relu", "leaky_relu", "silu", "sigmoid", "tanh", "softmax", "log_softmax")},
    "gelu": lambda x, approximate=False: mp.gelu(x, approximate),
    "dropout": lambda x, p=0.5, *, training=True: mp.dropout(x, p, training),
    "linear": lambda x, weight, bias=None: mp.matmul(x, weight) if bias is None else mp.matmul(x, weight) + bias,
    "embedding": lambda x, weight: mp.take(weight, x, 0),
    "one_hot": lambda x, num_classes: mp.one_hot(x, num_classes),
    "layer_norm": _layer_norm,
    "cross_entropy": _cross_entropy,
    "mse_loss": lambda input, label, reduction="mean": mp.mse_loss(input, label, reduction),
    "l1_loss": lambda input, label, reduction="mean": mp.l1_loss(input, label, reduction),
}
_FUNCTIONS = {name: returning(Tensor, function) for name, function in _TABLE.items()}

__all__ = list(_FUNCTIONS)


def __getattr__(name: str) -> Any:
    return _FUNCTIONS.get(name) or refuse(f"paddle.nn.functional.{name}")


def __dir__() -> list[str]:
    return __all__
