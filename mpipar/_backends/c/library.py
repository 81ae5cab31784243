"""Puts kernels together into libraries and loads them."""

import _ctypes
import ctypes
import weakref
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from mpipar._backends.c.cache import build

_FIXED = "common.h", "elements.h", "driver.c", "gemm.c", "attention.c"
_KERNELS_PER_LIBRARY = 8
"""Few enough that ranks can share out a plan's kernels, and enough to be worth starting the compiler."""


@cache
def _text(*names: str) -> str:
    return "\n".join((Path(__file__).with_name("c") / name).read_text() for name in names)


@cache
def fixed() -> ctypes.CDLL:
    """The driver and the hand-written kernels. Threads need OpenMP, without which shares run one after another."""
    (path,) = build([_text(*_FIXED)], ["-ffp-contract=fast -fopenmp", "-ffp-contract=fast"])
    library = ctypes.CDLL(str(path))
    library.run.argtypes, library.run.restype = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p], None
    return library


@cache
def fixed_number(name: str) -> int:
    """A constant of the fixed library."""
    return ctypes.c_int64.in_dll(fixed(), name).value


def function_source(body: str, name: str) -> str:
    """A generated kernel as an indented C function."""
    lines, depth = [f"KERNEL({name}) {{"], 1
    for line in filter(None, body.splitlines()):
        depth -= line.startswith("}")
        lines.append("    " * depth + line)
        depth += line.endswith("{")
    return "\n".join([*lines, "}", ""])


class Library:
    """The addresses of a plan's kernels, by their bodies. The libraries are unloaded with this object."""

    def __init__(self, generated: Iterable[str]) -> None:
        bodies = list(dict.fromkeys(generated))
        groups = [bodies[at : at + _KERNELS_PER_LIBRARY] for at in range(0, len(bodies), _KERNELS_PER_LIBRARY)]
        prelude = _text("common.h", "elements.h")
        sources = [prelude + "".join(function_source(b, f"k{i}") for i, b in enumerate(group)) for group in groups]
        self._addresses: dict[str, int] = {}
        for group, path in zip(groups, build(sources)):
            handle = _ctypes.dlopen(str(path))
            weakref.finalize(self, _ctypes.dlclose, handle).atexit = False
            self._addresses.update((body, _ctypes.dlsym(handle, f"k{index}")) for index, body in enumerate(group))

    def address(self, body: str) -> int:
        """Where a generated or a fixed kernel is."""
        return self._addresses.get(body) or _ctypes.dlsym(fixed()._handle, body)
