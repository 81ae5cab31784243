"""Kernels with their arguments, ready for the driver, and the patterns that make them."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from mpipar._backends.c.library import Fixed
from mpipar._compiler.program import Call, View
from mpipar._compiler.target import Pattern, ResultOrder
from mpipar._ir.graph import Node, Value
from mpipar._ir.primitive import Primitive

_ELEMENTS_PER_THREAD = 1 << 15


class Launch(NamedTuple):
    """The kernel gets the scratch memory and then `views` as its arrays."""

    body: str | Fixed
    """The C statements of a generated kernel, in which is no name that a user chose, or a hand-written kernel."""
    views: list[View]
    numbers: list[int]
    parts: int = 1
    """With none, it is not run by the driver, but by the kernel that it comes `first` for."""
    combines: bool = False
    scratch_bytes: int = 0
    first: "Launch | None" = None
    """A kernel that runs before this one, in the same scratch memory."""
    is_fallback: bool = False
    """Whether this one runs only if `first` gives up."""

    def in_order(self) -> list["Launch"]:
        """All the kernels that it runs."""
        return [self] if self.first is None else [self.first, self]


def shares(elements: int, threads: int) -> int:
    """How many threads this much work is worth."""
    return max(1, min(threads, elements // _ELEMENTS_PER_THREAD))


def scratch_bytes(launches: Iterable[Launch]) -> int:
    """The scratch memory of kernels that run one after another."""
    return max((kernel.scratch_bytes for launch in launches for kernel in launch.in_order()), default=0)


class KernelPattern(Pattern):
    """A pattern of the C back end. To add a kernel, subclass it and list it in `CBackend.patterns`."""

    def lower(self, call: Call, rank: int, threads: int) -> Launch | None:
        """The kernel for one rank's call, or None to leave it to NumPy. Needs no compiler."""
        raise NotImplementedError


class SingleCall(KernelPattern):
    """Matches each call of some primitives."""

    def __init__(
        self,
        primitives: Container[Primitive],
        lower: Callable[..., Launch | None],
        result_order: ResultOrder = ResultOrder.FIXED,
    ) -> None:
        self._primitives, self._lower, self.result_order = primitives, lower, result_order

    def match(self, node: Node, uses: Mapping[Value, int]) -> Sequence[Node] | None:
        """The node alone."""
        return [node] if node.op.primitive in self._primitives else None

    def lower(self, call: Call, rank: int, threads: int) -> Launch | None:
        """What the function makes of it."""
        return self._lower(call, rank, threads)
