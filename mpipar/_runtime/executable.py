"""Binds a Program to memory, kernels and transfers: a flat list of actions whose arguments are resolved."""

import ctypes
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any

import numpy as np

from mpipar._comm.transfer import Transfer
from mpipar._compiler.program import ARENA, Call, Program, View
from mpipar._kernels.cache import BuildError
from mpipar._kernels.launch import Launch
from mpipar._kernels.library import Kernels, fixed
from mpipar._kernels.select import fixed_launch, generated_launch
from mpipar._runtime.interpret import interpret
from mpipar._runtime.memory import Arena, address_of, allocate, borrowed
from mpipar._runtime.session import Session
from mpipar._runtime.watchers import announce, observers, watchers
from mpipar._sharding.collective import Collective, describe
from mpipar._sharding.exchange import takes_part

Action = Callable[[], object]

_POLL_SECONDS = 1e-4
"""While a transfer is in flight, MPI is polled between kernels after about this much work."""


class Executable:
    """A Program that can run."""

    def __init__(self, program: Program, session: Session) -> None:
        self.program, self._world = program, session.world
        self._launches, self._kernels = _compile(program, session)
        self._scratch_offset = program.arena_bytes
        self._arena_bytes = program.arena_bytes + max((x.scratch_bytes for x in self._launches.values()), default=0)
        self._arena = Arena.of_at_least(self._arena_bytes)
        self._slots = [0] * program.slots
        self._table: Any = (ctypes.c_void_p * program.slots)()
        self._constants = [address_of(array) for _, array in program.constants]
        self._fresh = [view for view in program.outputs if (view.buffer.slot or 0) > len(program.inputs)]
        self._arrays: dict[Call, tuple[list[np.ndarray], list[np.ndarray]]] = {}
        self._transfers: dict[object, Transfer] = {}
        self._in_python = [call for call in program.calls if call not in self._launches and call.kind != "wait"]
        self._tags = {step: 2 * number for number, (action, step) in enumerate(program.events) if action == "start"}
        self._tag = 0
        self._actions = self._merged_actions()

    def run(self, addresses: list[int], digest: int, what: object) -> list[np.ndarray | None]:
        """Run on the inputs at `addresses`. Each output that is not written over an input comes back as a new array."""
        if watchers:
            announce(self._collectives)
        self._arena = Arena.of_at_least(self._arena_bytes)
        fresh = [allocate(view.shape, view.dtype) for view in self._fresh]
        slots = [self._arena.address, *addresses, *self._constants, *[address for _, address in fresh]]
        if slots != self._slots:
            self._rebind(slots)
        if self._tags:
            self._tag = self._world.begin(digest, what)
        try:
            for action in self._observed_actions if observers else self._actions:
                action()
        except Exception as error:
            if self._tags:
                self._world.abandon(error)
            raise
        return [None if x is None else fresh[x][0] if isinstance(x, int) else x.copy() for x in self._results]

    @cached_property
    def _collectives(self) -> list[tuple[Collective, bool]]:
        rank = self.program.rank
        return [(describe(s.legs, rank, s.last.where, s.last.why), takes_part(s.legs[0], rank)) for s in self._tags]

    @cached_property
    def _observed_actions(self) -> list[Action]:
        return [partial(self._observe, call, self._action([call])) for call in self.program.calls]

    def _observe(self, call: Call, action: Action) -> None:
        started = time.perf_counter()
        action()
        stopped, arrived = time.perf_counter(), self._transfers[call.step].arrived if call.kind == "wait" else None
        for observer in observers:
            observer(call, started, stopped, arrived)
        self._world.progress()

    def _rebind(self, slots: list[int]) -> None:
        """C kernels find their arrays through the table of slots. Python's calls need new views of those that moved."""
        moved = {slot for slot, (old, new) in enumerate(zip(self._slots, slots)) if old != new}
        self._slots = slots
        self._table[:] = slots
        for call in self._in_python:
            if ARENA in moved or any(buffer.slot in moved for buffer in call.buffers()):
                inputs, outputs = self._arrays[call] = (
                    [*map(self._array, call.inputs)],
                    [*map(self._array, call.outputs)],
                )
                if call.bucket is not None and call.scratch is not None:
                    scratch = self._array(View(call.scratch, np.dtype(np.uint8), (call.scratch.nbytes,), (1,)))
                    self._transfers[call.step] = Transfer(self._world, call.bucket, scratch, inputs, outputs)
        if ARENA in moved:
            self._results = [
                None if index in self.program.donated else self._array(v) if not v.buffer.slot else self._fresh.index(v)
                for index, v in enumerate(self.program.outputs)
            ]

    def _array(self, view: View) -> np.ndarray:
        return borrowed(view, self._slots)

    def _merged_actions(self) -> list[Action]:
        """Runs of C kernels become one action, cut short where a transfer needs polling."""
        actions: list[Action] = []
        run: list[Call] = []
        flying, seconds = 0, 0.0
        for call in self.program.calls:
            is_due = flying and seconds > _POLL_SECONDS and call.kind != "wait"
            if run and (is_due or call not in self._launches):
                actions.append(self._action(run))
                run = []
            if is_due:
                actions.append(self._world.progress)
            if call in self._launches:
                run.append(call)
            else:
                actions.append(self._action([call]))
            flying += (call.kind == "start") - (call.kind == "wait")
            seconds = 0.0 if call.bucket else call.step.seconds + (0 if is_due else seconds)
        return actions + ([self._action(run)] if run else [])

    def _action(self, calls: Sequence[Call]) -> Action:
        """Carries out one call, or several that all have C kernels."""
        call, world, transfers = calls[0], self._world, self._transfers
        if call in self._launches:
            entries = [number for call in calls for number in self._entry(self._launches[call])]
            return partial(fixed().run, (ctypes.c_int64 * len(entries))(*entries), len(calls), self._table)
        if call.kind == "start":
            return partial(self._start, call)
        if call.kind == "wait":
            return lambda: world.wait(transfers[call.step])
        return lambda: interpret(call, self.program.rank, *self._arrays[call])

    def _start(self, call: Call) -> None:
        transfer = self._transfers[call.step]
        transfer.start(self._tag + self._tags[call.step])
        self._world.in_flight[transfer] = None

    def _entry(self, launch: Launch) -> list[int]:
        assert self._kernels is not None
        places = [ARENA, self._scratch_offset]
        for view in launch.views:
            places += [view.buffer.slot or ARENA, view.buffer.offset + view.offset * view.dtype.itemsize]
        head = [
            self._kernels.address(launch.body),
            launch.parts,
            launch.combines,
            len(places) // 2,
            len(launch.numbers),
        ]
        return head + places + launch.numbers


def _compile(program: Program, session: Session) -> tuple[dict[Call, Launch], Kernels | None]:
    """If any rank cannot compile, none does: NumPy rounds differently, and replicas must keep the same bits."""
    launches, kernels, problem = {}, None, None
    try:
        with ThreadPoolExecutor(1) as pool:  # with an empty cache, two compilers run at once
            library = pool.submit(fixed)
            launches = {
                call: x for call in program.calls if (x := generated_launch(call, program.rank, session.threads))
            }
            kernels = Kernels(launch.body for launch in launches.values())
            library.result()
    except BuildError as error:
        problem = str(error)
    if not session.world.extremes([problem is not None], "compiling a plan")[1][0]:
        return launches | {call: x for call in program.calls if (x := fixed_launch(call, session.threads))}, kernels
    problem = next(filter(None, session.world.share(problem, "compiling a plan")))
    if program.rank == 0:
        message = f"{problem}; mpipar runs on NumPy, several times slower. Install gcc or clang, or set CC"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return {}, None
