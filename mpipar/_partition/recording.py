"""The engine that records graphs and touches no data."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from mpipar._base.errors import TraceError
from mpipar._base.limits import MAX_GRAPH_NODES
from mpipar._ir import verify
from mpipar._ir.context import Engine, now, setting
from mpipar._ir.graph import Graph, Role, Value, graph_of
from mpipar._ir.primitive import Op
from mpipar._partition.calls import Partitioning
from mpipar._partition.requests import Transcript, partition
from mpipar._sharding.grid import Grid
from mpipar._sharding.layout import TensorType


class Recorder(Partitioning):
    """Records a partitioned graph and, in its `transcript`, the one-process graph that this came from."""

    records = True

    def __init__(self, grid: Grid, rank: int, root: Engine | None) -> None:
        self.grid, self.rank, self._root = grid, rank, root or self
        self.transcript: Transcript | None = Transcript()
        self.fallible: list[Value] = []
        """Results of the calls that may raise."""
        self.ignores_layouts = root is not None and now.engine.ignores_layouts
        self._nodes = 0

    @property
    def root(self) -> Engine:
        """The engine outside all traces."""
        return self._root

    @contextmanager
    def recording(self, **settings: Any) -> Iterator[None]:
        """Be the engine for a block, which belongs to no micro-batch and no backward pass."""
        fresh = {"scope": None, "recomputing": None, "bucket": None, "defers": False, "salt": 0, "where": None}
        with setting(engine=self, transcript=self.transcript, **fresh | settings):
            yield

    def placeholder(self, type: TensorType, role: Role = Role.DATA, tracked: bool = False) -> Value:
        """A new input of the graphs."""
        value = Value(type)
        value.trace, value.tracked, value.role = self, tracked, role or Role.DATA
        if self.transcript is not None:
            self.transcript.declare(value)
        return value

    def adopt(self, holder: Any) -> Value:
        """A number that an operator has wrapped in a tensor. There is no trace here to give others a placeholder."""
        if not holder._value.is_constant:
            raise TraceError("a function that is partitioned again may read only its arguments; pass it this tensor")
        return holder._value

    def run(self, op: Op, operands: tuple[Value, ...], results: tuple[Value, ...], why: str) -> None:
        """Leave the call as a node."""
        for result in results:
            result.trace = self
        if op.may_fail:
            self.fallible.append(results[0])
        self._nodes += 1
        if self._nodes > MAX_GRAPH_NODES:
            raise TraceError(
                f"a trace may hold {MAX_GRAPH_NODES:,} operations, and this one has more; "
                "use mp.scan, or jit the body of the loop instead of the loop"
            )

    def one_process_graph(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> Graph:
        """What was asked for between these values."""
        assert self.transcript is not None
        return self.transcript.graph(inputs, outputs)

    def partitioned_graph(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> Graph:
        """What the ranks do between these values."""
        return verify.after("partitioning", graph_of(inputs, outputs, self.fallible))


def trace_values(function: Callable[[list[Value]], Sequence[Value]], like: Sequence[Value]) -> Graph:
    """The one-process graph of `function`, on inputs with the types, roles and tracking of `like`."""
    recorder = Recorder(now.engine.grid, now.engine.rank, now.engine.root)
    inputs = [recorder.placeholder(x.type, x.role, x.tracked) for x in like]
    with recorder.recording():
        return recorder.one_process_graph(inputs, function(inputs))


def partitioned(
    graph: Graph,
    types: Sequence[TensorType],
    finish: Callable[[list[Value]], list[Value]] = lambda outputs: outputs,
    engine: Engine | None = None,
) -> Graph:
    """The partitioning pass: a one-process graph, for inputs of these types. It calls none of the user's Python.

    Args:
        graph: The one-process graph.
        types: For each input, with the shape and dtype that it was traced with, and any layout.
        finish: May reshard the outputs.
        engine: Gives the world and the rank; by default the present one.
    """
    engine = engine or now.engine
    recorder = Recorder(engine.grid, engine.rank, engine.root)
    recorder.transcript = None
    inputs = [recorder.placeholder(type, x.role, x.tracked) for type, x in zip(types, graph.inputs, strict=True)]
    with recorder.recording(taping=False, where=now.where):
        return recorder.partitioned_graph(inputs, finish(partition(graph, inputs)))
