"""Layers for images of shape [batch, channels, height, width]. docs/operators.md compares them with PyTorch's."""

import math
from typing import Any

from mpipar._base.dtypes import float32
from mpipar._base.errors import ArgumentError, ShapeError
from mpipar._ops.convolution import conv2d
from mpipar._ops.norms import batch_norm
from mpipar._ops.pooling import avg_pool2d, max_pool2d
from mpipar._ops.sliding import Padding, Pair, as_pair
from mpipar._tensor.operands import Operand, as_integer, as_tensor
from mpipar._tensor.tensor import Tensor
from mpipar.nn import _initial
from mpipar.nn._module import Module, Parameter


class Conv2d(Module):
    """`mp.conv2d`, with `weight` of shape [out_channels, in_channels / groups, kernel height, kernel width].

    It and `bias` start uniform within 1 / sqrt(the size of one filter).
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Padding = 0,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        dtype: Any = float32,
    ) -> None:
        if in_channels % as_integer(groups, "groups", least=1) or out_channels % groups:
            raise ArgumentError(f"groups={groups} must divide both {in_channels} and {out_channels} channels")
        filter_shape = (in_channels // groups, *as_pair(kernel_size, "kernel_size"))
        bound = 1 / math.sqrt(max(math.prod(filter_shape), 1))
        self.weight = Parameter(_initial.uniform((out_channels, *filter_shape), bound, dtype))
        self.bias = Parameter(_initial.uniform(out_channels, bound, dtype)) if bias else None
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups

    def forward(self, x: Operand) -> Tensor:
        """Convolve `x`."""
        return conv2d(x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)


class BatchNorm2d(Module):
    """`mp.batch_norm`: over the global batch in train mode, and by `running_mean` and `running_var` in eval mode.

    These two are buffers, which each call in train mode updates. With `affine`, it has a `weight` and a `bias`.
    """

    def __init__(
        self, num_features: int, eps: float = 1e-5, momentum: float = 0.1, affine: bool = True, *, dtype: Any = float32
    ) -> None:
        self.weight = Parameter(_initial.constant(num_features, 1, dtype)) if affine else None
        self.bias = Parameter(_initial.constant(num_features, 0, dtype)) if affine else None
        self.running_mean = _initial.constant(num_features, 0, dtype)
        self.running_var = _initial.constant(num_features, 1, dtype)
        self.eps, self.momentum = eps, momentum

    def forward(self, x: Operand) -> Tensor:
        """Normalise each channel of `x`."""
        x = as_tensor(x)
        if x.ndim != 4:
            raise ShapeError(f"BatchNorm2d needs [batch, channels, height, width], not {x.shape}; see mp.batch_norm")
        return batch_norm(
            x,
            self.weight,
            self.bias,
            self.eps,
            running_mean=self.running_mean,
            running_var=self.running_var,
            training=self.training,
            momentum=self.momentum,
        )


class MaxPool2d(Module):
    """`mp.max_pool2d`."""

    def __init__(self, kernel_size: Pair, stride: Pair | None = None, padding: Padding = 0, dilation: Pair = 1) -> None:
        self.kernel_size, self.stride, self.padding, self.dilation = kernel_size, stride, padding, dilation

    def forward(self, x: Operand) -> Tensor:
        """The largest element of each window."""
        return max_pool2d(x, self.kernel_size, self.stride, self.padding, self.dilation)


class AvgPool2d(Module):
    """`mp.avg_pool2d`."""

    def __init__(
        self, kernel_size: Pair, stride: Pair | None = None, padding: Padding = 0, count_include_pad: bool = True
    ) -> None:
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding
        self.count_include_pad = count_include_pad

    def forward(self, x: Operand) -> Tensor:
        """The mean of each window."""
        return avg_pool2d(x, self.kernel_size, self.stride, self.padding, self.count_include_pad)
