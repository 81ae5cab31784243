"""Layers and losses. Each keeps its operators as attributes, so that they can be given strategies."""

import math
from typing import Any

import mpipar as mp
from mpipar.compat._foreign import refuse, require
from mpipar.compat.mindspore import ops
from mpipar.compat.mindspore._cell import Cell
from mpipar.compat.mindspore._network_operators import spatial
from mpipar.compat.mindspore._tensor import Parameter, initializer


def _parameter(name: str, init: Any, shape: Any, dtype: Any = mp.float32, fan_in: int = 1) -> Parameter:
    """With no `init`, uniform within `1 / sqrt(fan_in)`."""
    if init is None:
        init = mp.random.uniform(shape, -1 / math.sqrt(fan_in), 1 / math.sqrt(fan_in), dtype)
    return Parameter(initializer(init, shape, dtype), name)


class _Applies(Cell):
    """A layer that is one operator."""

    def __init__(self, name: str, operator: ops.Primitive) -> None:
        super().__init__()
        self._name = name
        setattr(self, name, operator)

    def construct(self, x: Any) -> Any:
        return getattr(self, self._name)(x)


class ReLU(_Applies):
    """`ops.ReLU`."""

    def __init__(self) -> None:
        super().__init__("relu", ops.ReLU())


class GELU(_Applies):
    """`ops.GeLU`."""

    def __init__(self, approximate: bool = True) -> None:
        require("approximate", approximate, True)
        super().__init__("gelu", ops.GeLU())


class Tanh(_Applies):
    """`ops.Tanh`."""

    def __init__(self) -> None:
        super().__init__("tanh", ops.Tanh())


class Sigmoid(_Applies):
    """`ops.Sigmoid`."""

    def __init__(self) -> None:
        super().__init__("sigmoid", ops.Sigmoid())


class Softmax(_Applies):
    """`ops.Softmax`."""

    def __init__(self, axis: int = -1) -> None:
        super().__init__("softmax", ops.Softmax(axis))


class LogSoftmax(_Applies):
    """`ops.LogSoftmax`."""

    def __init__(self, axis: int = -1) -> None:
        super().__init__("log_softmax", ops.LogSoftmax(axis))


class Flatten(_Applies):
    """`ops.Flatten`."""

    def __init__(self) -> None:
        super().__init__("flatten", ops.Flatten())


class MaxPool2d(_Applies):
    """`ops.MaxPool`."""

    def __init__(self, kernel_size: Any = 1, stride: Any = 1, pad_mode: str = "valid") -> None:
        super().__init__("max_pool", ops.MaxPool(kernel_size, stride, pad_mode))


class AvgPool2d(_Applies):
    """`ops.AvgPool`."""

    def __init__(self, kernel_size: Any = 1, stride: Any = 1, pad_mode: str = "valid") -> None:
        super().__init__("avg_pool", ops.AvgPool(kernel_size, stride, pad_mode))


_ACTIVATIONS = {kind.__name__.lower(): kind for kind in (ReLU, GELU, Tanh, Sigmoid, Softmax, LogSoftmax)}


