"""Turns PyTorch's views and writes in place into steps that only make new tensors.

A write to a view is carried up to the tensor that owns the memory, and the other views of that are made again when
they are next read.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mpipar._ir.context import now
from mpipar._ops.shapes import broadcast_to
from mpipar._tensor.creation import arange
from mpipar._tensor.state import assign
from mpipar._tensor.tensor import Tensor, read
from mpipar._torch.program import Program, Slot, Step
from mpipar._transforms.gradients import with_rule

PutBack = Callable[[Tensor, Tensor], Tensor]
"""From a tensor and new values for a view of it, the new tensor."""


@dataclass(eq=False)
class Traced:
    """One tensor of the trace."""

    slot: Slot
    """Its value, as of `version`."""
    parent: "Traced | None" = None
    step: Step | None = None
    """Makes a view from its parent, the first operand."""
    put_back: PutBack | None = None
    is_detached: bool = False
    """Whether it shares its parent's memory but has a history of its own, as the result of `detach` has."""
    version: int = 0
    """How often the memory had been written when `slot` was made."""
    source: Slot | None = None
    """The input of the program to which writes go."""
    is_argument: bool = False
    """Whether that input is an argument of the call, and no state of a module."""
    views: list["Traced"] = field(default_factory=list)

    @property
    def owner(self) -> "Traced":
        """The tensor whose memory this one is a view of, or itself."""
        return self if self.parent is None else self.parent.owner


class Builder:
    """Collects steps. Each gets the `settings` that hold when it is added."""

    def __init__(self, inputs: int) -> None:
        self._inputs = inputs
        self._steps: list[Step] = []
        self.settings: dict[str, Any] = {}

    def add(self, function: Callable[..., Any], *operands: Slot, has_effect: bool = False, **settings: Any) -> Slot:
        """A new step."""
        self._steps.append(Step(function, operands, self.settings | settings, has_effect))
        return self._inputs + len(self._steps) - 1

    def program(self, outputs: Sequence[Traced]) -> Program:
        """All steps so far."""
        slots = [*map(self.read, outputs)]
        return Program(self._inputs, self._steps, slots)

    def view(
        self, function: Callable[..., Tensor], operands: Sequence[Traced], put_back: PutBack | None, is_detached: bool
    ) -> Traced:
        """A view of the first operand. Without `put_back`, a write finds its places by taking that view of indices."""
        slot, parent = self.add(function, *map(self.read, operands)), operands[0]
        is_detached = is_detached or self.settings.get("taping") is False
        parent.views.append(Traced(slot, parent, self._steps[-1], put_back, is_detached, parent.owner.version))
        return parent.views[-1]

    def read(self, x: Traced) -> Slot:
        """The present value."""
        if x.parent is not None and x.step is not None and x.version != x.owner.version:
            operands = self.read(x.parent), *x.step.operands[1:]
            value = self.add(x.step.function, *operands, **{"taping": now.taping} | x.step.settings)
            x.slot, x.version = self._unrecorded(x.slot, value) if x.is_detached else value, x.owner.version
        return x.slot

    def write(self, x: Traced, value: Slot) -> None:
        """Overwrite a tensor, and so all that share its memory."""
        is_recorded, detached = self.settings.get("taping") is not False, []
        while x.parent is not None and x.step is not None:
            if x.is_detached and is_recorded:  # the history of the write ends here
                is_recorded, detached = False, [(x, value)]
            put_back = x.put_back or functools.partial(_put_back_anywhere, x.step.function)
            others = () if x.put_back else x.step.operands[1:]
            x = x.parent
            value = self.add(put_back, self.read(x), value, *others)
        if not is_recorded:
            value = self._unrecorded(x.slot, value)
        if x.source is not None:
            value = self.add(functools.partial(_written, x.is_argument), x.source, value, has_effect=True)
        x.slot, x.version = value, x.version + 1
        for view, slot in detached:
            view.slot, view.version = slot, x.version

    def unshare(self, x: Traced) -> None:
        """Give a tensor memory of its own, as setting its `.data` does. Its views stay with the old memory."""
        old = replace(x, slot=self.read(x), source=None)
        for view in old.views:
            view.parent = old
        if x.parent is not None:
            x.parent.views[x.parent.views.index(x)] = old
        x.parent, x.step, x.is_detached, x.views = None, None, False, []

    def _unrecorded(self, old: Slot, new: Slot) -> Slot:
        return self.add(_keeping_gradient, old, new, taping=now.taping)


def _put_back_anywhere(view: Callable[..., Tensor], x: Tensor, new: Tensor, *others: Any) -> Tensor:
    places = view(arange(x.size).reshape(x.shape), *others, dtype=None)
    return x.ravel().at[places].set(broadcast_to(new, places.shape)).reshape(x.shape)


def _keeping_gradient(old: Tensor, new: Tensor) -> Tensor:
    """PyTorch does not record a write through `detach` or under `no_grad`, so gradients pass to the old tensor."""
    return with_rule(lambda _: new.detach(), lambda g, *_: [g], old)


def _written(is_argument: bool, target: Tensor, value: Tensor) -> Tensor:
    """Write to a tensor of the caller's, and give what stands for it from now on."""
    if target.requires_grad and target._value.owner is None:  # a computed one, as with ReLU(inplace=True)
        target._value = read(value)
        return value
    assign(target, value)
    if is_argument and value.requires_grad and not target.requires_grad:  # data, as with `x += self.positions`
        target._value = read(value)
    return +target if target.requires_grad else value
