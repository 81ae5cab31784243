"""Compiles C with the system's compiler, and keeps the libraries on disk."""

import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from mpipar._backends.c.processor import features
from mpipar._backends.c.store import Store, stores
from mpipar._backends.interface import BuildError, RejectedSourceError

# Fast math is icx's default, but NaN and infinity must survive. Turning it off resets other flags, so they come later.
# Without contraction, a value that two kernels compute has the same bits in both, which the gradient of a maximum
# relies on.
_FLAGS = (
    "-O3 -shared -fPIC -pipe -w -fopenmp-simd -fno-fast-math -fno-math-errno -fno-trapping-math "
    "-fno-strict-aliasing -fwrapv -ffp-contract=off"
)
_TUNING = ("-march=native -mprefer-vector-width=512", "-march=native", "-mcpu=native", "")
_TRIES = 3
"""A signal that is meant for the job, such as a warning of preemption, also kills a running compiler."""
_PATIENCE_SECONDS = 60
"""After waiting this long for another process to build a library, this one does it too."""

_broken: dict[tuple[str, ...], str] = {}
"""Compilers that cannot even build an empty library, and what they said. They are not asked again."""


def compiler() -> list[str]:
    """The command that `CC` names, or `cc`."""
    spelling = os.environ.get("CC", "").strip() or "cc"
    with suppress(ValueError):
        command = shlex.split(spelling)
        if shutil.which(command[0]):
            return command
    raise BuildError(f"no C compiler was found as {spelling!r}")


def directory() -> Path:
    """Where new libraries are kept."""
    return _writable().folder


def warn_if_distrusted() -> None:
    """Warn, once, if the folder that is first choice exists but nothing may be loaded from it."""
    store = next(iter(stores()))
    if (problem := store.problem()) is not None and store.folder.is_dir():
        _warn_once(f"the kernel cache {store.folder} is not used, since {problem}; fix that, or set MPIPAR_CACHE")


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def build(sources: Sequence[str], options: Sequence[str] = ("",)) -> list[Path]:
    """A library for each source, with the first of `options` that the compiler takes.

    Ranks that want the same sources share the work: each first builds those that nobody else is building.
    """
    command, began = compiler(), time.monotonic()
    keys = [_key(source, command, options) for source in sources]
    missing, paths = dict(zip(keys, sources)), {}
    while missing:
        for key, source in list(missing.items()):
            insists = time.monotonic() - began > _PATIENCE_SECONDS
            if path := _find(key) or _build_once(key, source, command, options, insists):
                paths[key] = path
                del missing[key]
        if missing:
            time.sleep(0.01)
    return [paths[key] for key in keys]


def _key(source: str, command: list[str], options: Sequence[str]) -> str:
    """Hosts that share a home directory need not share an instruction set."""
    binary = os.stat(shutil.which(command[0]) or "")
    identity = source, command, _FLAGS, tuple(options), binary.st_size, binary.st_mtime_ns, features()
    return hashlib.blake2b(repr(identity).encode(), digest_size=16).hexdigest()


def _trusted() -> Iterator[Store]:
    return (store for store in stores() if store.problem() is None)


def _writable() -> Store:
    for store in _trusted():
        if store.is_writable():
            return store
    raise BuildError("there is no folder for compiled kernels; set MPIPAR_CACHE to one of your own")


def _find(key: str) -> Path | None:
    """A read-only cache still gives what it has."""
    for store in _trusted():
        if (path := store.find(key)) or store.is_writable():
            return path
    return None


def _build_once(key: str, source: str, command: list[str], options: Sequence[str], insists: bool) -> Path | None:
    """None if another process is at it."""
    with _writable().claim(key) as is_mine:
        if not is_mine and not insists:
            return None
        return _find(key) or _keep(key, _compile(source, command, options))


def _keep(key: str, library: bytes) -> Path:
    for store in filter(Store.is_writable, _trusted()):
        with suppress(OSError):
            return store.add(key, library)
    raise BuildError("there is no room for compiled kernels; free some, or set MPIPAR_CACHE")


def _compile(source: str, command: list[str], options: Sequence[str]) -> bytes:
    if tuple(command) in _broken:
        raise BuildError(_broken[tuple(command)])
    try:
        return _run(source, command, [f"{tuning} {option}" for option in options for tuning in _TUNING])
    except BuildError as rejection:
        try:
            _run("int nothing;", command, [""])
        except BuildError as error:
            _broken[tuple(command)] = str(error)
            raise error from None
        raise RejectedSourceError(
            f"a kernel does not compile, which is a bug in mpipar. Until it is fixed, set CC to another compiler, or "
            f"to 'none' to run on NumPy. {rejection}"
        ) from None


def _run(source: str, command: list[str], choices: Sequence[str]) -> bytes:
    try:
        with tempfile.TemporaryDirectory(prefix="mpipar-") as folder:
            output = Path(folder, "kernels.so")
            for flags in choices:
                arguments = [*command, *f"{_FLAGS} {flags}".split(), "-x", "c", "-", "-o", str(output), "-lm"]
                for _ in range(_TRIES):
                    done = subprocess.run(arguments, input=source, text=True, errors="replace", capture_output=True)
                    if done.returncode >= 0:
                        break
                if not done.returncode and output.exists():
                    return output.read_bytes()
            said = done.stderr.strip()[:2000] or f"exit code {done.returncode}, and no library"
    except OSError as error:
        said = error.strerror or str(error)
    raise BuildError(f"{command[0]} failed: {said}")
