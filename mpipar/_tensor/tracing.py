"""Records a function, and finds the state that it reads and writes."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from mpipar._base.errors import ArgumentError, ShardingError, TraceError
from mpipar._base.location import user_line
from mpipar._graph.context import setting
from mpipar._graph.engine import Engine, Recorder
from mpipar._graph.primitive import Op
from mpipar._graph.value import Value, next_serial
from mpipar._runtime.watchers import announce, watchers
from mpipar._sharding.collective import describe
from mpipar._sharding.exchange import takes_part
from mpipar._sharding.grid import Grid, contains, world_grid
from mpipar._sharding.layout import replicated


@dataclass(eq=False)
class Cell:
    """An attribute that the traced function used: a tensor's `_value` or `_grad`, or an optimizer's settings."""

    holder: Any
    attribute: str
    original: Any
    seen: Any
    """What the function saw: for a Value, its placeholder."""
    final: Any = None


class Trace(Recorder):
    """While it runs, each tensor that is reached holds a placeholder. `restore` undoes that, and every write."""

    def __init__(self, grid: Grid, rank: int, root: Engine | None) -> None:
        super().__init__(grid, rank)
        self.cells: dict[tuple[int, str], Cell] = {}
        self.assigned: list[tuple[weakref.ref[Any], str]] = []
        """Tensors that were made and also assigned to during the trace, and where."""
        self._stand_ins: dict[int, Any] = {}
        self._root, self._since = root or self, next_serial()

    @property
    def root(self) -> Engine:
        """The engine outside all jit traces."""
        return self._root

    def placeholder(self, value: Value) -> Value:
        """An input of the graph that stands for `value`."""
        type, layout = value.type, value.type.layout
        if layout.is_replicated and layout.grid is world_grid(layout.grid.size):  # made in a world of another size
            type = type.laid_out(replicated(self.grid, type.ndim))
        if not contains(self.grid, type.layout.grid):
            raise ShardingError(f"{type} on {layout.grid} does not fit {self.grid.size} ranks; make it under dry_run")
        stand_in = Value(type)
        stand_in.trace, stand_in.owner = self, value.owner
        stand_in.tracked, stand_in.is_weight = value.tracked, value.is_weight
        return stand_in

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
        return (id(tensor), "_value") in self.cells

    def adopt(self, holder: Any) -> Value:
        """A placeholder for a tensor from outside. One made here from an array stays a constant."""
        self.touch(holder, "_value")
        return holder._value

    def touch(self, holder: Any, attribute: str) -> None:
        """Make a cell, unless the holder is a tensor that was made during the trace."""
        if (id(holder), attribute) in self.cells:
            return
        if attribute == "_grad":
            self.touch(holder, "_value")
            if (id(holder), "_value") not in self.cells:
                return
        original = seen = getattr(holder, attribute)
        if isinstance(original, Value):
            is_new = original.serial > self._since and original.data is not None
            if original.trace is self or (attribute == "_value" and is_new):
                return
            if original.data is None and original.make is None and original.trace is not self.root:
                raise TraceError(f"the tensor used at {user_line()} was made under an earlier jit or dry_run")
            seen = self.placeholder(original)
            if seen.owner is not None and id(holder) in self._stand_ins:
                seen.owner = weakref.ref(holder)
            setattr(holder, attribute, seen)
        self.cells[id(holder), attribute] = Cell(holder, attribute, original, seen)

    def assigning(self, holder: Any) -> None:
        """Note the write."""
        self.touch(holder, "_value")
        if (id(holder), "_value") not in self.cells and holder._grad_of is None:
            self.assigned.append((weakref.ref(holder), user_line()))

    def restore(self) -> None:
        """Give every cell its original back, and keep what it held last."""
        for cell in self.cells.values():
            cell.final = getattr(cell.holder, cell.attribute)
            setattr(cell.holder, cell.attribute, cell.original)
            cell.original = None
        self._stand_ins = {}


class DryRun(Trace):
    """A trace that is never compiled, in a world that need not exist."""

    def run(self, out: Value, op: Op, operands: tuple[Value, ...], why: str) -> None:
        """Record the call, and report it if it would communicate."""
        super().run(out, op, operands, why)
        if watchers and op.leg is not None and op.communicates:
            announce([(describe([op.leg], self.rank, out.where, why), takes_part(op.leg, self.rank))])


@contextmanager
def dry_run(world_size: int, rank: int = 0) -> Iterator[None]:
    """Be rank `rank` of `world_size`, without MPI. Tensors have shapes and layouts but no data.

    Build a mesh and a model inside, and call `jitted.plan(...)`. Tensors from outside are left as they were.
    """
    if not isinstance(world_size, int) or not isinstance(rank, int) or not 0 <= rank < world_size:
        raise ArgumentError(f"dry_run needs 0 <= rank < world_size, not rank {rank!r} of {world_size!r}")
    engine = DryRun(world_grid(world_size), rank, None)
    try:
        with setting(engine=engine, stage=None, scope=None):
            yield
    finally:
        engine.restore()
