"""Rules for losses. PyTorch has the classes in dim 1, and numbers its reductions."""

from typing import Any

from mpipar._base import dtypes
from mpipar._ops import losses
from mpipar._ops.activations import log_softmax
from mpipar._ops.pointwise import log, log1p, maximum, where
from mpipar._ops.shapes import moveaxis
from mpipar._tensor.tensor import Tensor
from mpipar._torch.rules.table import rule, rules
from mpipar._transforms.gradients import with_rule

_REDUCTIONS = "none", "mean", "sum"


def _reduced(each: Tensor, reduction: int) -> Tensor:
    return each.mean() if reduction == 1 else each.sum() if reduction == 2 else each


def _classes_last(x: Tensor) -> Tensor:
    return moveaxis(x, 1, -1) if x.ndim > 2 else x


@rule("cross_entropy_loss")
def _cross_entropy(
    scores: Tensor, target: Tensor, weight: Any, reduction: int, ignore_index: int, label_smoothing: float
) -> Tensor:
    scores = _classes_last(scores)
    if target.dtype not in dtypes.FLOATS:
        options = weight, ignore_index, _REDUCTIONS[reduction]
        return losses.cross_entropy(
            scores, target.reshape(scores.shape[:-1]), *options, label_smoothing=label_smoothing
        )
    chances = _classes_last(target) * (1 - label_smoothing) + label_smoothing / scores.shape[-1]
    terms = log_softmax(scores.astype(dtypes.computing(scores.dtype))) * (
        chances if weight is None else chances * weight
    )
    return _reduced(-terms.sum(-1), reduction)


@rule("nll_loss nll_loss_nd nll_loss2d")
def _negative_log_likelihood(scores: Tensor, target: Tensor, weight: Any, reduction: int, ignore_index: int) -> Tensor:
    return losses.nll_loss(_classes_last(scores), target, weight, ignore_index, _REDUCTIONS[reduction])


@rule("binary_cross_entropy")
def _binary_cross_entropy(chance: Tensor, target: Tensor, weight: Any, reduction: int) -> Tensor:
    """As in PyTorch, the logarithms stop at -100 and the gradient's denominator at 1e-12."""

    def logarithms(x: Tensor) -> tuple[Tensor, Tensor]:
        return maximum(log(x), -100), maximum(log1p(-x), -100)

    def compute(x: Tensor, y: Tensor) -> Tensor:
        yes, no = logarithms(x)
        return -y * yes - (1 - y) * no

    def gradients(g: Tensor, _: Tensor, x: Tensor, y: Tensor) -> list[Tensor]:
        yes, no = logarithms(x)
        return [g * (x - y) / maximum(x * (1 - x), 1e-12), g * (no - yes)]

    each = with_rule(compute, gradients, chance, target)
    return _reduced(each if weight is None else each * weight, reduction)


def _huber(x: Tensor, y: Tensor, knee: float) -> Tensor:
    size = abs(x - y)
    return where(size < knee, size * size / 2, knee * (size - knee / 2))


rules(
    {
        "mse_loss": lambda x, y, reduction: losses.mse_loss(x, y, _REDUCTIONS[reduction]),
        "l1_loss": lambda x, y, reduction: losses.l1_loss(x, y, _REDUCTIONS[reduction]),
        "huber_loss": lambda x, y, reduction, delta: _reduced(_huber(x, y, delta), reduction),
        "smooth_l1_loss": lambda x, y, reduction, beta: _reduced(
            _huber(x, y, beta) / beta if beta else abs(x - y), reduction
        ),
        "binary_cross_entropy_with_logits": lambda x, y, weight, pos_weight, reduction: (
            losses.binary_cross_entropy_with_logits(x, y, weight, pos_weight, _REDUCTIONS[reduction])
        ),
    }
)
