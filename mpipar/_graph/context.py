"""The settings under which primitives are being called right now."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from mpipar._sharding.grid import Grid

if TYPE_CHECKING:
    from mpipar._graph.engine import Engine


class Scope(NamedTuple):
    """The micro-batch that a node belongs to, which is all that a schedule knows about it."""

    call: int
    """A serial number taken when `microbatch` was called."""
    piece: int
    pieces: int
    schedule: str
    phase: str = "forward"
    """`forward`, `backward` for gradients of activations, or `weights` for those of parameters."""


class Context(threading.local):
    """Each thread has its own settings, which start as the defaults below."""

    engine: "Engine"
    taping = True
    """Whether calls on tracked values are recorded for differentiation."""
    recomputing = False
    """Whether all calls are recorded, tracked or not, so that they can be done again."""
    defers = False
    """Whether cotangents of weights are being made, whose sums stay pending even where that enlarges them."""
    scope: Scope | None = None
    stage: Grid | None = None
    """The ranks of the pipeline stage that is running."""
    where: str | None = None
    """The line to blame instead of the caller's: in the backward pass, that of the forward call."""
    bucket: int | None = None
    """Reshards made under one number are independent of each other, and may travel together."""
    salt = 0
    """Equal calls under different salts are not merged, so that a recomputation is really done again."""


now = Context()


@contextmanager
def setting(**values: Any) -> Iterator[None]:
    """Change fields of `now` for the length of a block."""
    before = {name: getattr(now, name) for name in values}
    vars(now).update(values)
    try:
        yield
    finally:
        vars(now).update(before)


def home_grid() -> Grid:
    """Where a tensor lives that nobody has placed."""
    return now.stage or now.engine.grid
