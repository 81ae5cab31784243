"""Layers for signals, images and volumes: [batch, channels, ...]. docs/operators.md compares them with PyTorch's."""

import math
from typing import Any

from mpipar._base.errors import ArgumentError, ShapeError
from mpipar._ops.convolution import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from mpipar._ops.norms import batch_norm, group_norm
from mpipar._ops.resizing import Factors, interpolate
from mpipar._ops.sliding import DIM_NAMES, Padding, Pair, per_dim
from mpipar._tensor.operands import Operand, as_integer, as_tensor
from mpipar._tensor.tensor import Tensor
from mpipar.nn import _initial
from mpipar.nn._module import Module, Parameter


class _Filtering(Module):
    """The parameters of a convolution in `_dims` dims."""

    _dims: int
    groups: int

    def _make_parameters(self, rows: int, columns: int, kernel_size: Pair, biases: int | None, dtype: Any) -> None:
        if rows % as_integer(self.groups, "groups", least=1) or columns % self.groups:
            raise ArgumentError(f"groups={self.groups} must divide both {columns} and {rows} channels")
        filter_shape = (columns // self.groups, *per_dim(kernel_size, self._dims, "kernel_size"))
        bound = 1 / math.sqrt(max(math.prod(filter_shape), 1))
        self.weight = Parameter(_initial.uniform((rows, *filter_shape), bound, dtype))
        self.bias = None if biases is None else Parameter(_initial.uniform(biases, bound, dtype))


class _Conv(_Filtering):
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
        dtype: Any = None,
    ) -> None:
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups
        self._make_parameters(out_channels, in_channels, kernel_size, out_channels if bias else None, dtype)

    def forward(self, x: Operand) -> Tensor:
        """Convolve `x`."""
        convolve = (conv1d, conv2d, conv3d)[self._dims - 1]
        return convolve(x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)


class _ConvTranspose(_Filtering):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Padding = 0,
        output_padding: Pair = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Pair = 1,
        *,
        dtype: Any = None,
    ) -> None:
        self.stride, self.padding, self.output_padding = stride, padding, output_padding
        self.groups, self.dilation = groups, dilation
        self._make_parameters(in_channels, out_channels, kernel_size, out_channels if bias else None, dtype)

    def forward(self, x: Operand) -> Tensor:
        """Apply the transposed convolution to `x`."""
        convolve = (conv_transpose1d, conv_transpose2d, conv_transpose3d)[self._dims - 1]
        options = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return convolve(x, self.weight, self.bias, *options)


class Conv1d(_Conv):
    """`mp.conv1d`, with parameters like those of `Conv2d`."""

    _dims = 1


class Conv2d(_Conv):
    """`mp.conv2d`, with `weight` of shape [out_channels, in_channels / groups, kernel height, kernel width].

    It and `bias` start uniform within 1 / sqrt(the size of one filter).
    """

    _dims = 2


class Conv3d(_Conv):
    """`mp.conv3d`, with parameters like those of `Conv2d`."""

    _dims = 3


class ConvTranspose1d(_ConvTranspose):
    """`mp.conv_transpose1d`, with parameters like those of `ConvTranspose2d`."""

    _dims = 1


class ConvTranspose2d(_ConvTranspose):
    """`mp.conv_transpose2d`, with `weight` of shape [in_channels, out_channels / groups, kernel height, kernel width].

    It and `bias` start uniform within 1 / sqrt(the size of `weight[0]`).
    """

    _dims = 2


class ConvTranspose3d(_ConvTranspose):
    """`mp.conv_transpose3d`, with parameters like those of `ConvTranspose2d`."""

    _dims = 3


class _BatchNorm(Module):
    _dims: int

    def __init__(
        self, num_features: int, eps: float = 1e-5, momentum: float = 0.1, affine: bool = True, *, dtype: Any = None
    ) -> None:
        self.weight = Parameter(_initial.constant(num_features, 1, dtype)) if affine else None
        self.bias = Parameter(_initial.constant(num_features, 0, dtype)) if affine else None
        self.running_mean = _initial.constant(num_features, 0, dtype)
        self.running_var = _initial.constant(num_features, 1, dtype)
        self.eps, self.momentum = eps, momentum

    def forward(self, x: Operand) -> Tensor:
        """Normalise each channel of `x`."""
        x = as_tensor(x)
        if x.ndim != self._dims + 2 and (self._dims, x.ndim) != (1, 2):
            needed = f"[batch, channels, {DIM_NAMES[self._dims]}]" + " or [batch, channels]" * (self._dims == 1)
            raise ShapeError(f"BatchNorm{self._dims}d needs {needed}, not {x.shape}; see mp.batch_norm")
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


class BatchNorm1d(_BatchNorm):
    """`BatchNorm2d` for [batch, channels] or [batch, channels, length]."""

    _dims = 1


class BatchNorm2d(_BatchNorm):
    """`mp.batch_norm`: over the global batch in train mode, and by `running_mean` and `running_var` in eval mode.

    These two are buffers, which each call in train mode updates. With `affine`, it has a `weight` and a `bias`.
    """

    _dims = 2


class BatchNorm3d(_BatchNorm):
    """`BatchNorm2d` for [batch, channels, depth, height, width]."""

    _dims = 3


class GroupNorm(Module):
    """`mp.group_norm`. With `affine`, it has a `weight` and a `bias` for each channel."""

    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True, *, dtype: Any = None
    ) -> None:
        if as_integer(num_channels, "num_channels", least=0) % as_integer(num_groups, "num_groups", least=1):
            raise ArgumentError(f"num_groups={num_groups} must divide the {num_channels} channels")
        self.weight = Parameter(_initial.constant(num_channels, 1, dtype)) if affine else None
        self.bias = Parameter(_initial.constant(num_channels, 0, dtype)) if affine else None
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, eps

    def forward(self, x: Operand) -> Tensor:
        """Normalise each group of channels of `x`."""
        return group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class Upsample(Module):
    """`mp.interpolate`."""

    def __init__(
        self,
        size: Pair | None = None,
        scale_factor: Factors | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor

    def forward(self, x: Operand) -> Tensor:
        """Resize `x`."""
        return interpolate(x, self.size, self.scale_factor, self.mode, self.align_corners, self.recompute_scale_factor)
