"""Packs an operand once for many runs of a kernel, which would otherwise each pack it themselves."""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence

from mpipar._base import dtypes
from mpipar._compiler.program import Buffer, Call, Commit, Program, new_view
from mpipar._compiler.target import Packing

_FEWEST_READERS = 4
_MOST_SHARED_BYTES = 1 << 25
"""Of all that `share_packings` keeps. More would not stay in the caches, and would only take memory."""


def steady_packs(calls: Iterable[Call], steady: Container[Buffer]) -> list[Call]:
    """For the calls of a loop's body, those that pack what does not change from turn to turn."""
    return [_pack(packing, readers) for packing, readers in _readers(calls).items() if packing.view.buffer in steady]


def share_packings(program: Program) -> None:
    """Pack what several calls read, as in a loop that Python has unrolled, just before the first of them.

    Which copies have room differs from rank to rank, so none may change the bits of a replica's result.
    """
    packs, room = {}, _MOST_SHARED_BYTES
    for packing, readers in sorted(_readers(program.calls).items(), key=lambda item: -len(item[1])):
        if len(readers) >= _FEWEST_READERS and packing.keeps_bits and packing.nbytes <= room:
            packs[readers[0]], room = _pack(packing, readers), room - packing.nbytes
    calls, (checked, at, is_voted_on) = program.calls, program.commit

    def moved(count: int) -> int:
        return count + sum(call in packs for call in calls[:count])

    program.commit, program.prologue = Commit(moved(checked), moved(at), is_voted_on), moved(program.prologue)
    program.calls = [x for call in calls for x in ([packs[call], call] if call in packs else [call])]


def _readers(calls: Iterable[Call]) -> dict[Packing, list[Call]]:
    readers = defaultdict(list)
    for call in calls:
        if (
            call.kind == "run"
            and call.step.pattern
            and not call.scratch
            and (packing := call.step.pattern.packing(call))
        ):
            readers[packing].append(call)
    return readers


def _pack(packing: Packing, readers: Sequence[Call]) -> Call:
    packed = new_view((packing.nbytes,), dtypes.uint8)
    for call in readers:
        call.scratch = packed.buffer
    return Call("pack", readers[0].step, [packing.view], [packed], reader=readers[0])
