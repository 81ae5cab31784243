"""Values: the nodes of the tape and of traced graphs."""

import itertools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from mpipar._graph.context import Scope
from mpipar._sharding.layout import TensorType

if TYPE_CHECKING:
    from mpipar._graph.engine import Engine
    from mpipar._graph.primitive import Op

next_serial = itertools.count().__next__


class Value:
    """A global tensor. It has this rank's block as `data` when computed eagerly, and none when traced.

    The attributes below are defaults, so that an eager call pays only for those that it sets.
    """

    op: "Op | None" = None
    """The call that made it, on `inputs`. Kept when tracing, and when a gradient may need it."""
    inputs: tuple["Value", ...] = ()
    trace: "Engine | None" = None
    digest = 0
    """A hash of its history. Ranks that disagree on it are not talking about the same tensor."""
    tracked = False
    """Whether a gradient can flow into it."""
    is_weight = False
    """Whether it depends only on parameters and constants."""
    is_constant = False
    transient = False
    """Whether the backward pass computes it again instead of keeping it."""
    owner: Callable[[], Any] | None = None
    """For a leaf, a weak reference to the Tensor whose `.grad` it feeds."""
    make: Callable[[TensorType], "Value"] | None = None
    """For a value that is made when first needed: computes it, under any layout."""
    settled: "np.ndarray | bool | None" = None
    """Set once a pending sum has been reduced, eagerly to the result, so that it is reduced only once."""
    address = 0
    """Where `data` starts, once a plan has read it."""
    is_private = False
    """Whether a plan allocated `data`, and so can tell from reference counts that nobody else sees it."""
    scope: Scope | None = None
    where = why = ""
    bucket: tuple[int, int] | None = None
    salt = 0

    def __init__(self, type: TensorType, data: np.ndarray | None = None) -> None:
        self.type = type
        self.data = data
        self.serial = next_serial()

    @property
    def shape(self) -> tuple[int, ...]:
        """The global shape."""
        return self.type.shape

    @property
    def dtype(self) -> np.dtype:
        """The element type."""
        return self.type.dtype


def ancestry(roots: Iterable[Value], follow: Callable[[Value], Iterable[Value]]) -> list[Value]:
    """`roots` and all that `follow` leads to from them, inputs before their users. No recursion."""
    seen = dict.fromkeys(roots)
    stack = list(seen)
    while stack:
        for value in follow(stack.pop()):
            if value not in seen:
                seen[value] = None
                stack.append(value)
    return sorted(seen, key=lambda value: value.serial)
