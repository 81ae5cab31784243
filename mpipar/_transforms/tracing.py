"""Records a function on tensors, and finds the tensors' state that it reads and writes."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from mpipar._base.errors import ArgumentError, ShardingError, TraceError
from mpipar._base.location import user_line
from mpipar._ir.context import Engine, now
from mpipar._ir.graph import Value, next_serial
from mpipar._ir.primitive import Op
from mpipar._machine.cost import NOMINAL, CostModel, checked
from mpipar._machine.networks import network_of, way_of_collectives
from mpipar._partition.recording import Recorder
from mpipar._runtime.hooks import announce, watchers
from mpipar._sharding.collective import describe
from mpipar._sharding.exchange import takes_part
from mpipar._sharding.grid import Grid, contains, world_grid
from mpipar._sharding.layout import replicated
from mpipar._transforms.journal import Journal


class Trace(Recorder):
    """While it records, each tensor that is reached holds a placeholder. Afterwards that and every write are undone.

    Args:
        root: The engine outside all traces, whose random stream is used; None for a stream of its own.
        world: Gives the ranks; by default the present engine.
    """

    def __init__(self, root: Engine | None, world: tuple[Grid, int] | None = None) -> None:
        super().__init__(*world or (now.engine.grid, now.engine.rank), root)
        self.journal = Journal()
        self.assigned: list[tuple[weakref.ref[Any], str]] = []
        """Tensors that were made and also assigned to during the trace, and where."""
        self.is_open = False
        self._stand_ins: dict[int, Any] = {}
        self._since = next_serial()

    @contextmanager
    def recording(self, **settings: Any) -> Iterator[None]:
        """Be the engine for a block, and then restore the tensors."""
        self.is_open = True
        try:
            with super().recording(**settings):
                yield
        finally:
            self.journal.restore()
            self.is_open, self._stand_ins = False, {}

    def stand_in(self, tensor: Any, is_used: bool) -> Any:
        """Another tensor with the same value and gradient. If it `is_used`, it is an input even if nothing reads it."""
        twin = object.__new__(type(tensor))
        vars(twin).update(vars(tensor))
        self._stand_ins[id(twin)] = twin
        if is_used:
            self.touch(twin, "_value")
        return twin

    def has_reached(self, tensor: Any) -> bool:
        """Whether a tensor from outside has been used."""
        return self.journal.has(tensor, "_value")

    def adopt(self, holder: Any) -> Value:
        """A placeholder for a tensor from outside. One made here from an array stays a constant."""
        self.touch(holder, "_value")
        return holder._value

    def touch(self, holder: Any, attribute: str) -> None:
        """Note an attribute, unless it belongs to a tensor that was made during the trace."""
        if attribute == "_grad":
            self.touch(holder, "_value")
            if not self.has_reached(holder):
                return
        value = getattr(holder, attribute)
        if not isinstance(value, Value):
            self.journal.note(holder, attribute)
            return
        is_new_array = attribute == "_value" and value.serial > self._since and value.data is not None
        if value.trace is not self and not is_new_array:
            self.journal.note(holder, attribute, partial(self._placeholder_for, holder))

    def assigning(self, holder: Any) -> None:
        """Note the write."""
        self.touch(holder, "_value")
        if not self.has_reached(holder) and holder._grad_of is None:
            self.assigned.append((weakref.ref(holder), user_line()))

    def _placeholder_for(self, holder: Any, value: Value) -> Value:
        if value.data is None and isinstance(value.trace, Trace) and not value.trace.is_open:
            raise TraceError(f"the tensor used at {user_line()} was made under an earlier jit, dry_run or loop body")
        type, layout = value.type, value.type.layout
        if layout.is_replicated and layout.grid is world_grid(layout.grid.size):  # made in a world of another size
            type = type.laid_out(replicated(self.grid, type.ndim))
        if not contains(self.grid, type.layout.grid):
            raise ShardingError(f"{type} on {layout.grid} does not fit {self.grid.size} ranks; make it under dry_run")
        placeholder = self.placeholder(type, value.role, value.tracked)
        placeholder.owner = value.owner and (weakref.ref(holder) if id(holder) in self._stand_ins else value.owner)
        return placeholder


class DryRun(Trace):
    """A trace that is never compiled, in a world that need not exist."""

    def __init__(self, world_size: int, rank: int, machine: CostModel = NOMINAL) -> None:
        super().__init__(None, (world_grid(world_size), rank))
        self.transcript = None
        self.machine, self.network = machine, network_of(machine.hosts_of(world_size), way_of_collectives())

    def run(self, op: Op, operands: tuple[Value, ...], results: tuple[Value, ...], why: str) -> None:
        """Record the call, and report it if it would communicate."""
        super().run(op, operands, results, why)
        if watchers and op.leg is not None and op.communicates:
            announce(
                [
                    (
                        describe((op.leg,), self.rank, self.network, now.where or user_line(), why),
                        takes_part(op.leg, self.rank),
                    )
                ]
            )


@contextmanager
def dry_run(world_size: int, rank: int = 0, machine: CostModel | None = None) -> Iterator[None]:
    """Be rank `rank` of `world_size`, without MPI. Tensors have shapes and layouts but no data.

    Build a mesh and a model inside, and call `jitted.plan(...)`. Tensors from outside are left as they were.
    A `machine` says which ranks share a host, and so in which stages collectives go. By default all do.
    Its rates are those of `plan.simulate` and `autoshard`.
    """
    if not isinstance(world_size, int) or not isinstance(rank, int) or not 0 <= rank < world_size:
        raise ArgumentError(f"dry_run needs 0 <= rank < world_size, not rank {rank!r} of {world_size!r}")
    with DryRun(world_size, rank, checked(machine) or NOMINAL).recording(stage=None):
        yield
