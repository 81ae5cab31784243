"""Binds a Program to memory, kernels and transfers: a flat list of actions whose arguments are resolved."""

import ctypes
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any

import numpy as np

from mpipar._base.errors import Error
from mpipar._comm.transfer import Transfer
from mpipar._comm.world import World
from mpipar._compiler.program import ARENA, Call, Program, View
from mpipar._kernels.cache import BuildError, RejectedSourceError
from mpipar._kernels.launch import Launch, scratch_bytes
from mpipar._kernels.library import Kernels, fixed
from mpipar._kernels.select import fixed_launch, generated_launch
from mpipar._runtime.interpret import interpret
from mpipar._runtime.memory import ARENAS, Arena, address_of, allocate, borrowed
from mpipar._runtime.session import Session
from mpipar._runtime.watchers import announce, observers, watchers
from mpipar._sharding.collective import Collective, describe
from mpipar._sharding.exchange import takes_part

Action = Callable[[], object]

_POLL_SECONDS = 1e-4
"""While a transfer is in flight, MPI is polled between kernels after about this much work."""

_interrupted: list[object] = []
"""The memory of runs that were interrupted, to which MPI may still write."""


class Executable:
    """A Program that can run: inside another, inside itself, and on several threads at once."""

    def __init__(self, program: Program, session: Session) -> None:
        self.program, self._world = program, session.world
        self._launches, self._kernels = _compile(program, session)
        self._arena_bytes = program.arena_bytes + scratch_bytes(self._launches.values())
        self._starts = [step for action, step in program.events if action == "start"]
        self.communicates = bool(self._starts) or program.commit.is_voted_on
        self._idle: list[_Binding] = []
        ARENAS.register(self, self._arena_bytes)

    def run(self, addresses: list[int], digest: int, what: object) -> list[np.ndarray | None]:
        """Run on the inputs at `addresses`. Each output that is not written over an input comes back as a new array."""
        if watchers:
            announce(self._collectives)
        try:
            binding = self._idle.pop()
        except IndexError:
            binding = _Binding(self.program, self._world, self._launches, self._kernels)
        arena = ARENAS.lease(self._arena_bytes)
        results = binding.run(arena, addresses, self._world.begin(digest, what) if self.communicates else None)
        ARENAS.release(arena)
        self._idle.append(binding)
        return results

    @cached_property
    def _collectives(self) -> list[tuple[Collective, bool]]:
        rank = self.program.rank
        return [(describe(s.legs, rank, s.last.where, s.last.why), takes_part(s.legs[0], rank)) for s in self._starts]


class _Binding:
    """A Program's actions, with the addresses of one run at a time."""

    def __init__(self, program: Program, world: World, launches: dict[Call, Launch], kernels: Kernels | None) -> None:
        self.program, self._world, self._launches, self._kernels = program, world, launches, kernels
        self._scratch_offset = program.arena_bytes
        self._slots = [0] * program.slots
        self._table: Any = (ctypes.c_void_p * program.slots)()
        self._constants = [address_of(array) for _, array in program.constants]
        self._fresh = [view for view in program.outputs if (view.buffer.slot or 0) > len(program.inputs)]
        self._arrays: dict[Call, tuple[list[np.ndarray], list[np.ndarray]]] = {}
        self._transfers: dict[object, Transfer] = {}
        self._in_python = [call for call in program.calls if call not in self._launches and call.kind != "wait"]
        self._tags = {step: 2 * number for number, (action, step) in enumerate(program.events) if action == "start"}
        self._tag = 0
        self._error: Error | None = None
        self._flying = 0
        self._actions = self._with_vote(self._merged_actions)

    def run(self, arena: Arena, addresses: list[int], tag: int | None) -> list[np.ndarray | None]:
        fresh = [allocate(view.shape, view.dtype) for view in self._fresh]
        slots = [arena.address, *addresses, *self._constants, *[address for _, address in fresh]]
        if slots != self._slots:
            self._rebind(slots)
        self._tag = tag or 0
        try:
            for action in self._observed_actions if observers else self._actions:
                action()
        except BaseException as error:
            if tag is not None and not isinstance(error, Exception):
                _interrupted.append((arena, fresh))
            elif tag is not None and error is not self._error:
                self._world.abandon(error)
            raise
        return [None if x is None else fresh[x][0] if isinstance(x, int) else x.copy() for x in self._results]

    def _compute(self, call: Call) -> None:
        """A call that fails on some ranks only gives zeros there, so that all reach the vote."""
        inputs, outputs = self._arrays[call]
        try:
            interpret(call, self.program.rank, inputs, outputs)
        except Error as error:
            if not self.program.commit.is_voted_on:
                raise
            self._error = self._error or error
            for output in outputs:
                output[...] = 0

    def _start_vote(self) -> None:
        self._vote = self._world.start_vote(self._error is not None)

    def _count_votes(self) -> None:
        if self._world.any_voted(self._vote):
            for pending in list(self._world.in_flight):
                self._world.wait(pending)
            self._error = self._world.first_error(self._error, "a failed call of a plan")
            assert self._error is not None
            raise self._error

    def _with_vote(self, actions_of: Callable[[list[Call]], list[Action]]) -> list[Action]:
        calls, commit = self.program.calls, self.program.commit
        if not commit.is_voted_on:
            return actions_of(calls)
        checking, between, writing = calls[: commit.checked], calls[commit.checked : commit.at], calls[commit.at :]
        return [*actions_of(checking), self._start_vote, *actions_of(between), self._count_votes, *actions_of(writing)]

    @cached_property
    def _observed_actions(self) -> list[Action]:
        return self._with_vote(lambda calls: [partial(self._observe, call, self._action([call])) for call in calls])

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

    def _merged_actions(self, calls: list[Call]) -> list[Action]:
        """Runs of C kernels become one action, cut short where a transfer needs polling."""
        actions: list[Action] = []
        run: list[Call] = []
        seconds = 0.0
        for call in calls:
            is_due = self._flying and seconds > _POLL_SECONDS and call.kind != "wait"
            if run and (is_due or call not in self._launches):
                actions.append(self._action(run))
                run = []
            if is_due:
                actions.append(self._world.progress)
            if call in self._launches:
                run.append(call)
            else:
                actions.append(self._action([call]))
            self._flying += (call.kind == "start") - (call.kind == "wait")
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
        return partial(self._compute, call)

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
        problem = error
    if rejection := session.world.first_error(problem if isinstance(problem, RejectedSourceError) else None, "a build"):
        raise rejection
    if not (problem := session.world.first_error(problem, "compiling a plan")):
        return launches | {call: x for call in program.calls if (x := fixed_launch(call, session.threads))}, kernels
    if program.rank == 0:
        message = f"mpipar runs on NumPy, several times slower: {problem}. Install gcc or clang, or set CC"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return {}, None
