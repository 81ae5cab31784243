"""A mixture of experts."""

import math
from collections.abc import Sequence
from fractions import Fraction
from numbers import Real
from typing import Any

from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError, ShapeError
from mpipar._ir.context import setting
from mpipar._ir.graph import Value
from mpipar._ops.activations import gelu, softmax
from mpipar._ops.autocast import lowered
from mpipar._ops.pointwise import exp
from mpipar._ops.reductions import logsumexp
from mpipar._ops.sorting import top_k
from mpipar._partition.experts import through_experts
from mpipar._partition.layouts import laid_out_like
from mpipar._primitives.grouped import grouped_dot
from mpipar._tensor.creation import arange
from mpipar._tensor.operands import Operand, as_integer, as_tensor, promoted
from mpipar._tensor.tensor import Tensor, read, wrap
from mpipar.nn import _initial
from mpipar.nn._module import Module, Parameter


class MoE(Module):
    """A mixture of experts: each token goes through the `top_k` feed-forward nets that `x @ router` scores highest.

    Expert i computes `gelu(x @ up[i]) @ down[i]`. A token's results are weighted by the softmax of the chosen scores
    or, with `top_k=1`, by the chosen one's share of the softmax of all. Place `up` and `down` as `Shard(0)` to lay the
    experts over a mesh axis; tokens then travel to them by all-to-all.

    Args:
        width: The size of a token's vector.
        hidden: The size of an expert's hidden layer.
        experts: Their number.
        top_k: How many of them each token uses.
        capacity: A capacity factor: an expert takes at most `ceil(capacity * tokens * top_k / experts)` of a call's
            tokens, and gives zeros for the rest. First choices go before second ones, and then earlier tokens before
            later ones. With None, no token is dropped.
        dtype: Of the parameters.
    """

    def __init__(
        self,
        width: int,
        hidden: int,
        experts: int,
        top_k: int,
        capacity: float | None = None,
        *,
        dtype: Any = None,
    ) -> None:
        sizes = {"width": width, "hidden": hidden, "experts": experts, "top_k": top_k}
        width, hidden, experts, top_k = (as_integer(size, name, least=1) for name, size in sizes.items())
        if top_k > experts:
            raise ArgumentError(f"a token cannot choose {top_k} of {experts} experts; use a top_k of at most {experts}")
        _capacity_factor(capacity)
        self.router = Parameter(_initial.uniform((width, experts), 1 / math.sqrt(width), dtype))
        self.up = Parameter(_initial.uniform((experts, width, hidden), 1 / math.sqrt(width), dtype))
        self.down = Parameter(_initial.uniform((experts, hidden, width), 1 / math.sqrt(hidden), dtype))
        self.top_k, self.capacity = top_k, capacity

    def forward(self, x: Operand, *, with_loss: bool = False) -> Any:
        """Apply the layer to the last dim of `x`. The result has the shape and the cuts of `x`.

        `with_loss` also gives the load-balancing loss: `experts` times the sum, over the experts, of each one's share
        of the choices times its mean probability. It is 1 if routing is even. Add about 0.01 of it to the model's loss.
        """
        x, (width, experts) = as_tensor(x), self.router.shape
        if x.shape[-1:] != (width,):
            raise ShapeError(f"this MoE takes tokens of shape [..., {width}], not {list(x.shape)}")
        count, factor = math.prod(x.shape[:-1]), _capacity_factor(self.capacity)
        tokens = x.reshape(count, width)
        with setting(autocast=None):  # rounded scores would tie, and then the first experts would win
            left, right = (wrap(v).astype(dtypes.computing(v.dtype)) for v in promoted(tokens, self.router))
            scores = left @ right
        best, choices = top_k(scores, self.top_k)
        gates = softmax(best) if self.top_k > 1 else exp(best - logsumexp(scores, 1, keepdims=True))
        rows, *weights = promoted(*lowered(tokens, self.up, self.down))
        capacity = None if factor is None else math.ceil(factor * count * self.top_k / experts)
        results = wrap(through_experts(rows, read(choices), weights, _feed_forward, capacity))
        mixed = (results * gates[:, :, None]).sum(1).astype(results.dtype)
        y = wrap(laid_out_like(read(mixed.reshape(x.shape)), read(x), "the result of experts"))
        return (y, _balance_loss(scores, choices)) if with_loss else y


def _feed_forward(rows: Value, sizes: Value, weights: Sequence[Value]) -> Value:
    up, down = weights
    return grouped_dot(read(gelu(wrap(grouped_dot(rows, up, sizes)))), down, sizes)


def _balance_loss(scores: Tensor, choices: Tensor) -> Tensor:
    tokens, experts = scores.shape
    chosen = (choices[:, :, None] == arange(experts)).sum((0, 1)).astype(scores.dtype)
    return (chosen * softmax(scores)).sum() * (experts / max(choices.size * tokens, 1))


def _capacity_factor(capacity: Any) -> Fraction | None:
    """As it is written: 1.1 times 10 tokens is 11, where floats would round it up to 12."""
    if capacity is None:
        return None
    if isinstance(capacity, bool) or not isinstance(capacity, Real) or not 0 < float(capacity) < math.inf:
        raise ArgumentError(f"capacity is None or a finite factor above 0, such as 1.25, not {capacity!r}")
    return Fraction(str(capacity))
