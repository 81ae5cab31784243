"""Rules for products, attention, convolutions, norms and the other layers, which stay whole."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mpipar._base import dtypes
from mpipar._ops import convolution, norms, pooling
from mpipar._ops.assembly import diff
from mpipar._ops.attention import attention
from mpipar._ops.autocast import lowered
from mpipar._ops.einsum import einsum, outer, tensordot
from mpipar._ops.indexing import take_along_axis
from mpipar._ops.products import grouped_matmul, matmul
from mpipar._ops.recurrent import recurrent
from mpipar._ops.resizing import interpolate
from mpipar._ops.shapes import broadcast_to, concatenate
from mpipar._tensor.state import assign_all
from mpipar._tensor.tensor import Tensor
from mpipar._torch.rules.reductions import vector_norm
from mpipar._torch.rules.shapes import along
from mpipar._torch.rules.table import rule, rules


@rule("linear")
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = tensordot(x, weight, ([-1], [-1]))
    return product if bias is None else product + lowered(product, bias)[1]


@rule("addmm addmv baddbmm")
def _add_product(start: Tensor, x: Tensor, y: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    product = matmul(x, y) if alpha == 1 else matmul(x, y) * alpha
    start = lowered(product, start)[1]
    return product if beta == 0 else product + (start if beta == 1 else start * beta)


@rule("einsum")
def _einsum(equation: str, tensors: list[Tensor], path: Any = None) -> Tensor:
    """PyTorch sums over the dims of an ellipsis that the result lacks."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if not arrow or "..." in output or "..." not in inputs:
        return einsum(equation, *tensors)
    result = einsum(f"{inputs}->...{output}", *tensors)
    return result.sum(range(result.ndim - len(output)))


@rule("scaled_dot_product_attention")
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    return attention(q, k, v, mask=attn_mask, causal=is_causal, scale=scale, dropout=dropout_p)


