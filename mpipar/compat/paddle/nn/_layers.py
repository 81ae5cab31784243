"""The standard layers. Their first values are Paddle's."""

import math
from typing import Any

import mpipar as mp
from mpipar.compat._foreign import require
from mpipar.compat.paddle._functions import FUNCTIONS
from mpipar.compat.paddle._shapes import sizes
from mpipar.compat.paddle.nn import functional
from mpipar.compat.paddle.nn._layer import Layer
from mpipar.compat.paddle.nn.initializer import Constant, Normal


class Linear(Layer):
    """`x @ weight + bias`, with `weight` of shape [in, out]. `bias_attr=False` leaves the bias out."""

    def __init__(
        self, in_features: int, out_features: int, weight_attr: Any = None, bias_attr: Any = None, name: Any = None
    ) -> None:
        self.weight = self.create_parameter([in_features, out_features], weight_attr)
        self.bias = self.create_parameter([out_features], bias_attr, is_bias=True)

    def forward(self, x: Any) -> Any:
        """Apply the layer to the last dim of `x`."""
        return functional.linear(x, self.weight, self.bias)


class Embedding(Layer):
    """A table `weight` of shape [num_embeddings, embedding_dim]. The row `padding_idx` reads as zeros."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        sparse: bool = False,
        weight_attr: Any = None,
        name: Any = None,
    ) -> None:
        require("sparse", sparse, False)
        self.weight = self.create_parameter([num_embeddings, embedding_dim], weight_attr)
        self._padding_idx = padding_idx
        if padding_idx is not None:
            self.weight.set_value(self.weight.detach().at[padding_idx].set(0))

    def forward(self, x: Any) -> Any:
        """The rows at `x`."""
        return functional.embedding(x, self.weight, self._padding_idx)


class Conv2D(Layer):
    """A convolution of [batch, channels, height, width], with a `weight` of shape [out, in / groups, ...]."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        padding_mode: str = "zeros",
        weight_attr: Any = None,
        bias_attr: Any = None,
        data_format: str = "NCHW",
    ) -> None:
        require("padding_mode", padding_mode, "zeros")
        window = [kernel_size] * 2 if isinstance(kernel_size, int) else list(kernel_size)
        first = Normal(0, math.sqrt(2 / (in_channels * math.prod(window))))
        shape = [out_channels, in_channels // groups, *window]
        self.weight = self.create_parameter(shape, weight_attr, default_initializer=first)
        self.bias = self.create_parameter([out_channels], bias_attr, is_bias=True)
        self._settings = stride, padding, dilation, groups, data_format

    def forward(self, x: Any) -> Any:
        """Convolve `x`."""
        return functional.conv2d(x, self.weight, self.bias, *self._settings)


class _Norm(Layer):
    """Has a `weight` of ones and a `bias` of zeros, unless their attrs say otherwise."""

    def __init__(self, shape: Any, epsilon: float, weight_attr: Any, bias_attr: Any) -> None:
        self.weight = self.create_parameter(shape, weight_attr, default_initializer=Constant(1))
        self.bias = self.create_parameter(shape, bias_attr, is_bias=True)
        self.epsilon = epsilon


class LayerNorm(_Norm):
    """Layer norm over the last dims."""

    def __init__(
        self,
        normalized_shape: Any,
        epsilon: float = 1e-5,
        weight_attr: Any = None,
        bias_attr: Any = None,
        name: Any = None,
    ) -> None:
        super().__init__(normalized_shape, epsilon, weight_attr, bias_attr)
        self._normalized_shape = sizes(normalized_shape)

    def forward(self, x: Any) -> Any:
        """Normalise `x`."""
        return functional.layer_norm(x, self._normalized_shape, self.weight, self.bias, self.epsilon)


class _BatchNorm(_Norm):
    """Batch norm over the global batch. The running mean and biased variance keep a share of `momentum`."""

    def __init__(
        self,
        num_features: int,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
        weight_attr: Any = None,
        bias_attr: Any = None,
    ) -> None:
        super().__init__(num_features, epsilon, weight_attr, bias_attr)
        self._mean, self._variance = FUNCTIONS["zeros"](num_features), FUNCTIONS["ones"](num_features)
        self._momentum = momentum

    def forward(self, x: Any) -> Any:
        """Normalise each channel of `x`, which has the shape [batch, channels, ...]."""
        running = {"running_mean": self._mean, "running_var": self._variance}
        if not self.training:
            return mp.batch_norm(x, self.weight, self.bias, self.epsilon, training=False, **running)
        result = mp.batch_norm(x, self.weight, self.bias, self.epsilon)
        for old, statistic in (self._mean, mp.mean), (self._variance, mp.var):
            new = statistic(mp.astype(x.detach(), old.dtype), (0, *range(2, x.ndim)))
            mp.assign(old, self._momentum * old + (1 - self._momentum) * new)
        return result


class BatchNorm1D(_BatchNorm):
    """Batch norm of [batch, channels] or [batch, channels, length]."""


class BatchNorm2D(_BatchNorm):
    """Batch norm of [batch, channels, height, width]."""


class Dropout(Layer, mp.nn.Dropout):
    """Dropout in train mode."""

    def __init__(self, p: float = 0.5, axis: Any = None, mode: str = "upscale_in_train", name: Any = None) -> None:
        self.p, self.axis, self.mode = p, axis, mode

    def forward(self, x: Any) -> Any:
        """Drop elements of `x`."""
        return functional.dropout(x, self.p, self.axis, self.training, self.mode)


class Flatten(Layer):
    """Merges dims: by default, all but the batch."""

    def __init__(self, start_axis: int = 1, stop_axis: int = -1) -> None:
        self.start_axis, self.stop_axis = start_axis, stop_axis

    def forward(self, x: Any) -> Any:
        """Merge the dims."""
        return mp.flatten(x, self.start_axis, self.stop_axis)


class Identity(Layer):
    """Returns its input."""

    def forward(self, x: Any) -> Any:
        """`x`."""
        return x


class _Applies(Layer):
    """A layer that calls one of `functional`, with the arguments that it was made with after its inputs."""

    _function: str

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._args, self._kwargs = args, kwargs

    def forward(self, *inputs: Any) -> Any:
        return getattr(functional, self._function)(*inputs, *self._args, **self._kwargs)


def _applying(**functions: str) -> dict[str, type[Layer]]:
    return {
        name: type(name, (_Applies,), {"_function": function, "__doc__": f"`functional.{function}` as a Layer."})
        for name, function in functions.items()
    }


LOSSES = _applying(
    BCEWithLogitsLoss="binary_cross_entropy_with_logits",
    CrossEntropyLoss="cross_entropy",
    L1Loss="l1_loss",
    MSELoss="mse_loss",
)
STATELESS = _applying(
    AdaptiveAvgPool2D="adaptive_avg_pool2d",
    AvgPool2D="avg_pool2d",
    GELU="gelu",
    LeakyReLU="leaky_relu",
    LogSoftmax="log_softmax",
    MaxPool2D="max_pool2d",
    ReLU="relu",
    Sigmoid="sigmoid",
    Silu="silu",
    Softmax="softmax",
    Swish="swish",
    Tanh="tanh",
)
