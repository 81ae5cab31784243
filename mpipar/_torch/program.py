"""A translated graph: calls of mpipar's operators, which change no tensor but the program's inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mpipar._ir.context import setting

Slot = int
"""Numbers the inputs of a program, and then the results of its steps."""


@dataclass
class Step:
    """`function(*operands)`, under settings of `now`."""

    function: Callable[..., Any]
    operands: Sequence[Slot]
    settings: dict[str, Any]
    has_effect: bool = False


class Program:
    """Runs the steps that matter to the outputs or have an effect, and drops each result after its last use."""

    def __init__(self, inputs: int, steps: Sequence[Step], outputs: Sequence[Slot]) -> None:
        self._outputs, needed = outputs, set(outputs)
        self._steps: list[tuple[Slot, Step, set[Slot]]] = []
        for slot, step in reversed([*enumerate(steps, inputs)]):
            if slot in needed or step.has_effect:
                self._steps.append((slot, step, {slot, *step.operands} - needed))
                needed.update(step.operands)
        self._steps.reverse()

    def __call__(self, *inputs: Any) -> list[Any]:
        """The outputs."""
        values = dict(enumerate(inputs))
        for slot, step, last_uses in self._steps:
            with setting(**step.settings):
                values[slot] = step.function(*map(values.__getitem__, step.operands))
            for used in last_uses:
                del values[used]
        return [values[slot] for slot in self._outputs]
