"""Losses. A mean has one global denominator, however the batch is cut."""

from collections.abc import Callable
from numbers import Real

from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError, DTypeError, ShapeError
from mpipar._ops.activations import shifted, softplus
from mpipar._ops.indexing import checked, take
from mpipar._ops.operator import operator
from mpipar._ops.pointwise import absolute, exp, log, where
from mpipar._ops.shapes import reshaped
from mpipar._ops.widening import widening
from mpipar._partition.layouts import indices
from mpipar._tensor.operands import Operand, as_tensor
from mpipar._tensor.tensor import Tensor, read, wrap


def _reduced(losses: Tensor, reduction: str, weights: Tensor | None = None) -> Tensor:
    """The losses as they are, their sum, or their mean: that over the sum of `weights` if there are any."""
    if reduction not in ("mean", "sum", "none"):
        raise ArgumentError(f"there is no reduction {reduction!r}; use 'mean', 'sum' or 'none'")
    if reduction == "mean":
        return losses.mean() if weights is None else losses.sum() / weights.sum()
    return losses.sum() if reduction == "sum" else losses


@operator
@widening(stays_wide=True, real=True)
def cross_entropy(
    logits: Operand,
    labels: Operand,
    weight: Operand = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    *,
    label_smoothing: float = 0.0,
) -> Tensor:
    """The negative log-probability of each label, with the classes last in `logits`. They may be cut.

    Args:
        logits: Scores of shape `labels.shape + (classes,)`.
        labels: Integers from 0 to `classes - 1`, or `ignore_index`.
        weight: A weight for each class. The mean is then divided by the sum of the labels' weights.
        ignore_index: A label that counts for nothing.
        reduction: `"mean"`, `"sum"` or `"none"`.
        label_smoothing: The share of each target, from 0 to 1, that is spread evenly over all the classes.
    """
    if not isinstance(label_smoothing, Real) or not 0 <= float(label_smoothing) <= 1:
        raise ArgumentError(f"label_smoothing is a number from 0 to 1, not {label_smoothing!r}")

    def losses(logits: Tensor, picked: Callable[[Tensor], Tensor], mass: Tensor | None) -> Tensor:
        logits = shifted(logits, -1)
        log_total = log(exp(logits).sum(-1, keepdims=True))
        return (log_total if mass is None else log_total * mass) - picked(logits)

    return _over_labels(losses, logits, labels, weight, ignore_index, reduction, float(label_smoothing))


@operator
@widening(stays_wide=True, real=True)
def nll_loss(
    log_probabilities: Operand,
    labels: Operand,
    weight: Operand = None,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """`cross_entropy` for scores that have been through `log_softmax` already."""
    return _over_labels(lambda x, picked, _: -picked(x), log_probabilities, labels, weight, ignore_index, reduction)


def _over_labels(
    loss: Callable[..., Tensor],
    logits: Tensor,
    labels: Operand,
    weight: Operand,
    ignore_index: int,
    reduction: str,
    smoothing: float = 0.0,
) -> Tensor:
    """Weigh and reduce `loss(logits, picked, mass)`.

    `picked(scores)` is each row's sum of its scores times its target, and `mass` the sum of that target, or None for 1.
    """
    labels = as_tensor(labels)
    if labels.dtype not in dtypes.INTEGERS:
        raise DTypeError(f"labels must be integers, not {labels.dtype}; convert them with .astype(mp.int64)")
    if not logits.ndim or logits.shape[:-1] != labels.shape:
        raise ShapeError(
            f"logits {logits.shape} need labels of shape {logits.shape[:-1]}, classes last, not {labels.shape}"
        )
    counts = labels != ignore_index
    labels = checked(where(counts, labels, 0), logits.shape[-1], wraps=False)
    classes = wrap(indices(logits.shape, read(logits), logits.ndim - 1))
    is_label = classes == reshaped(labels, (*labels.shape, 1)).astype(classes.dtype)
    weights = counts.astype(logits.dtype)
    if weight is not None:
        weight = as_tensor(weight).astype(logits.dtype)
        if weight.shape != logits.shape[-1:]:
            raise ShapeError(f"weight needs one entry for each of the {logits.shape[-1]} classes, not {weight.shape}")
        weights = weights * take(weight, labels)
    if smoothing:  # the weights are part of the target, so that cut classes need no further sum over ranks
        target = is_label.astype(logits.dtype) * (1 - smoothing) + smoothing / max(logits.shape[-1], 1)
        mass = None
        if weight is not None:
            target = target * weight
            mass = reshaped(weights, (*labels.shape, 1)) * (1 - smoothing) + weight.mean() * smoothing
        losses = reshaped(loss(logits, lambda scores: (scores * target).sum(-1, keepdims=True), mass), labels.shape)
    else:
        losses = loss(logits, lambda scores: where(is_label, scores, 0).sum(-1, keepdims=True), None)
        losses = reshaped(losses, labels.shape) if weight is None else reshaped(losses, labels.shape) * weights
    return _reduced(where(counts, losses, 0), reduction, weights)


def _check_targets(x: Tensor, y: Tensor) -> None:
    """Targets may broadcast to the predictions. The reverse, such as [n, 1] against [n], is nearly always a slip."""
    if y.ndim > x.ndim or any(b not in (1, a) for a, b in zip(x.shape[::-1], y.shape[::-1])):
        raise ShapeError(f"targets of shape {y.shape} do not fit predictions of shape {x.shape}; reshape one of them")


@operator
@widening(2, stays_wide=True, real=True)
def mse_loss(predictions: Operand, targets: Operand, reduction: str = "mean") -> Tensor:
    """The squared differences: their `"mean"`, their `"sum"`, or with `"none"` each of them."""
    _check_targets(predictions, targets)
    return _reduced((predictions - targets) ** 2, reduction)


@operator
@widening(2, stays_wide=True, real=True)
def l1_loss(predictions: Operand, targets: Operand, reduction: str = "mean") -> Tensor:
    """The absolute differences, reduced as in `mse_loss`."""
    _check_targets(predictions, targets)
    return _reduced(absolute(predictions - targets), reduction)


@operator
@widening(2, stays_wide=True, real=True)
def binary_cross_entropy_with_logits(
    logits: Operand, targets: Operand, weight: Operand = None, pos_weight: Operand = None, reduction: str = "mean"
) -> Tensor:
    """The cross entropy between `sigmoid(logits)` and targets from 0 to 1.

    Args:
        logits: The scores.
        targets: The probability of the positive class for each score.
        weight: Multiplies each loss. The mean is still over the number of losses.
        pos_weight: Multiplies the positive class's term.
        reduction: `"mean"`, `"sum"` or `"none"`.
    """
    _check_targets(logits, targets)
    positive = targets if pos_weight is None else targets * pos_weight
    losses = positive * softplus(-logits) + (1 - targets) * softplus(logits)
    return _reduced(losses if weight is None else losses * weight, reduction)
