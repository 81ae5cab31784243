"""Runs a plan's loops and branches, by giving their bodies the storages of each turn."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from mpipar._backends.interface import Backend, Storage
from mpipar._compiler.program import ARENA, Call, aligned
from mpipar._primitives import control
from mpipar._runtime.mirror import storage_of_view

RunBody = Callable[[int, list[Storage], list[Storage], int], None]
"""`(which body, inputs, outputs, turn)`."""


def run_control(
    backend: Backend, call: Call, storages: Sequence[Storage], run_body: RunBody, has_failed: Callable[[], bool]
) -> None:
    """Carry out a call of `scan`, `while` or `cond`. `has_failed` ends a while loop whose data has become garbage."""
    op = call.step.op
    inputs, outputs = ([storage_of_view(view, storages) for view in side] for side in (call.inputs, call.outputs))
    if op.primitive is control.cond:
        run_body(not _is_true(backend, inputs[0]), inputs[1:], outputs, 0)
        return
    count = op.params["carries"]
    carries, buffers = inputs[:count], (outputs[:count], _spare_carries(call, outputs[:count], storages))
    if op.primitive is control.scan:
        length, sequences = op.params["length"], count + op.params["sequences"]
        for turn in range(length):
            step = length - 1 - turn if op.params["reverse"] else turn
            given, stacked = (_entries(side, step, length) for side in (inputs[count:sequences], outputs[count:]))
            written = buffers[(length - 1 - turn) % 2]  # so that the last turn writes the results
            run_body(0, carries + given + inputs[sequences:], written + stacked, turn)
            carries = written
        return
    turn = 0
    while not has_failed() and _is_true(backend, carries[-1]):
        run_body(0, carries + inputs[count:], buffers[turn % 2], turn)
        carries, turn = buffers[turn % 2], turn + 1
    for result, carry in zip(outputs, carries):
        if carry is not result:
            backend.copy(result, carry)


def _spare_carries(call: Call, carries: Sequence[Storage], storages: Sequence[Storage]) -> list[Storage]:
    assert call.scratch is not None
    offsets = itertools.accumulate((aligned(carry.nbytes) for carry in carries), initial=call.scratch.offset)
    return [storages[ARENA].part(offset, carry.nbytes) for offset, carry in zip(offsets, carries)]


def _entries(sequences: Sequence[Storage], step: int, length: int) -> list[Storage]:
    return [x.part(step * (size := x.nbytes // length), size) for x in sequences]


def _is_true(backend: Backend, condition: Storage) -> bool:
    flag = np.empty(1, np.bool_)
    backend.copy(flag, condition)
    return bool(flag[0])
