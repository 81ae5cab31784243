"""Losses as layers."""

from typing import Any

import mpipar as mp
from mpipar.compat._foreign import require
from mpipar.compat.mindspore import ops
from mpipar.compat.mindspore._cell import Cell
from mpipar.compat.mindspore._network_operators import check_labels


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
        self.one_hot = ops.OneHot()

    def construct(self, logits: Any, labels: Any) -> Any:
        """The loss."""
        if self.sparse:
            check_labels(labels, logits.shape[:-1])
            mp.take(mp.arange(logits.shape[-1]), labels)  # raises for a class that is not there
            labels = self.one_hot(labels, logits.shape[-1], 1, 0).astype(logits.dtype)
        return self.get_loss(self.softmax_cross_entropy(logits, labels)[0])


class CrossEntropyLoss(LossBase):
    """Cross entropy against classes, or against their probabilities. They lie along dim 1 of the logits."""

    def __init__(self, weight: Any = None, ignore_index: int = -100, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.weight, self.ignore_index = weight, ignore_index

    def construct(self, logits: Any, labels: Any) -> Any:
        """The loss."""
        check_labels(labels, logits.shape[:1] + logits.shape[2:], logits.shape)
        if labels.ndim == logits.ndim:
            terms = mp.moveaxis(mp.log_softmax(logits, 1) * labels, 1, -1)
            return self.get_loss(-mp.sum(terms if self.weight is None else terms * self.weight, -1))
        return mp.cross_entropy(mp.moveaxis(logits, 1, -1), labels, self.weight, self.ignore_index, self.reduction)
