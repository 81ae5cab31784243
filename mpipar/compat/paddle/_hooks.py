"""Functions that see, and may replace, the gradient that a backward pass gives a leaf."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import mpipar as mp
from mpipar.compat._foreign import refuse

_hooked: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""The tensors that have hooks, by `id`."""


class Handle:
    """One hook of one tensor."""

    def __init__(self, leaf: Any, function: Callable[[Any], Any]) -> None:
        self._key, self.function = id(leaf), function

    def remove(self) -> bool:
        """Take the hook off, and return whether it was still there."""
        leaf = _hooked.get(self._key)
        if leaf is None or self not in leaf._gradient_hooks:
            return False
        leaf._gradient_hooks = tuple(hook for hook in leaf._gradient_hooks if hook is not self)
        if not leaf._gradient_hooks:
            del _hooked[self._key]
        return True


def register(leaf: Any, function: Callable[[Any], Any]) -> Handle:
    """Add a hook after those that `leaf` has."""
    if not leaf.requires_grad:
        raise mp.GradientError("a tensor with stop_gradient=True has no gradient for a hook; set that to False first")
    if not _is_leaf(leaf):
        refuse("register_hook on a computed tensor, only on a leaf")
    handle = Handle(leaf, function)
    leaf._gradient_hooks = (*(leaf._gradient_hooks if id(leaf) in _hooked else ()), handle)
    _hooked[id(leaf)] = leaf
    return handle


def _is_leaf(x: mp.Tensor) -> bool:
    """Only a leaf can be assigned to."""
    try:
        mp.assign(x, x)
    except mp.GradientError:
        return False
    return True


@contextmanager
def applied() -> Iterator[None]:
    """Pass the gradients that arrive inside the block through the hooks, and only then add them."""
    earlier = [(leaf, leaf.grad) for leaf in _hooked.values()]
    for leaf, _ in earlier:
        leaf.grad = None
    try:
        yield
        for leaf, _ in earlier:
            for hook in leaf._gradient_hooks if leaf.grad is not None else ():
                if (new := hook.function(leaf.grad)) is not None:
                    leaf.grad = new
    finally:
        for leaf, gradient in earlier:
            if gradient is not None:
                leaf.grad = gradient if leaf.grad is None else gradient + leaf.grad
