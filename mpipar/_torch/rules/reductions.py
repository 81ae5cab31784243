"""Rules for reductions, scans and sorting, and for the assertions in a trace."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError
from mpipar._ir.context import now
from mpipar._ops import activations, assembly, sorting
from mpipar._ops import reductions as r
from mpipar._ops.cumulative import cumprod, running
from mpipar._ops.indexing import take, take_along_axis
from mpipar._ops.lengths import norm
from mpipar._ops.pointwise import maximum, minimum, where
from mpipar._tensor.operands import as_tensor
from mpipar._tensor.tensor import Tensor
from mpipar._torch.rules.shapes import along
from mpipar._torch.rules.table import rule, rules
from mpipar._transforms.gradients import with_rule
from mpipar._transforms.local_map import local_map


def _axes(x: Tensor, dim: Any) -> Any:
    """PyTorch takes an empty list for all dims, and dim 0 of a scalar."""
    return None if dim == [] or not x.ndim else dim


def _cast(x: Tensor, dtype: Any) -> Tensor:
    return x if dtype is None else x.astype(dtype)


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduce(x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
        return function(_cast(x, dtype), _axes(x, dim), keepdims=keepdim)

    return reduce


def _with_place(find: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
    """The extreme and its index. Only that one element gets a gradient, where `amax` shares it among ties."""

    def reduce(x: Tensor, dim: int, keepdim: bool = False) -> list[Tensor]:
        index = find(x, dim, keepdims=True)
        return [y if keepdim else y.squeeze(dim) for y in (take_along_axis(x, index, dim), index)]

    return reduce


def _spread(*functions: Callable[..., Tensor]) -> Callable[..., Any]:
    """`var` or `std`, perhaps with the mean. Their older overloads have `unbiased` for `correction`."""

    def reduce(x: Tensor, dim: Any = None, unbiased: bool = True, correction: Any = None, keepdim: bool = False) -> Any:
        axes, ddof = _axes(x, dim), int(unbiased) if correction is None else correction
        spread = functions[0](x, axes, ddof=ddof, keepdims=keepdim)
        return (spread, functions[1](x, axes, keepdims=keepdim)) if functions[1:] else spread

    return reduce


@rule("linalg_vector_norm")
def vector_norm(x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    """The norm of all the elements along any number of dims."""
    x, axes = _cast(x, dtype), _axes(x, dim)
    dims = [*range(x.ndim)] if axes is None else [at % x.ndim for at in np.atleast_1d(axes).tolist()]
    x = x.astype(dtypes.computing(x.dtype))
    if ord == 2:
        return r.root((x * x).sum(dims, keepdims=keepdim))
    if math.isinf(ord):  # in one step, so that all ties share the gradient equally
        return (r.max if ord > 0 else r.min)(abs(x), dims, keepdims=keepdim)
    result = x if dims else abs(x)
    for step, at in enumerate(dims):  # the counts of nonzeros are added up
        result = norm(result, 1 if step and not ord else ord, at, keepdims=True)
    return result if keepdim else result.squeeze(dims)


@rule("sort")
def _sort(x: Tensor, *_: Any, dim: int = -1, descending: bool = False) -> list[Tensor]:
    order = sorting.argsort(x, dim, descending=descending)
    return [take_along_axis(x, order, dim), order]


@rule("kthvalue")
def _kth(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> list[Tensor]:
    return [y[along(x, dim, slice(k - 1, k) if keepdim else k - 1)] for y in _sort(x, dim=dim)]


@rule("median.dim")
def _median(x: Tensor, dim: int, keepdim: bool = False) -> list[Tensor]:
    """The lower of two middle entries, or the first NaN."""

    def find(x: Tensor, dim: int, keepdims: bool) -> Tensor:
        middle = _kth(x.detach(), (x.shape[dim] + 1) // 2, dim, True)[1]
        return where((x != x).any(dim, keepdims=True), r.argmax(x != x, dim, keepdims=True), middle)

    return _with_place(find)(x, dim, keepdim)


@rule("median.default")
def _median_of_all(x: Tensor) -> Tensor:
    """Equal entries share the gradient."""
    middle = _median(x.detach().ravel(), 0)[0]
    ties = (x == middle) | (x != x)
    return with_rule(lambda *_: middle, lambda g, _, x, ties: [where(ties, g / ties.sum(), 0), None], x, ties)


def _running(combine: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., list[Tensor]]:
    """The extreme so far, and the last index at which it stood."""

    def scan(x: Tensor, dim: int) -> list[Tensor]:
        best = x.detach()
        for step in range(max(x.shape[dim] - 1, 0).bit_length()):
            best = combine(best, take(best, np.maximum(np.arange(x.shape[dim]) - 2**step, 0), dim))
        places = assembly.positions(x, dim % x.ndim).astype(dtypes.int64)
        index = running(maximum, where((x == best) | (x != x), places, 0), dim % x.ndim)
        return [take_along_axis(x, index, dim), index]

    return scan


@rule("cdist _cdist_forward")
def _distances(x: Tensor, y: Tensor, p: float = 2, compute_mode: int | None = None) -> Tensor:
    """Between all pairs of rows. As in PyTorch, many Euclidean ones come from a product, which takes less memory."""
    is_many = max(x.shape[-2], y.shape[-2]) > 25
    if p != 2 or compute_mode == 2 or not (compute_mode == 1 or is_many):
        return vector_norm(x[..., :, None, :] - y[..., None, :, :], p, -1)
    squares = (x * x).sum(-1)[..., :, None] + (y * y).sum(-1)[..., None, :] - 2 * (x @ y.swapaxes(-1, -2))
    return r.root(maximum(squares, 0))


@rule("searchsorted.Tensor", applies=lambda given: given["sorter"] is None)
def _search(ordered: Tensor, x: Tensor, out_int32: bool = False, right: bool = False, side: Any = None) -> Tensor:
    ordered = ordered[..., None, :] if ordered.ndim > 1 else ordered
    return (~(ordered > x[..., None]) if right or side == "right" else ~(ordered >= x[..., None])).sum(-1)


@rule("histc", applies=lambda given: given["min"] < given["max"])
def _histogram(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    x = x.detach().ravel()
    place = where(x == max, bins - 1, (x - min) * bins // (max - min))
    return (place[:, None] == np.arange(bins)).sum(0)


@rule("_assert_async _assert_scalar", is_check=True)
def _check(holds: Any, message: str = "an assertion of the imported module does not hold") -> Tensor:
    def raise_unless(block: np.ndarray) -> np.ndarray:
        if not block:
            raise ArgumentError(f"{message} (at {where})")
        return block

    holds, where = r.all(as_tensor(holds)), now.where
    return local_map(raise_unless, [{}], {}, ())(holds)


rules(
    {
        "sum": _reduction(r.sum),
        "mean": _reduction(r.mean),
        "prod": _reduction(r.prod),
        "amax max.default": _reduction(r.max),
        "amin min.default": _reduction(r.min),
        "any": _reduction(r.any),
        "all": _reduction(r.all),
        "argmax": _reduction(r.argmax),
        "argmin": _reduction(r.argmin),
        "logsumexp": _reduction(r.logsumexp),
        "max.dim": _with_place(r.argmax),
        "min.dim": _with_place(r.argmin),
        "var.correction var.dim": _spread(r.var),
        "std.correction std.dim": _spread(r.std),
        "var_mean.correction var_mean.dim": _spread(r.var, r.mean),
        "std_mean.correction std_mean.dim": _spread(r.std, r.mean),
        "norm.Scalar": lambda x, p=2: vector_norm(x, p),
        "norm.ScalarOpt_dim": lambda x, p, dim, keepdim=False: vector_norm(x, 2 if p is None else p, dim, keepdim),
        "softmax": lambda x, dim, dtype=None: activations.softmax(_cast(x, dtype), _axes(x, dim)),
        "log_softmax": lambda x, dim, dtype=None: activations.log_softmax(_cast(x, dtype), _axes(x, dim)),
        "_softmax": lambda x, dim, _: activations.softmax(x, dim),
        "_log_softmax": lambda x, dim, _: activations.log_softmax(x, dim),
        "cumsum": lambda x, dim, dtype=None: r.cumsum(_cast(x, dtype), dim),
        "cumprod": lambda x, dim, *, like: cumprod(x.astype(like.dtype), dim),
        "cummax": _running(maximum),
        "cummin": _running(minimum),
        "diff": lambda x, n=1, dim=-1, prepend=None, append=None: assembly.diff(x, n, dim, prepend, append),
        "argsort": lambda x, *_, dim=-1, descending=False: sorting.argsort(x, dim, descending=descending),
        "topk": lambda x, k, dim=-1, largest=True: sorting.top_k(x, k, dim, largest=largest),
        "bucketize.Tensor": lambda x, ordered, out_int32=False, right=False: _search(ordered, x, right=right),
        "_assert_tensor_metadata": lambda x, size=None, stride=None, dtype=None: None,
    }
)
