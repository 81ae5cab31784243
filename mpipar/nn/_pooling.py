"""Pooling layers for signals, images and volumes."""

from mpipar._ops.pooling import (
    Sizes,
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from mpipar._ops.sliding import Padding, Pair
from mpipar._tensor.operands import Operand
from mpipar._tensor.tensor import Tensor
from mpipar.nn._module import Module


class _MaxPool(Module):
    _dims: int

    def __init__(
        self,
        kernel_size: Pair,
        stride: Pair | None = None,
        padding: Padding = 0,
        dilation: Pair = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        self.kernel_size, self.stride, self.padding, self.dilation = kernel_size, stride, padding, dilation
        self.ceil_mode = ceil_mode

    def forward(self, x: Operand) -> Tensor:
        """The largest element of each window."""
        pool = (max_pool1d, max_pool2d, max_pool3d)[self._dims - 1]
        return pool(x, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode)


class _AvgPool(Module):
    _dims: int

    def __init__(
        self,
        kernel_size: Pair,
        stride: Pair | None = None,
        padding: Padding = 0,
        count_include_pad: bool = True,
        *,
        ceil_mode: bool = False,
    ) -> None:
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding
        self.count_include_pad, self.ceil_mode = count_include_pad, ceil_mode

    def forward(self, x: Operand) -> Tensor:
        """The mean of each window."""
        pool = (avg_pool1d, avg_pool2d, avg_pool3d)[self._dims - 1]
        return pool(x, self.kernel_size, self.stride, self.padding, self.count_include_pad, ceil_mode=self.ceil_mode)


class _AdaptiveAvgPool(Module):
    _dims: int

    def __init__(self, output_size: Sizes) -> None:
        self.output_size = output_size

    def forward(self, x: Operand) -> Tensor:
        """The mean of each window."""
        return (adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d)[self._dims - 1](x, self.output_size)


class MaxPool1d(_MaxPool):
    """`mp.max_pool1d`."""

    _dims = 1


class MaxPool2d(_MaxPool):
    """`mp.max_pool2d`."""

    _dims = 2


class MaxPool3d(_MaxPool):
    """`mp.max_pool3d`."""

    _dims = 3


class AvgPool1d(_AvgPool):
    """`mp.avg_pool1d`."""

    _dims = 1


class AvgPool2d(_AvgPool):
    """`mp.avg_pool2d`."""

    _dims = 2


class AvgPool3d(_AvgPool):
    """`mp.avg_pool3d`."""

    _dims = 3


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """`mp.adaptive_avg_pool1d`."""

    _dims = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """`mp.adaptive_avg_pool2d`."""

    _dims = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """`mp.adaptive_avg_pool3d`."""

    _dims = 3
