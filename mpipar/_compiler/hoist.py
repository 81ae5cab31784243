"""Moves the calls of a loop's body that give the same on every turn to its start, where they run only once."""

from collections.abc import Container

from mpipar._base import dtypes
from mpipar._compiler.program import Buffer, Call, Program, new_view
from mpipar._ir.primitive import Kind


def hoist(program: Program, first_constant: int) -> None:
    """Make the prologue of a body whose inputs from `first_constant` on do not change. Buffers are not yet placed."""
    constants = program.inputs[first_constant:] + [view for view, _ in program.constants]
    steady, results = {view.buffer for view in constants}, {view.buffer for view in program.outputs}
    once: list[Call] = []
    each_turn: list[Call] = []
    for call in program.calls:
        written = {view.buffer for view in call.outputs}
        if _is_pure(call) and all(x.buffer in steady for x in call.inputs) and results.isdisjoint(written):
            steady |= written
            once.append(call)
        else:
            once += _packs(call, steady)
            each_turn.append(call)
    program.calls, program.prologue = once + each_turn, len(once)


def _packs(call: Call, steady: Container[Buffer]) -> list[Call]:
    """The call that packs a steady input of `call`, if its kernel would otherwise do so on each turn."""
    found = call.step.pattern.packing(call) if call.kind == "run" and call.step.pattern else None
    if found is None or found[0].buffer not in steady:
        return []
    packed = new_view((found[1],), dtypes.uint8)
    call.scratch = packed.buffer
    return [Call("pack", call.step, [found[0]], [packed], reader=call)]


def _is_pure(call: Call) -> bool:
    """Whether it involves no other rank and no Python, and cannot fail."""
    op = call.step.op
    is_plain = not op.may_fail and op.kind not in (Kind.CALLBACK, Kind.CONTROL)
    return call.bucket is None and (call.kind != "run" or is_plain)
