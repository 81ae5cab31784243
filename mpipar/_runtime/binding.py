"""A program as a flat list of actions: kernels, transfers, control flow, and the vote before its first write."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from operator import attrgetter
from time import perf_counter

import numpy as np

from mpipar._backends.interface import Action, Backend, Kernels, Loop, Storage, Walk
from mpipar._base.errors import Error
from mpipar._compiler.program import ARENA, Call, Program
from mpipar._compiler.steps import Step
from mpipar._ir.primitive import Kind
from mpipar._runtime.consensus import first_error
from mpipar._runtime.control import run_control
from mpipar._runtime.hooks import call_observers
from mpipar._runtime.mirror import BoundTransfer, Mirror, storage_of_view
from mpipar._transport.transfer import MOST_ROUNDS
from mpipar._transport.world import World

_POLL_SECONDS = 1e-4
"""While a transfer is in flight, MPI is polled between kernels after about this much work."""
_SIGNAL_SECONDS = 0.02
"""A loop that the back end runs returns to Python after about this much work, so that signals are handled."""
_CALL_SECONDS = 1e-7
"""What the smallest kernel costs."""
_address_of = attrgetter("address")

Failures = list[Error] | None
"""Collects the errors of calls that may fail on some ranks only. None lets them be raised at once."""
Body = Callable[[list[Storage], list[Walk], Iterable[int], int, Failures], None]
"""Runs a loop's or a branch's program: `(the carries of turn 0, inputs and outputs, turns, tag, failures)`."""


class Binding:
    """A program's actions, with the places of one run at a time."""

    def __init__(
        self, program: Program, world: World, backend: Backend, kernels: Kernels, bodies: Mapping[Call, Sequence[Body]]
    ) -> None:
        self._program, self._world, self._backend, self._bodies = program, world, backend, bodies
        self._frame, self._chained = kernels.new_frame(program), kernels.chained
        self._addresses = [-1] * program.slots
        self._storages: Sequence[Storage] = ()
        self._starts = {call: {x.slot for x in call.buffers()} for call in program.calls if call.kind == "start"}
        self._transfers: dict[Step, BoundTransfer] = {}
        self._mirrors: dict[int, Mirror] = {}
        self._tags = {
            step: MOST_ROUNDS * number for number, (action, step) in enumerate(program.events) if action != "wait"
        }
        self._tag, self._flying = 0, 0
        self._failures: Failures = None
        self._prologue = self._merged_actions(program.calls[: program.prologue])
        self._actions = self._with_vote(self._merged_actions)

    def run(self, storages: Sequence[Storage], tag: int, failures: Failures, is_first_turn: bool = True) -> None:
        """Run with these storages in the program's slots."""
        if (addresses := [*map(_address_of, storages)]) != self._addresses:
            self._place(storages, addresses)
        self._storages, self._tag, self._failures = storages, tag, failures
        if is_first_turn and self._prologue:
            for action in (
                self._observed(self._program.calls[: self._program.prologue]) if call_observers else self._prologue
            ):
                action()
        for action in self._observed_actions if call_observers else self._actions:
            action()
        self._storages = ()

    def run_turns(
        self,
        carries: Sequence[Storage],
        walks: Sequence[Walk],
        turns: Iterable[int],
        tag: int,
        failures: Failures,
        before_turn: Action,
    ) -> None:
        """Run as a body, with a Walk for each slot. Turn 0 reads `carries` instead of its first inputs."""
        for turn in turns:
            if turn and isinstance(turns, range) and self._loop and not call_observers:
                self._repeat(self._loop, walks, turns[turn:])
                return
            storages = [walk.at(turn) for walk in walks]
            if not turn:
                storages[ARENA + 1 : ARENA + 1 + len(carries)] = carries
            before_turn()
            self.run(storages, hash((tag, turn)), failures, not turn)
            self._world.progress()

    @cached_property
    def _loop(self) -> Loop | None:
        """The back end's own loop over the calls of a turn, if it has kernels for all of them."""
        calls = self._program.calls[self._program.prologue :]
        is_local = all(action == "run" and not step.op.may_fail for action, step in self._program.events)
        return self._frame.loop(calls) if is_local and all(call in self._chained for call in calls) else None

    def _repeat(self, loop: Loop, walks: Sequence[Walk], turns: range) -> None:
        seconds = sum(call.step.seconds + _CALL_SECONDS for call in self._program.calls[self._program.prologue :])
        while turns and seconds:
            is_flying = not all(pending.test() for pending in self._world.in_flight)
            count = max(1, int((_POLL_SECONDS if is_flying else _SIGNAL_SECONDS) / seconds))
            loop(walks, turns[:count])
            turns = turns[count:]
            self._world.progress()

    def small_result(self, index: int, storages: Sequence[Storage]) -> np.ndarray:
        """A copy of an output that the last run left in the arena."""
        if index not in self._mirrors:
            self._mirrors[index] = Mirror(self._backend, self._program.outputs[index], storages)
        return self._mirrors[index].download(storages).copy()

    def _place(self, storages: Sequence[Storage], addresses: list[int]) -> None:
        moved = {slot for slot, old in enumerate(self._addresses) if old != addresses[slot]}
        self._frame.place(storages, moved)
        for call, slots in self._starts.items():
            if not moved.isdisjoint(slots):
                self._transfers[call.step] = BoundTransfer(self._world, self._backend, call, storages)
        if ARENA in moved:
            self._mirrors = {}
        self._addresses = addresses

    def _with_vote(self, actions_of: Callable[[list[Call]], list[Action]]) -> list[Action]:
        calls, commit = self._program.calls, self._program.commit
        if not commit.is_voted_on:
            return actions_of(calls[self._program.prologue :])
        checking, between, writing = calls[: commit.checked], calls[commit.checked : commit.at], calls[commit.at :]
        return [*actions_of(checking), self._start_vote, *actions_of(between), self._count_votes, *actions_of(writing)]

    def _start_vote(self) -> None:
        self._vote = self._world.start_vote(bool(self._failures))

    def _count_votes(self) -> None:
        """If a call has failed anywhere, all ranks stop here, at the same place in the one order."""
        if self._world.any_voted(self._vote):
            for pending in list(self._world.in_flight):
                self._world.wait(pending)
            error = self._first_failure()
            assert error is not None and self._failures is not None
            self._failures[:] = [error]
            raise error

    def _first_failure(self) -> Error | None:
        return first_error(self._failures[0] if self._failures else None, "a failed call of a plan")

    def _merged_actions(self, calls: list[Call]) -> list[Action]:
        """Runs of chained kernels become one action, cut short where a transfer needs polling."""
        actions: list[Action] = []
        chain: list[Call] = []
        seconds = 0.0
        for call in calls:
            is_due = self._flying and seconds > _POLL_SECONDS and call.kind != "wait"
            if chain and (is_due or call not in self._chained):
                actions.append(self._frame.action(chain))
                chain = []
            if is_due:
                actions.append(self._world.progress)
            if call in self._chained:
                chain.append(call)
            else:
                actions.append(self._action(call))
            self._flying += (call.kind == "start") - (call.kind == "wait")
            seconds = 0.0 if call.bucket else call.step.seconds + (0 if is_due else seconds)
        return actions + ([self._frame.action(chain)] if chain else [])

    def _action(self, call: Call) -> Action:
        step = call.step
        if call.kind == "start":
            return lambda: self._transfers[step].start(self._tag + self._tags[step], self._storages)
        if call.kind == "wait":
            return lambda: self._transfers[step].wait(self._storages)
        if call.bodies:
            return partial(self._run_control, call)
        action = self._frame.action([call])
        return partial(self._run_fallible, call, action) if call.kind == "run" and step.op.may_fail else action

    def _run_fallible(self, call: Call, action: Action) -> None:
        """A call that fails on some ranks only gives zeros there, so that all reach the vote."""
        if call.step.op.kind is Kind.CALLBACK:
            self._world.finish_library_calls()
        try:
            action()
        except Error as error:
            if self._failures is None:
                raise
            self._failures.append(error)
            for view in call.outputs:
                self._backend.copy(storage_of_view(view, self._storages), np.zeros(view.shape, view.dtype))

    def _run_control(self, call: Call) -> None:
        def run_body(which: int, carries: list[Storage], walks: list[Walk], turns: Iterable[int]) -> None:
            self._bodies[call][which](carries, walks, turns, hash((self._tag, self._tags[call.step])), self._failures)

        def has_failed() -> bool:
            return call.step.op.may_fail and self._failures is not None and self._first_failure() is not None

        run_control(self._backend, call, self._storages, run_body, has_failed)

    @cached_property
    def _observed_actions(self) -> list[Action]:
        return self._with_vote(self._observed)

    def _observed(self, calls: list[Call]) -> list[Action]:
        """One for each call. The calls of a body are observed instead of the control flow that runs them."""
        return [self._action(x) if x.bodies else partial(self._observe, x, self._action(x)) for x in calls]

    def _observe(self, call: Call, action: Action) -> None:
        started = perf_counter()
        action()
        stopped, arrived = perf_counter(), self._transfers[call.step].transfer.arrived if call.kind == "wait" else None
        for observer in call_observers:
            observer(call, started, stopped, arrived)
        self._world.progress()
