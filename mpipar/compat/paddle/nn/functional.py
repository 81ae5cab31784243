"""`paddle.nn.functional`."""

from collections.abc import Callable
from typing import Any

import mpipar as mp
from mpipar.compat._foreign import refuse, returning
from mpipar.compat.paddle._tensor import Tensor


def _cross_entropy(
    input: Any, label: Any, weight: Any = None, ignore_index: int = -100, reduction: str = "mean"
) -> mp.Tensor:
    """Labels may have a last dim of size 1, which unreduced losses then keep. If all are ignored, the mean is 0."""
    classes = mp.reshape(label, input.shape[:-1])
    if reduction != "mean":
        losses = mp.cross_entropy(input, classes, weight, ignore_index, reduction)
        return mp.reshape(losses, label.shape) if reduction == "none" else losses
    wide, kept = mp.float64 if input.dtype == mp.float64 else mp.float32, classes != ignore_index
    total = mp.cross_entropy(mp.astype(input, wide), classes, weight, ignore_index, "sum")
    shares = kept if weight is None else kept * mp.take(weight, mp.where(kept, classes, 0))
    count = shares.astype(wide).sum()
    return (total / mp.where(count == 0, 1, count)).astype(input.dtype)


def _layer_norm(x: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, epsilon: float = 1e-5) -> Any:
    """`weight` and `bias` may be flat."""
    scale = mp.ones(normalized_shape, x.dtype) if weight is None else mp.reshape(weight, normalized_shape)
    return mp.layer_norm(x, scale, None if bias is None else mp.reshape(bias, normalized_shape), epsilon)


class _Lookup(mp.nn.Embedding):
    """An Embedding of a given table. Unlike `mp.take`, it refuses negative indices."""

    def __init__(self, weight: Any) -> None:
        self.weight = weight


_TABLE: dict[str, Callable[..., Any]] = {
    **{name: getattr(mp, name) for name in ("relu", "silu", "sigmoid", "tanh", "softmax", "log_softmax")},
    "leaky_relu": lambda x, negative_slope=0.01: mp.where(x < 0, mp.leaky_relu(x, negative_slope), x),  # slope 1 at 0
    "gelu": lambda x, approximate=False: mp.gelu(x, approximate),
    "dropout": lambda x, p=0.5, *, training=True: mp.dropout(x, p, training),
    "linear": lambda x, weight, bias=None: mp.matmul(x, weight) if bias is None else mp.matmul(x, weight) + bias,
    "embedding": lambda x, weight: _Lookup(weight)(x),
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
