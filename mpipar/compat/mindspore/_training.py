"""The Cells that wrap a network: with a loss, in micro-batches, and as a training step."""

from functools import reduce
from typing import Any

import mpipar as mp
from mpipar.compat.mindspore._cell import Cell
from mpipar.compat.mindspore._gradients import differentiate
from mpipar.compat.mindspore._optimizers import Optimizer
from mpipar.compat.mindspore._tensor import Parameter, Tensor, converted, on_tensors


class WithLossCell(Cell):
    """`loss_fn(backbone(data), label)`."""

    def __init__(self, backbone: Cell, loss_fn: Cell) -> None:
        super().__init__(auto_prefix=False)
        self.backbone_network, self.loss_fn = backbone, loss_fn

    def construct(self, data: Any, label: Any) -> Any:
        """The loss."""
        return self.loss_fn(self.backbone_network(data), label)


class WithEvalCell(Cell):
    """The loss, the network's outputs and the label."""

    def __init__(self, network: Cell, loss_fn: Cell, add_cast_fp32: bool = False) -> None:
        super().__init__(auto_prefix=False)
        self.network, self.loss_fn, self.add_cast_fp32 = network, loss_fn, add_cast_fp32

    def construct(self, data: Any, label: Any) -> Any:
        """The three."""
        outputs, label = converted((self.network(data), label), mp.float32 if self.add_cast_fp32 else None)
        return self.loss_fn(outputs, label), outputs, label


class _VirtualDatasetCell(Cell):
    """`backbone`. Inputs are global already."""

    def __init__(self, backbone: Cell) -> None:
        super().__init__(auto_prefix=False)
        self._backbone = backbone

    def construct(self, *inputs: Any) -> Any:
        return self._backbone(*inputs)


class MicroBatchInterleaved(Cell):
    """`network` on interleaved pieces of its inputs, with the results summed."""

    _schedule = "interleave"

    def __init__(self, network: Cell, interleave_num: int = 2) -> None:
        super().__init__(auto_prefix=False)
        self.network, self.interleave_num = network, interleave_num

    def construct(self, *inputs: Any) -> Any:
        """The sum of the pieces' results."""
        network = on_tensors(self.network)
        return mp.microbatch(network, self.interleave_num, combine="sum", schedule=self._schedule)(*inputs)


class PipelineCell(MicroBatchInterleaved):
    """`network` on `micro_size` pieces of its inputs, which pass through its stages in turn. Results are summed."""

    _schedule = "1f1b"

    def __init__(self, network: Cell, micro_size: int) -> None:
        super().__init__(network, micro_size)
        self.micro_size = micro_size


class GradAccumulationCell(PipelineCell):
    """`network` on `micro_size` pieces of its inputs, one after another. Results are summed."""

    _schedule = "sequential"


class TrainOneStepCell(Cell):
    """One step of `optimizer` down the gradient of `network`'s result, whose cotangent is all `sens`."""

    def __init__(self, network: Cell, optimizer: Optimizer, sens: Any = 1.0) -> None:
        super().__init__(auto_prefix=False)
        self.network, self.optimizer, self.sens = network, optimizer, sens

    @property
    def weights(self) -> Any:
        """The optimizer's parameters."""
        return self.optimizer.parameters

    def construct(self, *inputs: Any) -> Any:
        """The loss before the step."""
        loss, _, gradients = differentiate(self.network, inputs, [], self.weights, self.sens)
        self.optimizer(gradients)
        return loss


class FixedLossScaleUpdateCell(Cell):
    """Leaves a loss scale as it is."""

    def __init__(self, loss_scale_value: float) -> None:
        super().__init__()
        self.loss_scale_value = loss_scale_value

    def get_loss_scale(self) -> float:
        """The first scale."""
        return self.loss_scale_value

    def construct(self, loss_scale: Any, overflow: Any) -> Any:
        """`overflow`."""
        return overflow


class DynamicLossScaleUpdateCell(FixedLossScaleUpdateCell):
    """Divides a scale by `scale_factor` on an overflow, and multiplies it after `scale_window` steps without one."""

    def __init__(self, loss_scale_value: float, scale_factor: float, scale_window: int) -> None:
        super().__init__(loss_scale_value)
        self.scale_factor, self.scale_window = scale_factor, scale_window
        self.good_steps = Parameter(Tensor(0, mp.int32))

    def construct(self, loss_scale: Any, overflow: Any) -> Any:
        """Write the new scale, and return `overflow`."""
        is_due = self.good_steps + 1 >= self.scale_window
        grown = mp.where(is_due, loss_scale * self.scale_factor, loss_scale)
        mp.assign(loss_scale, mp.where(overflow, mp.maximum(loss_scale / self.scale_factor, 1), grown))
        mp.assign(self.good_steps, mp.where(mp.logical_or(overflow, is_due), 0, self.good_steps + 1))
        return overflow


class TrainOneStepWithLossScaleCell(TrainOneStepCell):
    """A step with a scaled loss, which is skipped if a gradient is not finite.

    `scale_sense` is a tensor, or a cell that updates the scale.
    """

    def __init__(self, network: Cell, optimizer: Optimizer, scale_sense: Any) -> None:
        super().__init__(network, optimizer)
        self.loss_scaling_manager = scale_sense if isinstance(scale_sense, Cell) else None
        first = scale_sense.get_loss_scale() if self.loss_scaling_manager else scale_sense
        self.scale_sense = Parameter(Tensor(first, mp.float32).reshape(()), requires_grad=False)

    def set_sense_scale(self, sens: Any) -> None:
        """Write a new scale."""
        self.scale_sense.set_data(mp.reshape(sens, ()))

    def construct(self, *inputs: Any) -> Any:
        """The loss, whether the step was skipped, and the scale that it used."""
        scale = self.scale_sense.detach()
        loss, _, scaled = differentiate(self.network, inputs, [], self.weights, scale)
        overflow = ~reduce(mp.logical_and, [mp.isfinite(gradient).all() for gradient in scaled])
        if self.loss_scaling_manager:
            overflow = self.loss_scaling_manager(self.scale_sense, overflow)
        self.optimizer([gradient / scale for gradient in scaled], skip=overflow)
        return loss, overflow, scale
