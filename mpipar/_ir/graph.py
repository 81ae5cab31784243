"""Values, nodes and graphs. The eager tape, the one-process graph and the partitioned graph are all made of them."""

import enum
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import DTypeError
from mpipar._ir.context import Engine, Origin, now
from mpipar._sharding.grid import Grid
from mpipar._sharding.layout import TensorType, replicated

next_serial = itertools.count().__next__
"""Numbers values in the order in which they are made, which is program order."""


class Role(enum.IntEnum):
    """What a value depends on. A result has the greatest role of its operands."""

    CONSTANT = 0
    """A scalar that every rank knows, and that kernels get as a literal."""
    PARAMETER = 1
    """Only on Parameters and constants. Data moves to where these lie."""
    VARIABLE = 2
    """Also on other tensors that gradients are taken for. The forward pass treats it as data."""
    DATA = 3


class Purpose(enum.Enum):
    """Reshards that the scheduler treats differently from the rest, which start as early as they can."""

    GRADIENT = enum.auto()
    """Reduces a gradient, whose memory is held until it is awaited."""
    PARAMETER = enum.auto()
    """Gathers a parameter for one use. The result takes memory, so it starts just ahead of that use."""


class Node:
    """One call. In a partitioned graph `op` is an Op, and in a one-process graph a Request."""

    results: tuple["Value", ...] = ()
    """Empty on the eager tape, where it would make a reference cycle that keeps activations alive."""
    is_taped = False
    """Whether gradients flow through it."""
    bucket: tuple[int, int] | None = None
    """Reshards with equal buckets may travel together."""
    purpose: Purpose | None = None

    def __init__(self, op: Any, inputs: tuple["Value", ...], origin: Origin, serial: int) -> None:
        self.op, self.inputs, self.origin, self.serial = op, inputs, origin, serial

    def with_results(self, types: Iterable[TensorType]) -> tuple["Value", ...]:
        """Give the node new results of these types."""
        self.results = tuple(map(Value, types))
        for index, result in enumerate(self.results):
            result.node, result.index = self, index
        return self.results


class Value:
    """A global tensor. It has this rank's block as `data` when computed eagerly, and none when traced.

    The attributes below are defaults, so that an eager call pays only for those that it sets.
    """

    node: Node | None = None
    """The call that made it, as result `index`. Kept when tracing, and when a gradient may need it."""
    index = 0
    role = Role.DATA
    tracked = False
    """Whether a gradient can flow into it."""
    transient = False
    """Whether the backward pass computes it again instead of keeping it."""
    owner: Callable[[], Any] | None = None
    """For a leaf, a weak reference to the Tensor whose `.grad` it feeds. Its copy on a stage has it too."""
    trace: Engine | None = None
    """The engine that recorded it, if it has no data."""
    digest = 0
    """A hash of its history. Ranks that disagree on it are not talking about the same tensor."""
    settled: Any = None
    """For a pending sum that has been reduced: True, or eagerly the reduced block, so that it is reduced only once."""
    storage: Any = None
    """Where the back end holds its block for plans, once one has needed it."""

    def __init__(self, type: TensorType, data: Any = None) -> None:
        self.type = type
        self.data = data
        """A NumPy array, or an array of the back end, which only the back end can read."""
        self.serial = next_serial()

    @property
    def shape(self) -> tuple[int, ...]:
        """The global shape."""
        return self.type.shape

    @property
    def dtype(self) -> np.dtype:
        """The element type."""
        return self.type.dtype

    @property
    def op(self) -> Any:
        """That of its node, or None."""
        return self.node and self.node.op

    @property
    def inputs(self) -> tuple["Value", ...]:
        """Those of its node, or none."""
        return self.node.inputs if self.node else ()

    @property
    def is_constant(self) -> bool:
        """Whether it is a literal."""
        return self.role is Role.CONSTANT

    @property
    def is_weight(self) -> bool:
        """Whether it depends on no data, so that its cotangent is a sum over the batch."""
        return Role.CONSTANT < self.role < Role.DATA

    @property
    def is_leaf(self) -> bool:
        """Whether a gradient that reaches it goes no further."""
        return self.node is None or not self.node.is_taped

    def snapshot(self) -> "Value":
        """An equal value that nothing will overwrite."""
        return self


class LazyValue(Value):
    """A value that `initializer(type)` computes when it is first read, so that it can be laid out before it exists."""

    def __init__(self, type: TensorType, initializer: Callable[[TensorType], Value]) -> None:
        super().__init__(type)
        self.initializer: Callable[[TensorType], Value] | None = initializer


def initializer_of(value: Value) -> Callable[[TensorType], Value] | None:
    """What will compute a lazy value, if that has not happened yet."""
    return value.initializer if isinstance(value, LazyValue) else None


@dataclass(eq=False)
class Graph:
    """Nodes in program order. Each of their inputs is an input of the graph, an earlier result, or has data."""

    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]

    @cached_property
    def may_fail(self) -> bool:
        """Whether running it raises for some values."""
        return any(node.op.may_fail for node in self.nodes)

    @cached_property
    def digests(self) -> dict[Value, int]:
        """For each input and result of a partitioned graph, a hash of all that it is computed from."""
        digests = {value: index for index, value in enumerate(self.inputs)}
        for node in self.nodes:
            digest = hash((node.op.digest, *(digests.get(x, x.digest) for x in node.inputs)))
            digests.update((result, digest + result.index) for result in node.results)
        return digests

    @cached_property
    def digest(self) -> int:
        """A hash of a partitioned graph and its constants, equal on all ranks that traced the same."""
        return hash(tuple(self.digests.get(x, x.digest) for x in self.outputs))


def graph_of(inputs: Sequence[Value], outputs: Sequence[Value], effects: Iterable[Value] = ()) -> Graph:
    """The graph that computes `outputs`, and `effects` whether anything uses them or not."""
    values = ancestry([*outputs, *effects], lambda value: value.inputs)
    return Graph(list(inputs), list(dict.fromkeys(value.node for value in values if value.node)), list(outputs))


def ancestry(roots: Iterable[Value], follow: Callable[[Value], Iterable[Value]]) -> list[Value]:
    """`roots` and all that `follow` leads to from them, inputs before their users. No recursion."""
    seen = dict.fromkeys(roots)
    stack = list(seen)
    while stack:
        for value in follow(stack.pop()):
            if value not in seen:
                seen[value] = None
                stack.append(value)
    return sorted(seen, key=lambda value: value.serial)


def constant(number: Any, dtype: np.dtype) -> Value:
    """A scalar that every rank knows."""
    is_plain = type(number) in (int, float)  # NumPy 1 would wrap these around, and NumPy 2 refuses them
    if is_plain and dtype.kind in "iu" and not np.iinfo(dtype).min - 1 < number < np.iinfo(dtype).max + 1:
        raise DTypeError(f"{dtype} cannot hold {number}; convert the tensor with .astype")
    if not is_plain:
        dtypes.check_cast(np.asarray(number).dtype, dtype)
    with np.errstate(over="ignore"):
        data = np.array(number, dtype)
    value = Value(_scalar_type(now.engine.grid, dtype), data)
    value.role = Role.CONSTANT
    value.digest = hash((int.from_bytes(data.tobytes(), "little"), dtype.itemsize))
    return value


@lru_cache(maxsize=256)
def _scalar_type(grid: Grid, dtype: np.dtype) -> TensorType:
    return TensorType((), dtype, replicated(grid, 0))
