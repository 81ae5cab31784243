"""The user's loss as a one-process graph, which can be planned under any layouts without the user's Python."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError, TraceError
from mpipar._ir.context import now
from mpipar._ir.graph import Graph, LazyValue, Value
from mpipar._sharding.layout import TensorType, replicated
from mpipar._tensor.foreign import is_torch_tensor
from mpipar._tensor.host import as_array
from mpipar._tensor.tensor import Tensor, wrap
from mpipar._transforms.jit import traced
from mpipar._transforms.trees import flatten, plain_mappings, unflatten


def is_data(leaf: Any) -> bool:
    """Whether a leaf of a batch is a tensor or an array."""
    return isinstance(leaf, Tensor | np.ndarray) or is_torch_tensor(leaf)


class Batch:
    """The shapes and dtypes of a call's arguments. Their values and layouts play no part."""

    def __init__(self, args: Sequence[Any]) -> None:
        self._leaves: list[Any] = []
        self._structure = flatten(plain_mappings(tuple(args)), self._leaves)
        self._data = {
            at: x if isinstance(x, Tensor) else as_array(x) for at, x in enumerate(self._leaves) if is_data(x)
        }
        self.shapes = [tuple(x.shape) for x in self._data.values()]
        self.nbytes = sum(x.size * x.dtype.itemsize for x in self._data.values())

    @property
    def rows(self) -> int | None:
        """The length of all its tensors, if they have the same."""
        lengths = {shape[0] if shape else None for shape in self.shapes}
        return lengths.pop() if len(lengths) == 1 else None

    def stand_ins(self, rows: int | None) -> tuple[tuple[Any, ...], list[Tensor]]:
        """Arguments whose tensors have no data, and this many rows if that is given; and those tensors."""
        tensors = {}
        for (at, x), shape in zip(self._data.items(), self.shapes):
            shape = shape if rows is None else (rows, *shape[1:])
            whole = TensorType(shape, dtypes.as_dtype(x.dtype), replicated(now.engine.grid, len(shape)))
            tensors[at] = wrap(LazyValue(whole, _no_data))
            tensors[at].requires_grad = isinstance(x, Tensor) and x.requires_grad
        leaves = [tensors.get(at, leaf) for at, leaf in enumerate(self._leaves)]
        return unflatten(self._structure, leaves), list(tensors.values())


def _no_data(type: TensorType) -> Value:
    raise TraceError(f"autoshard only traces the loss, so its {type} argument has no data")


class Loss(NamedTuple):
    """A traced loss function."""

    graph: Graph
    """Its first outputs are the state that it writes, and the others are its results."""
    writes: dict[int, Value | None]
    """For each of the first, the input that it replaces, if any."""
    batch: list[Value]
    """The inputs that are arguments."""
    state: dict[Value, int]
    """The inputs that are the model's, each with its position among the model's tensors."""
    outside: list[Tensor]
    """The other tensors that it reads and that get a gradient."""
    returned: list[Any]
    """The leaves of its result, with a Value for each tensor."""
    has_effects: bool
    """Whether it writes state, draws random numbers, or leaves a tensor in a Python object."""


def trace_loss(loss_fn: Callable[..., Any], batch: Batch, tensors: Sequence[Tensor], rows: int | None = None) -> Loss:
    """The loss on a batch, or on so many `rows` of it."""
    args, given = batch.stand_ins(rows)
    compiled, holders = traced(loss_fn, *args)
    if compiled.calls_backward:
        raise ArgumentError(
            "autoshard adds backward and the optimizer itself; give it a function that returns the loss"
        )
    if not compiled.results:
        raise ArgumentError("the function that autoshard traced returned no tensor; let it return the loss")
    graph, positions = compiled.graph, {id(x): at for at, x in enumerate(tensors)}
    writes = {at: None if old is None else graph.inputs[old] for at, old in enumerate(compiled.overwritten)}
    arguments = [x for x, holder in zip(graph.inputs, holders) if any(holder is tensor for tensor in given)]
    state = {x: positions[id(holder)] for x, holder in zip(graph.inputs, holders) if id(holder) in positions}
    outside = [
        holder
        for x, holder in zip(graph.inputs, holders)
        if holder is not None and x.tracked and x not in state and x not in arguments
    ]
    return Loss(graph, writes, arguments, state, outside, compiled.returned, bool(writes) or compiled.stores_results)
