"""A `torch.autograd.Function` as a `custom_vjp`. `torch.export` would drop its backward pass."""

from collections.abc import Callable
from typing import Any

import torch

from mpipar._base import dtypes
from mpipar._base.errors import GradientError
from mpipar._tensor.tensor import Tensor
from mpipar._transforms.custom_vjp import custom_vjp
from mpipar._transforms.gradients import no_grad


class _Context:
    """The `ctx` of a Function."""

    def __init__(self, needs_input_grad: tuple[bool, ...], **kept: Any) -> None:
        self.needs_input_grad, self.saved_tensors = needs_input_grad, ()
        self.non_differentiable: tuple[Any, ...] = ()
        vars(self).update(kept)

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self.non_differentiable = tensors

    def save_for_forward(self, *_: Any) -> None:
        """Only forward-mode derivatives would read them."""

    def set_materialize_grads(self, _: bool) -> None:
        """Zeros do as well as None."""

    def mark_dirty(self, *_: Any) -> None:
        raise GradientError("an autograd.Function that changes its inputs cannot be imported; let it return a copy")


def run_forward(cls: Any, needs_input_grad: tuple[bool, ...], /, *args: Any) -> tuple[Any, dict[str, Any]]:
    """The result of a Function, on PyTorch's tensors, and what it keeps for its backward pass."""
    context = _Context(needs_input_grad)
    with torch.no_grad():
        if cls.setup_context is torch.autograd.Function.setup_context:
            result = cls.forward(context, *args)
        else:
            cls.setup_context(context, args, result := cls.forward(*args))
    return result, vars(context)


def _run_backward(cls: Any, kept: dict[str, Any], /, *cotangents: Any) -> Any:
    backward = cls.vjp if cls.backward is torch.autograd.Function.backward else cls.backward
    gradients = backward(_Context(**kept), *cotangents)
    return gradients if isinstance(gradients, tuple) else (gradients,)


def with_backward(translated: Callable[..., Any], cls: Any, /, *args: Any) -> Any:
    """`cls.apply(*args)` on Tensors. `translated(function, args, kwargs)` calls PyTorch code on those."""
    needed = tuple(isinstance(x, Tensor) and x.requires_grad for x in args)
    constant: list[bool] = []

    def forward(*args: Any) -> tuple[Any, dict[str, Any]]:
        with no_grad():
            result, kept = translated(run_forward, (cls, needed, *args), {})
        constant[:] = (any(x is y for y in kept["non_differentiable"]) for x in _several(result))
        return result, kept

    def backward(kept: dict[str, Any], cotangents: Any) -> tuple[Any, ...]:
        gradients = translated(_run_backward, (cls, kept, *_several(cotangents)), {})
        return tuple(_summed_to(g, x.shape) if wanted else None for g, x, wanted in zip(gradients, args, needed))

    function = custom_vjp(lambda *args: forward(*args)[0])
    function.defvjp(forward, backward)
    result = function(*args)
    results = tuple(x.detach() if is_constant else x for x, is_constant in zip(_several(result), constant))
    return results if isinstance(result, tuple) else results[0]


def _several(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _summed_to(gradient: Tensor | None, shape: tuple[int, ...]) -> Tensor | None:
    """PyTorch lets a backward pass leave in the dims along which an input was broadcast."""
    if gradient is None or gradient.shape == shape or gradient.dtype not in dtypes.FLOATS:
        return gradient
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    return gradient.sum([dim for dim, size in enumerate(padded) if size == 1]).reshape(shape)
