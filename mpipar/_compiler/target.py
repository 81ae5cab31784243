"""What the compiler asks of a back end. All answers must be the same on every rank."""

import enum
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mpipar._ir.graph import Node, Value
from mpipar._ir.primitive import Block, Op
from mpipar._sharding.layout import Shape

Emit = Callable[[Op, Sequence[Value]], Sequence[Value]]
"""Adds a call to the graph that is being built, and gives its results."""


class ResultOrder(enum.Enum):
    """In which orders a kernel can write the dims of its results."""

    FIXED = enum.auto()
    """Row-major, unless `result_orders` names another."""
    MATRICES = enum.auto()
    """Any whose innermost dim is one of the last two."""
    ANY = enum.auto()


class Packing(NamedTuple):
    """A copy of an input, laid out for a kernel. Calls that ask for equal ones can read the same copy."""

    view: Any
    nbytes: int
    form: Hashable
    """Whatever else its layout depends on."""
    keeps_bits: bool
    """Whether results are the same with it as without."""


class Pattern:
    """A kind of region of the graph for which a back end has a kernel."""

    overwritable: Container[int] = ()
    """The positions of the inputs over which the result may be written, if both have the same view."""
    result_order = ResultOrder.FIXED

    def match(self, node: Node, uses: Mapping[Value, int]) -> Sequence[Node] | None:
        """The region that ends in `node`, in program order, if there is one. Only `node` may be used outside it."""
        raise NotImplementedError

    def result_orders(self, nodes: Sequence[Node]) -> dict[int, Shape]:
        """By position, the order in which a result's dims lie in memory, outermost first, if the kernel fixes it."""
        return {}

    def memory_orders(self, nodes: Sequence[Node], inputs: Sequence[Any], outputs: Sequence[Any]) -> dict[int, Shape]:
        """By position, the order of dims into which an input must be copied, given these views of one rank."""
        return {}

    def packing(self, call: Any) -> Packing | None:
        """An input that is worth packing ahead if many calls read it."""
        return None


class Target:
    """A back end, as the compiler sees it."""

    patterns: Sequence[Pattern] = ()

    def can_fuse(self, op: Op) -> bool:
        """Whether an element-wise call or a reduction can be part of a fused loop."""
        return False

    def rewrite(self, op: Op, inputs: Sequence[Value], emit: Emit) -> Sequence[Value] | None:
        """The results of a call in terms of others that the back end runs better, or None to keep it."""
        return None

    def scratch_bytes(self, call: Any, rank: int) -> int:
        """The memory that a call's kernel takes on one thread, as far as that is known without a compiler."""
        return 0

    def evaluate(self, block: Block, arrays: Sequence[Any]) -> Sequence[Any]:
        """The blocks of a call's results, at once. Operands may be NumPy arrays, whatever the back end."""
        raise NotImplementedError

    def to_host(self, array: Any) -> np.ndarray:
        """An array of the back end, or a NumPy array, as a NumPy array that must not be written to."""
        raise NotImplementedError
