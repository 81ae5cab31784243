"""A kernel with its arguments, ready for the driver."""

from collections.abc import Iterable
from typing import NamedTuple

from mpipar._compiler.program import View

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
