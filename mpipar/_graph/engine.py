"""Engines decide what calling a primitive does: compute it now, or record it."""

from typing import TYPE_CHECKING, Any

from mpipar._base.errors import TraceError
from mpipar._base.limits import MAX_GRAPH_NODES
from mpipar._graph.value import Value
from mpipar._sharding.grid import Grid

if TYPE_CHECKING:
    from mpipar._graph.primitive import Op


class Engine:
    """The world that primitives are called in, and the way to run them."""

    records = False
    """Whether values are nodes without data."""
    differentiated = False
    """Whether `backward` has been called under it."""
    grid: Grid
    """All the ranks."""
    rank: int

    @property
    def root(self) -> "Engine":
        """The engine outside all jit traces: the real world, or a dry run."""
        return self

    def run(self, out: Value, op: "Op", operands: tuple[Value, ...], why: str) -> None:
        """Give `out` the result of `op`."""
        raise NotImplementedError

    def adopt(self, holder: Any) -> Value:
        """The value to use for a tensor whose present one is not this engine's."""
        raise NotImplementedError

    def touch(self, holder: Any, attribute: str) -> None:
        """Told before an attribute that a compiled plan may depend on is read or written."""

    def assigning(self, holder: Any) -> None:
        """Told before a tensor's value is replaced."""


class Recorder(Engine):
    """Builds a graph and touches no data."""

    records = True

    def __init__(self, grid: Grid, rank: int) -> None:
        self.grid, self.rank = grid, rank
        self._nodes = 0
        self.fallible: list[Value] = []
        """The calls that may raise."""

    def run(self, out: Value, op: "Op", operands: tuple[Value, ...], why: str) -> None:
        """Leave `out` as a node of the graph."""
        out.trace = self
        if op.primitive.may_fail:
            self.fallible.append(out)
        self._nodes += 1
        if self._nodes > MAX_GRAPH_NODES:
            raise TraceError(
                f"a trace may hold {MAX_GRAPH_NODES:,} operations, and this one has more; "
                "jit the body of the loop instead of the loop"
            )
