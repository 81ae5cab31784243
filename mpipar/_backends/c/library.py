"""Puts kernels together into libraries and loads them."""

import _ctypes
import ctypes
import re
import weakref
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple

from mpipar._backends.c.cache import build
from mpipar._backends.c.tiles import Mode

_KERNELS_PER_LIBRARY = 8
"""Few enough that ranks can share out a plan's kernels, and enough to be worth starting the compiler."""


class Fixed(NamedTuple):
    """A hand-written kernel. Each file is compiled, in each mode, when a plan first needs it."""

    file: str
    name: str
    mode: Mode | None = None


_loaded: dict[tuple[str, Mode | None], int] = {}
"""The handles of the hand-written libraries, which stay loaded."""


@cache
def _text(name: str) -> str:
    """A C file, with the files that it includes."""
    text = (Path(__file__).with_name("c") / name).read_text()
    return re.sub(r'^#include "(.+)"', lambda match: _text(match[1]), text, flags=re.MULTILINE)


def _prelude() -> str:
    return _text("common.h") + _text("elements.h")


def fixed_source(file: str, mode: Mode | None) -> str:
    """All the C of a hand-written library."""
    return (f"#define {mode.name}\n" if mode else "") + _prelude() + _text(file)


@cache
def driver() -> ctypes.CDLL:
    """What runs tables of kernels. Threads need OpenMP, without which shares run one after another."""
    (path,) = build([_text("common.h") + _text("driver.c")], ["-fopenmp", ""])
    library = ctypes.CDLL(str(path))
    library.run.argtypes, library.run.restype = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p], None
    return library


def function_source(body: str, name: str) -> str:
    """A generated kernel as an indented C function."""
    lines, depth = [f"KERNEL({name}) {{"], 1
    for line in filter(None, body.splitlines()):
        depth -= line.startswith("}")
        lines.append("    " * depth + line)
        depth += line.endswith("{")
    return "\n".join([*lines, "}", ""])


class Library:
    """The addresses of a plan's kernels, by their bodies. The generated ones are unloaded with this object."""

    def __init__(self, bodies: Iterable[str | Fixed]) -> None:
        distinct = list(dict.fromkeys(bodies))
        self._addresses: dict[str | Fixed, int] = {}
        with ThreadPoolExecutor(1) as pool:  # with an empty cache, two compilers run at once
            fixed = pool.submit(self._load_fixed, [body for body in distinct if isinstance(body, Fixed)])
            self._load_generated([body for body in distinct if isinstance(body, str)])
            driver()
            fixed.result()

    def address(self, body: str | Fixed) -> int:
        """Where a kernel is."""
        return self._addresses[body]

    def _load_fixed(self, kernels: Sequence[Fixed]) -> None:
        missing = [key for key in dict.fromkeys((x.file, x.mode) for x in kernels) if key not in _loaded]
        paths = build([fixed_source(*key) for key in missing], ["-ffp-contract=fast"])
        _loaded.update((key, _ctypes.dlopen(str(path))) for key, path in zip(missing, paths))
        self._addresses.update({x: _ctypes.dlsym(_loaded[x.file, x.mode], x.name) for x in kernels})

    def _load_generated(self, bodies: Sequence[str]) -> None:
        groups = [bodies[at : at + _KERNELS_PER_LIBRARY] for at in range(0, len(bodies), _KERNELS_PER_LIBRARY)]
        sources = [_prelude() + "".join(function_source(b, f"k{i}") for i, b in enumerate(group)) for group in groups]
        for group, path in zip(groups, build(sources)):
            handle = _ctypes.dlopen(str(path))
            weakref.finalize(self, _ctypes.dlclose, handle).atexit = False
            self._addresses.update({body: _ctypes.dlsym(handle, f"k{index}") for index, body in enumerate(group)})
