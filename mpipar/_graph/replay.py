"""Running recorded nodes again: to recompute activations, and to differentiate a compiled function."""

import copy
from collections.abc import Sequence

from mpipar._graph.context import now, setting
from mpipar._graph.custom import pick
from mpipar._graph.primitive import emit
from mpipar._graph.value import Value, ancestry, next_serial


def replay(nodes: Sequence[Value], known: dict[Value, Value], as_recorded: bool = False) -> None:
    """Emit `nodes` again, on the values that `known` gives for their inputs, and add the results to it.

    With `as_recorded`, they keep their micro-batches, their salts and their places on or off the tape.
    """
    taping = now.taping
    for node in nodes:
        if node.op is not None and node not in known:
            taped = taping and node.tracked and not node.owner
            kept = {"scope": node.scope, "salt": node.salt, "taping": taped} if as_recorded else {}
            with setting(where=node.where, **kept):
                known[node] = emit(node.op, tuple([known.get(x, x) for x in node.inputs]), node.why)
            if as_recorded:
                known[node].transient = node.transient


def forget(results: Sequence[Value], since: int) -> list[Value]:
    """Stand-ins for `results` whose tape keeps no value made after the serial number `since`."""

    def is_inside(value: Value) -> bool:
        return value.serial > since and value.op is not None and value.op.primitive is not pick and not value.owner

    ghosts: dict[Value, Value] = {}
    for value in ancestry(results, lambda value: value.inputs if is_inside(value) else ()):
        if is_inside(value):
            ghost = ghosts[value] = copy.copy(value)
            ghost.inputs = tuple([ghosts.get(x, x) for x in value.inputs])
            if value not in results:
                ghost.transient, ghost.data, ghost.settled = True, None, None
    return [ghosts.get(value, value) for value in results]


class Recall:
    """Gives the backward pass the values that it needs, computing the transient ones again."""

    def __init__(self) -> None:
        self._again: dict[Value, Value] = {}
        self._salt = next_serial()

    def __call__(self, value: Value) -> Value:
        """`value`, or a new computation of it."""
        if not value.transient:
            return value
        if value not in self._again:
            lost = ancestry([value], lambda v: [x for x in v.inputs if x.transient and x not in self._again])
            with setting(salt=self._salt):
                replay(lost, self._again)
            for node in lost:
                self._again[node].why = node.why and f"{node.why}, again for the backward pass"
        return self._again[value]

    def release(self, value: Value) -> None:
        """The backward pass is past `value`."""
        self._again.pop(value, None)
