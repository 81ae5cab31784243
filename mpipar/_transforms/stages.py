"""Lends a call's tensors to a pipeline stage. They stay the same objects, so that writes reach the caller."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from mpipar._ir.context import setting
from mpipar._partition.calls import move
from mpipar._partition.layouts import sent_to_stage
from mpipar._sharding.grid import Grid, contains
from mpipar._tensor.state import relayout
from mpipar._tensor.tensor import Tensor, read
from mpipar._transforms.trees import substituted


@contextmanager
def lent_to(stage: Grid, arguments: Any) -> Iterator[None]:
    """The tensors among `arguments` lie on `stage` for the length of a block."""

    def lend(x: Any) -> Any:
        if isinstance(x, Tensor) and not contains(stage, x._value.type.layout.grid):
            loans.enter_context(_lent(x, stage))
        return x

    with ExitStack() as loans, substituted(arguments, lend):
        yield


@contextmanager
def _lent(x: Tensor, stage: Grid) -> Iterator[None]:
    own, gradient = read(x), x._grad
    with setting(taping=True):  # so that it requires a gradient if `own` does, under `no_grad` too
        x._value = sent = sent_to_stage(own, stage)
    sent.owner = own.owner
    try:
        yield
    finally:
        if x._value is sent:
            x._value = own
    # What the stage wrote travels back, but not after an error, which other ranks may not share.
    if x._value is own:
        if x._grad is not gradient:
            x.grad = x.grad
    elif x._value.tracked and x._value.owner is None:  # a write that has a gradient, as an imported module's may
        with setting(taping=True):
            x._value = move(x._value, own.type.layout, "written by a pipeline stage")
    else:
        relayout(x, own.type.layout)
        if x._is_parameter:
            x._value.role = own.role
