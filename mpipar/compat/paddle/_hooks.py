"""Functions that see, and may replace, the gradient that a backward pass gives a leaf."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import mpipar as mp
from mpipar.compat._foreign import refuse


class Handle:
    """One hook of one tensor."""

    def __init__(self, leaf: mp.Tensor, function: Callable[[Any], Any]) -> None:
        self._leaf, self._function = weakref.ref(leaf), function

    def remove(self) -> bool:
        """Take the hook off, and return whether it was still there."""
        was_there = self in _registry.handles
        _registry.handles = tuple(handle for handle in _registry.handles if handle is not self)
        return was_there


class _Registry(mp.nn.Module):
    """The hooks of all tensors. It is a Module so that `jit` traces again when they change."""

    handles: tuple[Handle, ...] = ()


_registry = _Registry()


def register(leaf: mp.Tensor, function: Callable[[Any], Any]) -> Handle:
    """Add a hook after those that `leaf` has."""
    if not leaf.requires_grad:
        raise mp.GradientError("a tensor with stop_gradient=True has no gradient for a hook; set that to False first")
    try:
        mp.assign(leaf, leaf)  # which only a leaf allows
    except mp.GradientError:
        refuse("register_hook on a computed tensor, only on a leaf")
    new = Handle(leaf, function)
    _registry.handles = (*(handle for handle in _registry.handles if handle._leaf() is not None), new)
    return new


@contextmanager
def applied() -> Iterator[None]:
    """Pass the gradients that arrive inside the block through the hooks, and only then add them."""
    hooks = [(leaf, handle._function) for handle in _registry.handles if (leaf := handle._leaf()) is not None]
    earlier = {leaf: leaf.grad for leaf, _ in hooks}
    for leaf in earlier:
        leaf.grad = None
    try:
        yield
        for leaf, function in hooks:
            if leaf.grad is not None and (new := function(leaf.grad)) is not None:
                leaf.grad = new
    finally:
        for leaf, gradient in earlier.items():
            if gradient is not None:
                leaf.grad = gradient if leaf.grad is None else gradient + leaf.grad
