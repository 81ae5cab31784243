"""Places buffers: state is overwritten where it lies, and temporaries share one arena by their lifetimes."""

from bisect import insort
from collections import defaultdict

from mpipar._compiler.fuse import reduces_across_rows
from mpipar._compiler.program import ARENA, Buffer, Call, Program, View, aligned

_COPIED_RESULT_BYTES = 1 << 14
"""Smaller results are computed in the arena and copied out, which is quicker than binding a new array."""


def plan_memory(program: Program, is_body: bool, carries: int = 0) -> None:
    """Give every buffer of `program` a slot and an offset. Each output of a body has a slot of its own."""
    outside = program.inputs + [view for view, _ in program.constants]
    outside += [
        view
        for index, view in enumerate(program.outputs)
        if index not in program.donated and (is_body or view.buffer.nbytes > _COPIED_RESULT_BYTES)
    ]
    for slot, view in enumerate(outside, ARENA + 1):
        view.buffer.slot = slot
    program.slots = 1 + len(outside)
    _drop_spare_carries(program)
    _donate(program)
    _carry_in_place(program, carries)
    _start_in_results(program)
    _fill_arena(program)


def _lifetimes(program: Program) -> tuple[dict[Buffer, int], dict[Buffer, int]]:
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for index, call in enumerate(program.calls):
        for buffer in call.buffers():
            first.setdefault(buffer, index)
            last[buffer] = index
    for buffer, born in first.items():
        if born < program.prologue <= last[buffer]:  # the next turn needs it again
            last[buffer] = len(program.calls)
    return first, last


def _can_overwrite(call: Call, old: Buffer, new: View) -> bool:
    """Whether the call reads each element of `old` just before it writes the same element of `new`, and no more."""
    positions = [position for position, view in enumerate(call.inputs) if view.buffer is old]
    if not positions or old.nbytes != new.buffer.nbytes or not all(at in call.overwritable for at in positions):
        return False
    node = next(node for node, view in zip(call.step.outputs, call.outputs) if view.buffer is new.buffer)
    if call.step.domain is not None and (reduces_across_rows(node) or node.shape != call.step.domain.shape):
        return False
    walk = new.dtype.itemsize, 0, new.broadcast_strides(len(new.shape))
    reads = [view for view in call.inputs if view.buffer is old]
    return all((view.dtype.itemsize, view.offset, view.broadcast_strides(len(new.shape))) == walk for view in reads)


def _is_free(program: Program, old: View, dead: int, new: View, born: int) -> bool:
    """Whether `new`, which call `born` is the first to write, may lie over `old`, which call `dead` reads last."""
    call = program.calls[born]
    written = (view for view in call.outputs if view.buffer is new.buffer)
    return dead < born or (dead == born and all(_can_overwrite(call, old.buffer, view) for view in written))


def _carry_in_place(program: Program, carries: int) -> None:
    first, last = _lifetimes(program)
    for at, old, new in zip(range(carries), program.inputs, program.outputs):
        if new.buffer in first and _is_free(program, old, last.get(old.buffer, -1), new, first[new.buffer]):
            program.carried_in_place.add(at)


def _drop_spare_carries(program: Program) -> None:
    """A loop's scratch has a second copy of each carry, which those that its body updates in place do not need."""
    for call in program.calls:
        if call.bodies and call.scratch:
            call.scratch.nbytes -= sum(aligned(call.outputs[x].buffer.nbytes) for x in call.bodies[0].carried_in_place)


def _donate(program: Program) -> None:
    """Write each new state straight over the old if that is dead and nothing can fail; else copy it at the end."""
    first, last = _lifetimes(program)
    for output, index in program.donated.items():
        old, new = program.inputs[index], program.outputs[output]
        born, dead = first.get(new.buffer), last.get(old.buffer, -1)
        if born is None or not new.size:
            continue
        if _is_free(program, old, dead, new, born) and born >= program.commit.at:
            new.buffer.slot = old.buffer.slot
        else:
            program.calls.append(Call("copy", program.calls[born].step, [new], [old]))
            program.outputs[output] = old


def _start_in_results(program: Program) -> None:
    """A temporary that a primitive's `fill` turns into a result is made in that result's memory."""
    last = _lifetimes(program)[1]
    over_inputs = {*program.donated, *program.carried_in_place}
    results = {view.buffer for at, view in enumerate(program.outputs) if at not in over_inputs}
    for index, call in enumerate(program.calls):
        if call.kind == "run" and call.step.op.primitive.fill is not None:
            old, (new,) = call.inputs[0].buffer, call.outputs
            is_temporary = old.slot is None and last[old] == index and all(x.buffer is not old for x in program.outputs)
            if is_temporary and new.buffer in results and _can_overwrite(call, old, new):
                old.slot = new.buffer.slot


def _fill_arena(program: Program) -> None:
    first, last = _lifetimes(program)
    for view in program.outputs:
        last[view.buffer] = len(program.calls)
    dying: dict[int, list[Buffer]] = defaultdict(list)
    arena = _Arena()
    for index, call in enumerate(program.calls):
        for view in call.outputs if call.overwritable else ():
            old = (
                next((b for b in dying[index] if _can_overwrite(call, b, view)), None)
                if view.buffer.slot is None
                else None
            )
            if old is not None and first[old] < index:
                dying[index].remove(old)
                view.buffer.slot, view.buffer.offset = ARENA, old.offset
                dying[last[view.buffer]].append(view.buffer)
        for buffer in call.buffers():
            if buffer.slot is None:
                buffer.slot, buffer.offset = ARENA, arena.take(buffer.nbytes)
                dying[last[buffer]].append(buffer)
        for buffer in dying.pop(index, ()):
            arena.give(buffer.offset, buffer.nbytes)
    for view in program.outputs:
        if view.buffer.slot is None:  # an empty block, which no call writes
            view.buffer.slot = ARENA
    program.arena_bytes = arena.size


class _Arena:
    """Best fit, with neighbouring gaps joined."""

    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []

    def take(self, nbytes: int) -> int:
        nbytes = aligned(nbytes)
        if not nbytes:
            return 0
        fitting = [(stop - start, start, stop) for start, stop in self._gaps if stop - start >= nbytes]
        if fitting:
            _, start, stop = min(fitting)
            self._gaps.remove((start, stop))
            if start + nbytes < stop:
                insort(self._gaps, (start + nbytes, stop))
            return start
        start = self._gaps.pop()[0] if self._gaps and self._gaps[-1][1] == self.size else self.size
        self.size = start + nbytes
        return start

    def give(self, start: int, nbytes: int) -> None:
        stop = start + aligned(nbytes)
        if stop == start:
            return
        touching = [gap for gap in self._gaps if gap[1] == start or gap[0] == stop]
        for gap in touching:
            self._gaps.remove(gap)
            start, stop = min(start, gap[0]), max(stop, gap[1])
        insort(self._gaps, (start, stop))
