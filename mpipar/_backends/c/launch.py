"""Kernels with their arguments, ready for the driver, and the patterns that make them."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from mpipar._compiler.program import Call, View
from mpipar._compiler.target import Pattern
from mpipar._ir.graph import Node, Value
from mpipar._ir.primitive import Primitive

_ELEMENTS_PER_THREAD = 1 << 15


class Launch(NamedTuple):
    """The kernel gets the scratch memory and then `views` as its arrays."""

    body: str
    """The C statements of a generated kernel, or the name of a fixed one. No name that a user chose is in it."""
    views: list[View]
    numbers: list[int]
    parts: int = 1
    combines: bool = False
    scratch_bytes: int = 0


def shares(elements: int, threads: int) -> int:
    """How many threads this much work is worth."""
    return max(1, min(threads, elements // _ELEMENTS_PER_THREAD))


def scratch_bytes(launches: Iterable[Launch]) -> int:
    """The scratch memory of kernels that run one after another."""
    return max((launch.scratch_bytes for launch in launches), default=0)


class KernelPattern(Pattern):
    """A pattern of the C back end. To add a kernel, subclass it and list it in `CBackend.patterns`."""

    is_generated = True
    """Whether its launches have C statements, and not the name of a hand-written kernel."""
    needs_library = False
    """Whether `lower` asks the compiled library, so that it cannot be called just to describe a plan."""

    def lower(self, call: Call, rank: int, threads: int) -> Launch | None:
        """The kernel for one rank's call, or None to leave it to NumPy."""
        raise NotImplementedError


class SingleCall(KernelPattern):
    """Matches each call of some primitives."""

    def __init__(
        self, primitives: Container[Primitive], lower: Callable[..., Launch | None], is_generated: bool = True
    ) -> None:
        self._primitives, self._lower, self.is_generated = primitives, lower, is_generated

    def match(self, node: Node, uses: Mapping[Value, int]) -> Sequence[Node] | None:
        """The node alone."""
        return [node] if node.op.primitive in self._primitives else None

    def lower(self, call: Call, rank: int, threads: int) -> Launch | None:
        """What the function makes of it."""
        return self._lower(call, rank, threads)
