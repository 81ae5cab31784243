"""A Program with its kernels loaded, which leases memory for each run."""

import warnings
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from mpipar._backends.interface import Backend, BuildError, Kernels, RejectedSourceError, Storage, Walk
from mpipar._compiler.program import ARENA, Program
from mpipar._runtime.arenas import pool_of
from mpipar._runtime.binding import Binding, Failures
from mpipar._runtime.consensus import first_error
from mpipar._runtime.hooks import announce, watchers
from mpipar._runtime.session import Session
from mpipar._sharding.collective import Collective, describe
from mpipar._sharding.exchange import takes_part

_interrupted: list[object] = []
"""The memory of runs that were interrupted, to which MPI may still write."""
_CALL_DEPTH = 4
"""The frames from `Executable.run` to the jitted function's `__call__`."""


class Executable:
    """A Program that can run: inside another, inside itself, and on several threads at once.

    Args:
        program: This rank's program.
        backend: Owns the memory.
        session: Has the world and the thread count.
        loader: The back end that makes the kernels, if the ranks have settled that; else they do so now.
        kernels: For a body, those that were loaded with the outermost program.
    """

    def __init__(
        self,
        program: Program,
        backend: Backend,
        session: Session,
        loader: Backend | None = None,
        kernels: Kernels | None = None,
    ) -> None:
        self._program, self._backend, self._world = program, backend, session.world
        if loader is None:
            self.loader, self._kernels = _load_together(program, backend, session)
        else:
            self.loader, self._kernels = loader, kernels or loader.load(program, session.threads)
        self._bodies = {
            call: [Executable(x, backend, session, self.loader, self._kernels) for x in call.bodies]
            for call in program.calls
        }
        self._constants = [backend.storage_of(array) for _, array in program.constants]
        self._starts = [step for action, step in program.events if action == "start"]
        inner = any(body.communicates for bodies in self._bodies.values() for body in bodies)
        self.communicates: bool = bool(self._starts) or program.commit.is_voted_on or inner
        """The same on all ranks."""
        written = [(index, view) for index, view in enumerate(program.outputs) if index not in program.donated]
        self._small = [index for index, view in written if view.buffer.slot == ARENA]
        self._large = [(index, view) for index, view in written if view.buffer.slot != ARENA]
        self._idle: list[Binding] = []
        self._arenas = pool_of(backend)
        self._arena_bytes = program.arena_bytes + self._kernels.scratch_bytes.get(program, 0)
        self._arenas.register(self, self._arena_bytes)

    def run(self, inputs: Iterable[Storage], digest: int, what: object) -> list[Any]:
        """An array for each output, or None for one that is written over an input."""
        if watchers:
            self._announce()
        world, large = self._world, self._allocate_large() if self._large else ()
        binding, arena = self._binding(), self._arenas.lease(self._arena_bytes)
        storages = [arena, *inputs, *self._constants, *large]
        failures: Failures = [] if self._program.commit.is_voted_on else None
        tag = world.begin(digest, what, _CALL_DEPTH) if self.communicates else 0
        try:
            binding.run(storages, tag, failures)
        except BaseException as error:
            if self.communicates and not isinstance(error, Exception):
                _interrupted.append(storages)
                if world.size > self._program.network.largest_direct_group:
                    world.note_interrupt()
            elif self.communicates and failures != [error]:
                world.abandon(error)
            raise
        results: list[Any] = [None] * len(self._program.outputs)
        for index in self._small:
            results[index] = binding.small_result(index, storages)
        for (index, view), storage in zip(self._large, large) if large else ():
            results[index] = self._backend.array_of(storage, view.shape, view.dtype)
        self._arenas.release(arena)
        self._idle.append(binding)
        return results

    def _run_as_body(
        self, carries: list[Storage], walks: list[Walk], turns: Iterable[int], tag: int, failures: Failures
    ) -> None:
        binding, arena, count = self._binding(), self._arenas.lease(self._arena_bytes), len(self._program.inputs)
        slots = [Walk.still(arena), *walks[:count], *map(Walk.still, self._constants), *walks[count:]]
        binding.run_turns(carries, slots, turns, tag, failures, self._announce)
        self._arenas.release(arena)
        self._idle.append(binding)

    def _allocate_large(self) -> list[Storage]:
        return [self._backend.allocate(view.buffer.nbytes) for _, view in self._large]

    def _announce(self) -> None:
        if watchers:
            announce(self._collectives)

    def _binding(self) -> Binding:
        try:
            return self._idle.pop()
        except IndexError:
            bodies = {call: [body._run_as_body for body in bodies] for call, bodies in self._bodies.items()}
            return Binding(self._program, self._world, self._backend, self._kernels, bodies)

    @cached_property
    def _collectives(self) -> list[tuple[Collective, bool]]:
        rank, network = self._program.rank, self._program.network
        return [(describe(x.legs, rank, network, *x.origin[:2]), takes_part(x.legs[0], rank)) for x in self._starts]


def _load_together(program: Program, backend: Backend, session: Session) -> tuple[Backend, Kernels]:
    """If any rank must fall back, all do: the fallback rounds differently, and replicas must keep the same bits."""
    kernels, problem = None, None
    try:
        kernels = backend.load(program, session.threads)
    except BuildError as error:
        problem = error
    is_fatal = isinstance(problem, RejectedSourceError) or backend.fallback is None
    if fatal := first_error(problem if is_fatal else None, "compiling a plan"):
        raise fatal
    problem = first_error(problem, "compiling a plan")
    if problem is None and kernels is not None:
        return backend, kernels
    if program.rank == 0:
        message = f"mpipar runs on NumPy, several times slower: {problem}. Install gcc or clang, or set CC"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    assert backend.fallback is not None
    return backend.fallback, backend.fallback.load(program, session.threads)
