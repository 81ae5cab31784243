"""The operators of which layers and losses are made. Keyword-only parameters are attributes."""

from typing import Any

import mpipar as mp
from mpipar.compat._foreign import require
from mpipar.compat.mindspore._primitive import Primitive, primitive, primitives, register


@primitive
def Dropout(x: Any, *, keep_prob: float = 0.5, Seed0: int = 0, Seed1: int = 0) -> tuple[mp.Tensor, mp.Tensor]:
    """The result, and a mask of its shape."""
    factors = mp.dropout(mp.ones_like(x), 1 - keep_prob)
    return mp.multiply(x, factors), factors != 0


@register
class DropoutDoMask(Primitive):
    """Applies a mask of `DropoutGenMask`. Its strategy names only the tensor, and the mask is cut alike."""

    compute = staticmethod(lambda x, mask, keep_prob: mp.where(mask, x / keep_prob, 0).astype(x.dtype))

    def _completed(self, strategy: Any, inputs: tuple[Any, ...]) -> Any:
        return super()._completed([*strategy, strategy[0]], inputs)


@register
class BatchNorm(Primitive):
    """The normalised tensor, and then its four other inputs. In training it moves the last two by `momentum`."""

    _written = (1, 2, 3, 4)  # all stay in float32

    @staticmethod
    def compute(
        x: Any,
        scale: Any,
        shift: Any,
        mean: Any,
        variance: Any,
        *,
        is_training: bool = False,
        epsilon: float = 1e-5,
        momentum: float = 0.1,
        data_format: str = "NCHW",
    ) -> tuple[mp.Tensor, ...]:
        """The results."""
        require("data_format", data_format, "NCHW")
        statistics = {"running_mean": mean, "running_var": variance}
        result = mp.batch_norm(x, scale, shift, epsilon, **statistics, training=is_training, momentum=momentum)
        return result, scale, shift, mean, variance


@primitive
def LayerNorm(
    x: Any, gamma: Any, beta: Any, *, begin_norm_axis: int = 1, begin_params_axis: int = 1, epsilon: float = 1e-7
) -> tuple[mp.Tensor, ...]:
    """The normalised tensor, the mean and the variance."""
    if not gamma.shape == beta.shape == x.shape[begin_params_axis:]:
        raise mp.ShapeError(
            f"LayerNorm needs gamma and beta of shape {x.shape[begin_params_axis:]}, not {gamma.shape} and {beta.shape}"
        )
    axes = tuple(range(x.ndim))[begin_norm_axis:]
    wide = mp.astype(x, mp.float64 if x.dtype == mp.float64 else mp.float32)
    mean, variance = mp.mean(wide, axes, keepdims=True), mp.var(wide, axes, keepdims=True)
    result = (wide - mean) * mp.rsqrt(variance + epsilon) * gamma + beta
    return tuple(mp.astype(member, x.dtype) for member in (result, mean, variance))


def check_labels(labels: Any, *shapes: tuple[int, ...]) -> None:
    """Labels must have one of `shapes`. Broadcasting would compare each row with the labels of others."""
    if labels.shape not in shapes:
        raise mp.ShapeError(f"labels of shape {' or '.join(map(str, shapes))} are needed, not {labels.shape}")


@primitive
def SoftmaxCrossEntropyWithLogits(logits: Any, labels: Any) -> tuple[mp.Tensor, mp.Tensor]:
    """Each row's loss, and its gradient. That is `softmax - labels` whatever they sum to, and labels have none."""
    check_labels(labels, logits.shape)
    logarithms, labels = mp.log_softmax(logits.detach()), labels.detach()
    slopes = mp.exp(logarithms) - labels
    change = mp.where(mp.isfinite(logits), logits - logits.detach(), 0)  # zeros that carry the gradient
    return mp.sum(change * slopes - logarithms * labels, -1), slopes


@primitive
def SigmoidCrossEntropyWithLogits(logits: Any, labels: Any) -> mp.Tensor:
    """Each element's loss. Labels have no gradient."""
    check_labels(labels, logits.shape)
    return mp.binary_cross_entropy_with_logits(logits, labels.detach(), reduction="none")


@primitive
def RmsNorm(x: Any, gamma: Any, *, epsilon: float = 1e-6) -> tuple[mp.Tensor, mp.Tensor]:
    """The normalised tensor, and the reciprocal of the root mean square over the dims of `gamma`."""
    wide = mp.astype(x, mp.float64 if x.dtype == mp.float64 else mp.float32)
    scale = mp.rsqrt(mp.mean(wide * wide, range(-gamma.ndim, 0), keepdims=True) + epsilon)
    return (wide * scale * gamma).astype(x.dtype), scale


@primitive
def SparseSoftmaxCrossEntropyWithLogits(logits: Any, labels: Any, *, is_grad: bool = False) -> mp.Tensor:
    """The mean loss against a class for each row."""
    require("is_grad", is_grad, False)
    return mp.cross_entropy(logits, labels)


@primitive
def KLDivLoss(logarithms: Any, target: Any, *, reduction: str = "mean") -> mp.Tensor:
    """`target * (log(target) - logarithms)`, which is 0 where the target is."""
    require("reduction", reduction, "none", "mean", "sum", "batchmean")
    check_labels(target, logarithms.shape)
    losses = mp.where(target > 0, target * (mp.log(mp.where(target > 0, target, 1)) - logarithms), 0)
    if reduction == "batchmean":
        return losses.sum() / len(losses)
    return losses if reduction == "none" else getattr(losses, reduction)()


primitives(
    {
        "Softmax": lambda x, *, axis=-1: mp.softmax(x, axis),
        "LogSoftmax": lambda x, *, axis=-1: mp.log_softmax(x, axis),
        "L2Normalize": lambda x, *, axis=0, epsilon=1e-4: mp.l2_normalize(x, axis, epsilon),
        "L2Loss": lambda x: mp.sum(x * x) / 2,
        "DropoutGenMask": lambda shape, keep_prob, *, Seed0=0, Seed1=0: mp.random.uniform(shape) < keep_prob,
    }
)


@primitive
def UniformCandidateSampler(
    true_classes: Any,
    *,
    num_true: int,
    num_sampled: int,
    unique: bool,
    range_max: int,
    seed: int = 0,
    remove_accidental_hits: bool = False,
) -> tuple[mp.Tensor, ...]:
    """Random classes below `range_max`, and how often each true class and each of them is expected in a draw."""
    require("remove_accidental_hits", remove_accidental_hits, False)
    if true_classes.shape[1:] != (num_true,) or (unique and num_sampled > range_max):
        raise mp.ArgumentError(
            f"cannot draw {num_sampled} of {range_max} for classes {true_classes.shape}, {num_true=}"
        )
    if unique:
        drawn = mp.top_k(mp.random.uniform((range_max,)), num_sampled)[1]
        repeats = mp.log(mp.arange(num_sampled) / range_max)  # the chance that a try gives a class that was drawn
        tries = mp.sum(1 + mp.floor(mp.log1p(-mp.random.uniform((num_sampled,))) / repeats))
        expected: Any = 1 - (1 - 1 / range_max) ** tries
    else:
        drawn, expected = mp.random.integers((num_sampled,), range_max), num_sampled / range_max
    counts = (mp.ones_like(classes, mp.float32) * expected for classes in (true_classes, drawn))
    return drawn.astype(true_classes.dtype), *counts
