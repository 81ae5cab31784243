"""Runs a plan's loops and branches, by giving their bodies the storages of each turn."""

import itertools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from mpipar._backends.interface import Backend, Storage, Walk
from mpipar._compiler.program import ARENA, Call, aligned
from mpipar._primitives import control
from mpipar._runtime.mirror import storage_of_view

RunBody = Callable[[int, list[Storage], list[Walk], Iterable[int]], None]
"""`(which body, the carries of turn 0, where its inputs and then its outputs lie, turns)`."""


def run_control(
    backend: Backend, call: Call, storages: Sequence[Storage], run_body: RunBody, has_failed: Callable[[], bool]
) -> None:
    """Carry out a call of `scan`, `while` or `cond`. `has_failed` ends a while loop whose data has become garbage."""
    op = call.step.op
    inputs, outputs = ([storage_of_view(view, storages) for view in side] for side in (call.inputs, call.outputs))
    if op.primitive is control.cond:
        run_body(not _is_true(backend, inputs[0]), [], [*map(Walk.still, inputs[1:] + outputs)], range(1))
        return
    count, length = op.params["carries"], op.params.get("length", 1)
    carries, spares = inputs[:count], _spare_carries(call, outputs[:count], storages)
    even, odd = (outputs[:count], spares) if length % 2 else (spares, outputs[:count])  # the last turn gives results
    read, written = ([Walk(a, b) for a, b in zip(*sides)] for sides in ((odd, even), (even, odd)))
    if op.primitive is control.scan:
        sequences = count + op.params["sequences"]
        given, stacked = (
            [_entries(x, length, op.params["reverse"]) for x in side]
            for side in (inputs[count:sequences], outputs[count:])
        )
        run_body(0, carries, [*read, *given, *map(Walk.still, inputs[sequences:]), *written, *stacked], range(length))
        return
    latest = list(carries)

    def turns() -> Iterable[int]:
        for turn in itertools.count():
            if has_failed() or not _is_true(backend, latest[-1]):
                return
            yield turn
            latest[:] = odd if turn % 2 else even

    run_body(0, carries, [*read, *map(Walk.still, inputs[count:]), *written], turns())
    for result, carry in zip(outputs, latest):
        if carry is not result:
            backend.copy(result, carry)


def _spare_carries(call: Call, results: Sequence[Storage], storages: Sequence[Storage]) -> list[Storage]:
    """The second place of each carry: in the call's scratch, or the result itself if the body works in place."""
    assert call.scratch is not None
    spares, offset = list(results), call.scratch.offset
    for at, result in enumerate(results):
        if at not in call.bodies[0].carried_in_place:
            spares[at] = storages[ARENA].part(offset, result.nbytes)
            offset += aligned(result.nbytes)
    return spares


def _entries(sequence: Storage, length: int, reverse: bool) -> Walk:
    size = sequence.nbytes // length
    first = sequence.part(size * (length - 1) if reverse else 0, size)
    return Walk(first, first, -size if reverse else size)


def _is_true(backend: Backend, condition: Storage) -> bool:
    flag = np.empty(1, np.bool_)
    backend.copy(flag, condition)
    return bool(flag[0])
