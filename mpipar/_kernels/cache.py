"""Compiles C with the system's compiler, and keeps the libraries on disk."""

import fcntl
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path

# Never -ffast-math: NaN and infinity must survive. Without contraction, a value that two kernels compute has the
# same bits in both, which the gradient of a maximum relies on.
_FLAGS = (
    "-O3 -shared -fPIC -pipe -w -fopenmp-simd -fno-math-errno -fno-trapping-math -fno-strict-aliasing -fwrapv "
    "-ffp-contract=off"
)
_TUNING = ("-march=native -mprefer-vector-width=512", "-march=native", "-mcpu=native", "")


class BuildError(Exception):
    """There is no compiler, or it failed."""


def compiler() -> list[str]:
    """The command that `CC` names, or `cc`."""
    command = shlex.split(os.environ.get("CC") or "cc")
    if not shutil.which(command[0]):
        raise BuildError(f"no C compiler was found as {command[0]!r}")
    return command


def directory() -> Path:
    """Where libraries are kept."""
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    path = Path(os.environ.get("MPIPAR_CACHE") or Path(base) / "mpipar")
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


def build(sources: Sequence[str], options: Sequence[str] = ("",)) -> list[Path]:
    """A library for each source, with the first of `options` that the compiler takes.

    Ranks that want the same sources share the work: each first builds those that nobody else is building.
    """
    command = compiler()
    paths = [directory() / f"{_key(source, command, options)}.so" for source in sources]
    for blocking in (False, True):
        for source, path in zip(sources, paths):
            if not path.exists():
                _build_once(source, path, command, options, blocking)
    return paths


def _key(source: str, command: list[str], options: Sequence[str]) -> str:
    binary = os.stat(shutil.which(command[0]) or "")
    identity = source, command, _FLAGS, tuple(options), binary.st_size, binary.st_mtime_ns, _processor()
    return hashlib.blake2b(repr(identity).encode(), digest_size=16).hexdigest()


@cache
def _processor() -> str:
    """Hosts that share a home directory need not share an instruction set."""
    try:
        with open("/proc/cpuinfo") as info:
            return next(line for line in info if line.startswith(("flags", "Features")))
    except (OSError, StopIteration):
        return platform.machine() + platform.processor()


def _build_once(source: str, path: Path, command: list[str], options: Sequence[str], blocking: bool) -> None:
    with path.with_suffix(".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | (0 if blocking else fcntl.LOCK_NB))
        except BlockingIOError:
            return
        if path.exists():
            return
        partial = path.with_suffix(f".{os.getpid()}.tmp")
        for flags in (f"{_FLAGS} {tuning} {option}" for option in options for tuning in _TUNING):
            arguments = [*command, *flags.split(), "-x", "c", "-", "-o", str(partial), "-lm"]
            done = subprocess.run(arguments, input=source, text=True, capture_output=True)
            if not done.returncode:
                partial.replace(path)
                return
        raise BuildError(f"{command[0]} failed: {done.stderr.strip()[:2000]}")
