"""Rules for the operators that make tensors from nothing. Random ones draw from mpipar's stream."""

from collections.abc import Callable
from typing import Any

from mpipar._base import dtypes
from mpipar._ops import draws, sampling
from mpipar._ops.activations import dropout
from mpipar._ops.pointwise import where
from mpipar._ops.sorting import argsort
from mpipar._tensor.creation import arange, eye, full, full_like
from mpipar._tensor.tensor import Tensor, read, wrap
from mpipar._torch.kinds import Spec
from mpipar._torch.rules.table import rule, rules


def _uniform_like(x: Tensor, dtype: Any = None) -> Tensor:
    """From 0 to 1, cut as `x` is."""
    return wrap(draws.uniform(draws.next_key(), read(x), dtype or dtypes.float32))


def _normal_like(x: Tensor) -> Tensor:
    return wrap(draws.normal(draws.next_key(), read(x)))


def _filled(number: float) -> Callable[..., Tensor]:
    return lambda *_, like: full(like.shape, number, like.dtype)


@rule("arange")
def _arange(*bounds: Any, like: Spec, step: Any = 1) -> Tensor:
    start, step = bounds[0] if bounds[1:] else 0, bounds[2] if bounds[2:] else step
    places = arange(like.shape[0], dtype=dtypes.float64 if like.dtype in dtypes.FLOATS else dtypes.int64)
    return places if (start, step) == (0, 1) else places * step + start


@rule("linspace.default")
def _linspace(start: float, end: float, steps: int, like: Spec) -> Tensor:
    """The second half is counted from the end, which is so met exactly."""
    places, step = arange(steps, dtype=dtypes.float64), (end - start) / max(steps - 1, 1)
    return where(places < max(steps // 2, 1), start + places * step, end - (steps - 1 - places) * step)


@rule("uniform", options=("from", "to"))
def _uniform(x: Tensor, **bounds: float) -> Tensor:
    return _uniform_like(x, x.dtype) * (bounds["to"] - bounds["from"]) + bounds["from"]


rules(
    {
        "zeros new_zeros empty new_empty empty_strided new_empty_strided empty_permuted": _filled(0),
        "ones new_ones": _filled(1),
        "full new_full scalar_tensor": lambda *args, like: full(like.shape, args[-1], like.dtype),
        "zeros_like empty_like": lambda x, like: full_like(x, 0, like.dtype),
        "ones_like": lambda x, like: full_like(x, 1, like.dtype),
        "full_like": lambda x, number, like: full_like(x, number, like.dtype),
        "eye": lambda *_, like: eye(like.shape[0], like.shape[1], dtype=like.dtype),
        "dropout": dropout,
        "rand": lambda *_, like: sampling.uniform(like.shape, dtype=like.dtype),
        "randn": lambda *_, like: sampling.normal(like.shape, dtype=like.dtype),
        "randint.default": lambda high, _, like: sampling.integers(like.shape, high),
        "randint.low": lambda low, high, _, like: sampling.integers(like.shape, low, high),
        "randperm.default": lambda n, like: argsort(sampling.uniform(n, dtype=dtypes.float64)),
        "rand_like": lambda x, like: _uniform_like(x, like.dtype),
        "randn_like": lambda x, like: _normal_like(x),
        "normal.default": lambda x, mean=0, std=1: _normal_like(x) * std + mean,
        "normal.Tensor_Tensor": lambda mean, std: (_normal_like(mean + std) * std + mean).detach(),
        "exponential": lambda x, lambd=1: -(1 - _uniform_like(x)).log() / lambd,
        "bernoulli.default": lambda chance: _uniform_like(chance) < chance,
        "bernoulli.float bernoulli.p bernoulli.Tensor": lambda x, p=0.5: _uniform_like(x) < p,
    }
)