def _batched(function: Callable[..., Tensor], dims: int, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """PyTorch also takes one image without a batch dim, and a list of one number for all dims."""
    args = tuple(arg[0] if isinstance(arg, list) and len(arg) == 1 else arg for arg in args)
    return function(x, *args, **kwargs) if x.ndim == dims + 2 else function(x[None], *args, **kwargs)[0]


def _declare_sliding(dims: int) -> None:
    plain, transposed = getattr(convolution, f"conv{dims}d"), getattr(convolution, f"conv_transpose{dims}d")
    largest, mean = getattr(pooling, f"max_pool{dims}d"), getattr(pooling, f"avg_pool{dims}d")

    @rule(f"conv{dims}d")
    def _(x: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int) -> Tensor:
        return _batched(plain, dims, x, weight, bias, stride, padding, dilation, groups)

    @rule(f"conv_transpose{dims}d")
    def _(x: Any, w: Any, bias: Any, stride: Any, padding: Any, output_padding: Any, groups: int, dilation: Any) -> Any:
        return _batched(transposed, dims, x, w, bias, stride, padding, output_padding, groups, dilation)

    @rule(f"adaptive_avg_pool{dims}d")
    def _(x: Any, sizes: Any) -> Tensor:
        return _batched(getattr(pooling, f"adaptive_avg_pool{dims}d"), dims, x, sizes)

    @rule(f"max_pool{dims}d")
    def _(x: Any, size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> Tensor:
        return _batched(largest, dims, x, size, stride or size, padding, dilation, ceil_mode)

    @rule(f"avg_pool{dims}d")
    def _(
        x: Any,
        size: Any,
        stride: Any,
        padding: Any,
        ceil_mode: bool,
        count_include_pad: bool,
        divisor_override: Any = None,
    ) -> Tensor:
        options = {"ceil_mode": ceil_mode, "divisor_override": divisor_override}
        return _batched(mean, dims, x, size, stride or size, padding, count_include_pad, **options)


for _dims in 1, 2, 3:
    _declare_sliding(_dims)


@rule("convolution")
def _convolution(
    x: Any, w: Any, bias: Any, stride: Any, padding: Any, dilation: Any, transposed: bool, more: Any, groups: int
) -> Tensor:
    dims = w.ndim - 2
    function = getattr(convolution, f"conv{'_transpose' * transposed}{dims}d")
    return _batched(
        function, dims, x, w, bias, stride, padding, *(more, groups, dilation) if transposed else (dilation, groups)
    )


def _resizing(mode: str, antialias: bool = False) -> Callable[..., Tensor]:
    def resize(x: Tensor, size: Any, *rest: Any) -> Tensor:
        corners, factors = rest if len(rest) == 2 else (None, *rest)
        return interpolate(x, size, factors, mode, corners, antialias=antialias)

    return resize


def _recurrent(cell: str) -> Callable[..., Any]:
    return lambda x, state, *rest: recurrent(cell, x, state if cell == "lstm" else [state], *rest)


@rule("adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max_pool(x: Tensor, sizes: list[int]) -> list[Tensor]:
    """The maxima and their flat indices. Dims go from the last to the first, so that the first of equals wins.

    Window i of n covers from floor(i / n) to ceil((i + 1) / n) of a dim.
    """
    lead = x.ndim - len(sizes)
    places = broadcast_to(np.arange(np.prod(x.shape[lead:])).reshape(x.shape[lead:]), x.shape)
    for dim, n in reversed([*enumerate(sizes, lead)]):
        length, parts = x.shape[dim], []
        for i in range(n):
            window = along(x, dim, slice(i * length // n, -(-(i + 1) * length // n)))
            best = x[window].argmax(dim, keepdims=True)
            parts.append([take_along_axis(y[window], best, dim) for y in (x, places)])
        x, places = (concatenate(each, dim) for each in zip(*parts))
    return [x, places]


def _over_last(norm: Callable[..., Tensor], x: Tensor, shape: list[int], affine: list[Any], eps: float) -> Tensor:
    """The norms take their dims from the scale, and PyTorch's may have none."""
    if len(shape) == 1 or affine[0] is not None:
        return norm(x, *affine, eps=eps)
    return norm(x.flatten(-len(shape)), eps=eps).reshape(x.shape) + (0 if affine[-1] is None else affine[-1])


def _running_statistics(flag: str) -> Callable[[dict[str, Any]], tuple[str, ...]]:
    return lambda given: ("running_mean", "running_var") if given[flag] and given["running_mean"] is not None else ()


@rule("batch_norm", writes=_running_statistics("training"))
def _batch_norm(
    x: Tensor, scale: Any, shift: Any, mean: Any, variance: Any, training: bool, momentum: float, eps: float, _: bool
) -> Tensor:
    options = {"running_mean": mean, "running_var": variance, "training": training, "momentum": momentum}
    return norms.batch_norm(x, scale, shift, eps, **options)


@rule("instance_norm", writes=_running_statistics("use_input_stats"))
def _instance_norm(
    x: Tensor, scale: Any, shift: Any, mean: Any, variance: Any, is_own: bool, momentum: float, eps: float, _: bool
) -> Tensor:
    if not is_own:
        return _batch_norm(x, scale, shift, mean, variance, False, momentum, eps, _)
    if mean is not None:
        wide, axes = x.detach().astype(dtypes.computing(x.dtype)), range(2, x.ndim)
        pairs = (mean, wide.mean(axes)), (variance, wide.var(axes, ddof=1))
        assign_all([mean, variance], [old + (new.mean(0) - old) * momentum for old, new in pairs], "running statistics")
    return norms.group_norm(x, x.shape[1], scale, shift, eps)


@rule("rms_norm")
def _rms_norm(x: Tensor, shape: list[int], weight: Any = None, eps: float | None = None) -> Tensor:
    smallest = np.finfo(dtypes.computing(x.dtype)).eps
    return _over_last(norms.rms_norm, x, shape, [weight], float(smallest) if eps is None else eps)


@rule("_weight_norm")
def _weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Tensor:
    others = [at for at in range(direction.ndim) if at != dim]
    return direction * (length / vector_norm(direction, 2, others, True) if others else length / abs(direction))


@rule("_grouped_mm transformers::grouped_mm_fallback", applies=lambda given: given["offs"] is not None)
def _grouped(x: Tensor, weights: Tensor, offs: Tensor) -> Tensor:
    return grouped_matmul(x, weights, diff(offs, prepend=0))


rules(
    {
        "matmul mm bmm mv dot": matmul,
        "addbmm": lambda start, x, y, beta=1, alpha=1: _add_product(
            start, x.swapaxes(0, 1).flatten(1), y.flatten(0, 1), beta, alpha
        ),
        "outer": outer,
        "bilinear": lambda x, y, weight, bias=None: (
            einsum("...i,oij,...j->...o", x, weight, y) + (0 if bias is None else bias)
        ),
        "upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec": _resizing("nearest"),
        " ".join(f"_upsample_nearest_exact{dims}d.vec" for dims in (1, 2, 3)): _resizing("nearest-exact"),
        "upsample_linear1d.vec": _resizing("linear"),
        "upsample_bilinear2d.vec": _resizing("bilinear"),
        "upsample_trilinear3d.vec": _resizing("trilinear"),
        "upsample_bicubic2d.vec": _resizing("bicubic"),
        "_upsample_bilinear2d_aa.vec": _resizing("bilinear", antialias=True),
        "_upsample_bicubic2d_aa.vec": _resizing("bicubic", antialias=True),
        **{f"{cell}.input": _recurrent(cell) for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu")},
        "layer_norm": lambda x, shape, weight=None, bias=None, eps=1e-5: _over_last(
            norms.layer_norm, x, shape, [weight, bias], eps
        ),
        "group_norm": lambda x, groups, weight=None, bias=None, eps=1e-5: norms.group_norm(
            x, groups, weight, bias, eps
        ),
    }
)