class Dense(Cell):
    """`activation(x @ weight.T + bias)`, with `weight` of shape [out, in]."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        weight_init: Any = None,
        bias_init: Any = None,
        has_bias: bool = True,
        activation: Any = None,
        dtype: Any = mp.float32,
    ) -> None:
        super().__init__()
        self.weight = _parameter("weight", weight_init, (out_channels, in_channels), dtype, in_channels)
        self.bias = _parameter("bias", bias_init, (out_channels,), dtype, in_channels) if has_bias else None
        self.matmul, self.bias_add = ops.MatMul(transpose_b=True), ops.BiasAdd()
        if isinstance(activation, str):
            activation = (_ACTIVATIONS.get(activation) or refuse(f"the activation {activation!r}"))()
        self.activation = activation

    def construct(self, x: Any) -> Any:
        """Apply the layer to the last dim of `x`."""
        rows = self.matmul(ops.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1])), self.weight)
        if self.bias is not None:
            rows = self.bias_add(rows, self.bias)
        if self.activation is not None:
            rows = self.activation(rows)
        return ops.reshape(rows, (*x.shape[:-1], rows.shape[-1]))


class Conv2d(Cell):
    """`ops.Conv2D` with its filters."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        pad_mode: str = "same",
        padding: Any = 0,
        dilation: Any = 1,
        group: int = 1,
        has_bias: bool = False,
        weight_init: Any = None,
        bias_init: Any = None,
    ) -> None:
        super().__init__()
        shape = (out_channels, in_channels // group, *spatial(kernel_size))
        self.weight = _parameter("weight", weight_init, shape, fan_in=math.prod(shape[1:]))
        self.bias = _parameter("bias", bias_init, shape[:1], fan_in=math.prod(shape[1:])) if has_bias else None
        self.conv2d = ops.Conv2D(out_channels, kernel_size, 1, pad_mode, padding, stride, dilation, group)
        self.bias_add = ops.BiasAdd()

    def construct(self, x: Any) -> Any:
        """Filter the images."""
        result = self.conv2d(x, self.weight)
        return result if self.bias is None else self.bias_add(result, self.bias)


class BatchNorm2d(Cell):
    """Batch norm over the global batch. `momentum` is the share of the old moving statistics."""

    def __init__(self, num_features: int, eps: float = 1e-5, momentum: float = 0.9, affine: bool = True) -> None:
        super().__init__()
        self.gamma = Parameter(mp.ones(num_features), "gamma", affine)
        self.beta = Parameter(mp.zeros(num_features), "beta", affine)
        self.moving_mean = Parameter(mp.zeros(num_features), "moving_mean", False)
        self.moving_variance = Parameter(mp.ones(num_features), "moving_variance", False)
        self.eps, self.momentum = eps, momentum

    def construct(self, x: Any) -> Any:
        """Normalise each channel."""
        return mp.batch_norm(
            x,
            self.gamma,
            self.beta,
            self.eps,
            running_mean=self.moving_mean,
            running_var=self.moving_variance,
            training=self.training,
            momentum=1 - self.momentum,
        )


class LayerNorm(Cell):
    """`ops.LayerNorm` with its `gamma` and `beta`."""

    def __init__(
        self,
        normalized_shape: Any,
        begin_norm_axis: int = -1,
        begin_params_axis: int = -1,
        gamma_init: Any = "ones",
        beta_init: Any = "zeros",
        epsilon: float = 1e-7,
    ) -> None:
        super().__init__()
        self.gamma = _parameter("gamma", gamma_init, normalized_shape)
        self.beta = _parameter("beta", beta_init, normalized_shape)
        self.layer_norm = ops.LayerNorm(begin_norm_axis, begin_params_axis, epsilon)

    def construct(self, x: Any) -> Any:
        """Normalise `x`."""
        return self.layer_norm(x, self.gamma, self.beta)[0]


class Embedding(Cell):
    """A table of shape [vocab_size, embedding_size]."""

    def __init__(self, vocab_size: int, embedding_size: int, *, embedding_table: Any = "normal") -> None:
        super().__init__()
        self.embedding_table = _parameter("embedding_table", embedding_table, (vocab_size, embedding_size))
        self.gather = ops.Gather()

    def construct(self, ids: Any) -> Any:
        """The rows at `ids`."""
        return self.gather(self.embedding_table, ids, 0)


class Dropout(Cell):
    """Dropout in train mode. `p`, if given, is `1 - keep_prob`."""

    def __init__(self, keep_prob: float = 0.5, p: float | None = None) -> None:
        super().__init__()
        self.dropout = ops.Dropout(keep_prob if p is None else 1 - p)

    def construct(self, x: Any) -> Any:
        """Drop elements of `x`."""
        return self.dropout(x)[0] if self.training else x


class LossBase(Cell):
    """A loss, whose `reduction` is `"mean"`, `"sum"` or `"none"`."""

    def __init__(self, reduction: str = "mean") -> None:
        super().__init__()
        require("reduction", reduction, "mean", "sum", "none")
        self.reduction = reduction

    def get_loss(self, losses: Any) -> Any:
        """Reduce the losses."""
        return losses if self.reduction == "none" else getattr(losses, self.reduction)()


class MSELoss(LossBase):
    """Squared differences."""

    def construct(self, logits: Any, labels: Any) -> Any:
        """The loss."""
        return self.get_loss(ops.square(logits - labels))


class L1Loss(LossBase):
    """Absolute differences."""

    def construct(self, logits: Any, labels: Any) -> Any:
        """The loss."""
        return self.get_loss(ops.abs(logits - labels))


class SoftmaxCrossEntropyWithLogits(LossBase):
    """Cross entropy against a distribution for each row or, if `sparse`, against a class."""

    def __init__(self, sparse: bool = False, reduction: str = "none") -> None:
        super().__init__(reduction)
        self.sparse, self.softmax_cross_entropy = sparse, ops.SoftmaxCrossEntropyWithLogits()

    def construct(self, logits: Any, labels: Any) -> Any:
        """The loss."""
        labels = mp.one_hot(labels, logits.shape[-1], logits.dtype) if self.sparse else labels
        return self.get_loss(self.softmax_cross_entropy(logits, labels)[0])


class CrossEntropyLoss(LossBase):
    """Cross entropy against classes, which lie along dim 1 of the logits."""

    def __init__(self, weight: Any = None, ignore_index: int = -100, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.weight, self.ignore_index = weight, ignore_index

    def construct(self, logits: Any, labels: Any) -> Any:
        """The loss."""
        return mp.cross_entropy(mp.moveaxis(logits, 1, -1), labels, self.weight, self.ignore_index, self.reduction)
