"""`paddle.nn.functional`."""

from collections.abc import Callable
from typing import Any

import numpy as np

import mpipar as mp
from mpipar.compat._foreign import refuse, require
from mpipar.compat.paddle._functions import translated
from mpipar.compat.paddle._paths import module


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


def _embedding(x: Any, weight: Any, padding_idx: int | None = None) -> mp.Tensor:
    """The row `padding_idx` reads as zeros, whatever the table holds."""
    rows, count = _Lookup(weight)(x), len(weight)
    if padding_idx is None:
        return rows
    if not -count <= padding_idx < count:
        raise mp.ArgumentError(f"padding_idx must be one of the {count} rows, not {padding_idx}")
    return mp.where(mp.expand_dims(mp.equal(x, padding_idx % count), -1), 0, rows)


def _linear(x: Any, weight: Any, bias: Any = None) -> mp.Tensor:
    return mp.matmul(x, weight) if bias is None else mp.matmul(x, weight) + bias


def _dropout(x: Any, p: float = 0.5, axis: Any = None, training: bool = True, mode: str = "upscale_in_train") -> Any:
    require("dropout's axis", axis, None)
    require("dropout's mode", mode, "upscale_in_train")
    return mp.dropout(x, p, training)


def _broadcasting(loss: Callable[..., mp.Tensor]) -> Callable[..., mp.Tensor]:
    def on_any_shapes(input: Any, label: Any, reduction: str = "mean") -> mp.Tensor:
        shape = np.broadcast_shapes(np.shape(input), np.shape(label))
        return loss(mp.broadcast_to(input, shape), mp.broadcast_to(label, shape), reduction)

    return on_any_shapes


def _binary_cross_entropy(
    logit: Any, label: Any, weight: Any = None, reduction: str = "mean", pos_weight: Any = None
) -> mp.Tensor:
    return mp.binary_cross_entropy_with_logits(logit, label, weight, pos_weight, reduction)


def _padding(padding: Any) -> Any:
    """One number, or one for the height and one for the width."""
    if isinstance(padding, str) or np.shape(padding) not in ((), (2,)):
        refuse(f"padding={padding!r}, only one number or two")
    return padding


def _conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    data_format: str = "NCHW",
) -> mp.Tensor:
    require("data_format", data_format, "NCHW")
    return mp.conv2d(x, weight, bias, stride, _padding(padding), dilation, groups)


def _max_pool2d(x: Any, kernel_size: Any, stride: Any = None, padding: Any = 0) -> mp.Tensor:
    return mp.max_pool2d(x, kernel_size, stride, _padding(padding))


def _avg_pool2d(x: Any, kernel_size: Any, stride: Any = None, padding: Any = 0, *, exclusive: bool = True) -> mp.Tensor:
    return mp.avg_pool2d(x, kernel_size, stride, _padding(padding), not exclusive)


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    training: bool = True,
) -> mp.Tensor:
    """On [batch, sequence, heads, width]."""
    if is_causal and query.shape[1] != key.shape[1]:  # Paddle's kernels differ in the corner where that mask starts
        refuse("causal attention with fewer or more queries than keys, only with attn_mask")
    q, k, v = (mp.swapaxes(x, 1, 2) for x in (query, key, value))
    return mp.swapaxes(mp.attention(q, k, v, mask=attn_mask, causal=is_causal, dropout=dropout_p * training), 1, 2)


def _flash_attention(
    query: Any,
    key: Any,
    value: Any,
    dropout: float = 0.0,
    causal: bool = False,
    return_softmax: bool = False,
    *,
    training: bool = True,
) -> tuple[mp.Tensor, None]:
    require("return_softmax", return_softmax, False)
    return _attention(query, key, value, None, dropout, causal, training), None


def _softmax(operator: Callable[..., mp.Tensor]) -> Callable[..., mp.Tensor]:
    return lambda x, axis=-1, dtype=None: operator(x if dtype is None else mp.astype(x, dtype), axis)


_TABLE: dict[str, Callable[..., Any]] = {
    **{name: getattr(mp, name) for name in ("relu", "silu", "sigmoid", "tanh", "adaptive_avg_pool2d")},
    "swish": mp.silu,
    "softmax": _softmax(mp.softmax),
    "log_softmax": _softmax(mp.log_softmax),
    "leaky_relu": lambda x, negative_slope=0.01: mp.where(x < 0, mp.leaky_relu(x, negative_slope), x),  # slope 1 at 0
    "gelu": lambda x, approximate=False: mp.gelu(x, approximate),
    "dropout": _dropout,
    "linear": _linear,
    "embedding": _embedding,
    "one_hot": lambda x, num_classes: mp.one_hot(x, num_classes),
    "layer_norm": _layer_norm,
    "conv2d": _conv2d,
    "max_pool2d": _max_pool2d,
    "avg_pool2d": _avg_pool2d,
    "scaled_dot_product_attention": _attention,
    "cross_entropy": _cross_entropy,
    "binary_cross_entropy_with_logits": _binary_cross_entropy,
    "mse_loss": _broadcasting(mp.mse_loss),
    "l1_loss": _broadcasting(mp.l1_loss),
}
_FUNCTIONS = {name: translated(function) for name, function in _TABLE.items()}

flash_attention = module(
    "nn.functional.flash_attention",
    flash_attention=translated(_flash_attention),
    scaled_dot_product_attention=_FUNCTIONS["scaled_dot_product_attention"],
)

__all__ = [*_FUNCTIONS, "flash_attention"]


def __getattr__(name: str) -> Any:
    return _FUNCTIONS.get(name) or refuse(f"paddle.nn.functional.{name}")


def __dir__() -> list[str]:
    return __all__
