"""Losses. A mean has one global denominator, however the batch is cut."""

from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError, DTypeError, ShapeError
from mpipar._tensor.creation import indices
from mpipar._tensor.operands import Operand, as_tensor
from mpipar._tensor.operator import operator
from mpipar._tensor.ops.activations import shifted
from mpipar._tensor.ops.indexing import checked, take
from mpipar._tensor.ops.pointwise import exp, log, where
from mpipar._tensor.ops.reductions import widened
from mpipar._tensor.ops.shapes import reshaped
from mpipar._tensor.tensor import Tensor, read, wrap


def reduced(losses: Tensor, reduction: str, weights: Tensor | None = None) -> Tensor:
    """The losses as they are, their sum, or their mean: that over the sum of `weights` if there are any."""
    if reduction not in ("mean", "sum", "none"):
        raise ArgumentError(f"there is no reduction {reduction!r}; use 'mean', 'sum' or 'none'")
    if reduction == "mean":
        return losses.mean() if weights is None else losses.sum() / weights.sum()
    return losses.sum() if reduction == "sum" else losses


@operator
def cross_entropy(
    logits: Operand, labels: Operand, weight: Operand = None, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """The negative log-probability of each label, with the classes last in `logits`. They may be cut.

    Args:
        logits: Scores of shape `labels.shape + (classes,)`.
        labels: Integers from 0 to `classes - 1`, or `ignore_index`.
        weight: A weight for each class. The mean is then divided by the sum of the labels' weights.
        ignore_index: A label that counts for nothing.
        reduction: `"mean"`, `"sum"` or `"none"`.
    """
    (logits, dtype), labels = widened(logits), as_tensor(labels)
    if labels.dtype not in dtypes.INTEGERS:
        raise DTypeError(f"labels must be integers, not {labels.dtype}; convert them with .astype(mp.int64)")
    if not logits.ndim or logits.shape[:-1] != labels.shape:
        raise ShapeError(
            f"logits {logits.shape} need labels of shape {logits.shape[:-1]}, classes last, not {labels.shape}"
        )
    counts = labels != ignore_index
    labels = checked(where(counts, labels, 0), logits.shape[-1], wraps=False)
    logits = shifted(logits, -1)
    classes = wrap(indices(logits.shape, read(logits).type.layout, logits.ndim - 1))
    is_label = classes == reshaped(labels, (*labels.shape, 1)).astype(classes.dtype)
    losses = log(exp(logits).sum(-1, keepdims=True)) - where(is_label, logits, 0).sum(-1, keepdims=True)
    losses, weights = reshaped(losses, labels.shape), counts.astype(logits.dtype)
    if weight is not None:
        weight = as_tensor(weight).astype(logits.dtype)
        if weight.shape != logits.shape[-1:]:
            raise ShapeError(f"weight needs one entry for each of the {logits.shape[-1]} classes, not {weight.shape}")
        weights = weights * take(weight, labels)
        losses = losses * weights
    return reduced(where(counts, losses, 0), reduction, weights).astype(dtype)
