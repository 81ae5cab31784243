"""Layers. Each keeps its operators as attributes, so that they can be given strategies."""

import math
from typing import Any

import mpipar as mp
from mpipar.compat.mindspore import ops
from mpipar.compat.mindspore._activations import Applies, get_activation
from mpipar.compat.mindspore._cell import Cell
from mpipar.compat.mindspore._image_operators import spatial
from mpipar.compat.mindspore._tensor import Parameter, initializer


def new_parameter(name: str, init: Any, shape: Any, dtype: Any = mp.float32, fan_in: int = 1) -> Parameter:
    """With no `init`, uniform within `1 / sqrt(fan_in)`."""
    if init is None:
        init = mp.random.uniform(shape, -1 / math.sqrt(fan_in), 1 / math.sqrt(fan_in), dtype)
    return Parameter(initializer(init, shape, dtype), name)


class Flatten(Applies):
    """`ops.Flatten`."""

    def __init__(self) -> None:
        super().__init__("flatten", ops.Flatten())


class MaxPool2d(Applies):
    """`ops.MaxPool`."""

    def __init__(self, kernel_size: Any = 1, stride: Any = 1, pad_mode: str = "valid") -> None:
        super().__init__("max_pool", ops.MaxPool(kernel_size, stride, pad_mode))


class AvgPool2d(Applies):
    """`ops.AvgPool`."""

    def __init__(self, kernel_size: Any = 1, stride: Any = 1, pad_mode: str = "valid") -> None:
        super().__init__("avg_pool", ops.AvgPool(kernel_size, stride, pad_mode))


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
        self.weight = new_parameter("weight", weight_init, (out_channels, in_channels), dtype, in_channels)
        self.bias = new_parameter("bias", bias_init, (out_channels,), dtype, in_channels) if has_bias else None
        self.matmul, self.bias_add = ops.MatMul(transpose_b=True), ops.BiasAdd()
        self.activation = get_activation(activation) if isinstance(activation, str) else activation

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
        self.weight = new_parameter("weight", weight_init, shape, fan_in=math.prod(shape[1:]))
        self.bias = new_parameter("bias", bias_init, shape[:1], fan_in=math.prod(shape[1:])) if has_bias else None
        self.conv2d = ops.Conv2D(out_channels, kernel_size, 1, pad_mode, padding, stride, dilation, group)
        self.bias_add = ops.BiasAdd()

    def construct(self, x: Any) -> Any:
        """Filter the images."""
        result = self.conv2d(x, self.weight)
        return result if self.bias is None else self.bias_add(result, self.bias)


class BatchNorm(Cell):
    """Batch norm over the global batch. `momentum` is the share of the old moving statistics."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.9,
        affine: bool = True,
        gamma_init: Any = "ones",
        beta_init: Any = "zeros",
        moving_mean_init: Any = "zeros",
        moving_var_init: Any = "ones",
        use_batch_statistics: bool | None = None,
    ) -> None:
        super().__init__()
        self.gamma = Parameter(initializer(gamma_init, num_features), "gamma", affine)
        self.beta = Parameter(initializer(beta_init, num_features), "beta", affine)
        self.moving_mean = Parameter(initializer(moving_mean_init, num_features), "moving_mean", False)
        self.moving_variance = Parameter(initializer(moving_var_init, num_features), "moving_variance", False)
        self.eps, self.momentum, self.use_batch_statistics = eps, momentum, use_batch_statistics
        self.bn_train, self.bn_infer = ops.BatchNorm(True, eps, 1 - momentum), ops.BatchNorm(False, eps)

    def construct(self, x: Any) -> Any:
        """Normalise each channel."""
        is_training = self.training if self.use_batch_statistics is None else self.use_batch_statistics
        norm = self.bn_train if is_training else self.bn_infer
        return norm(x, self.gamma, self.beta, self.moving_mean, self.moving_variance)[0]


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
        self.gamma = new_parameter("gamma", gamma_init, normalized_shape)
        self.beta = new_parameter("beta", beta_init, normalized_shape)
        self.layer_norm = ops.LayerNorm(begin_norm_axis, begin_params_axis, epsilon)

    def construct(self, x: Any) -> Any:
        """Normalise `x`."""
        return self.layer_norm(x, self.gamma, self.beta)[0]


class Dropout(Cell):
    """Dropout in train mode. `p`, if given, is `1 - keep_prob`."""

    def __init__(self, keep_prob: float = 0.5, p: float | None = None) -> None:
        super().__init__()
        self.dropout = ops.Dropout(keep_prob if p is None else 1 - p)

    def construct(self, x: Any) -> Any:
        """Drop elements of `x`."""
        return self.dropout(x)[0] if self.training else x


class ClipByNorm(Cell):
    """Scales `x` down so that its L2 norm along `axis` is at most `clip_norm`."""

    def __init__(self, axis: Any = None) -> None:
        super().__init__()
        self.axis = axis

    def construct(self, x: Any, clip_norm: Any) -> Any:
        """The result is float32 if `x` is half precision."""
        wide = x.astype(mp.float64 if x.dtype == mp.float64 else mp.float32)
        squares = mp.sum(wide * wide, self.axis if self.axis != () else None, keepdims=True)
        return (wide * clip_norm / mp.sqrt(mp.maximum(squares, clip_norm * clip_norm))).reshape(x.shape)
