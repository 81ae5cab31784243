"""Moves the calls of a loop's body that give the same on every turn to its start, where they run only once."""

from mpipar._compiler.packing import steady_packs
from mpipar._compiler.program import Call, Program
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
            each_turn.append(call)
    once += steady_packs(each_turn, steady)
    program.calls, program.prologue = once + each_turn, len(once)


def _is_pure(call: Call) -> bool:
    """Whether it involves no other rank and no Python, and cannot fail."""
    op = call.step.op
    is_plain = not op.may_fail and op.kind not in (Kind.CALLBACK, Kind.CONTROL)
    return call.bucket is None and (call.kind != "run" or is_plain)
