"""Folders of compiled libraries. What is loaded from them runs as this user, so each file is checked first."""

import atexit
import hashlib
import os
import re
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import filelock
import platformdirs

MAX_BYTES = 256 << 20
"""Beyond this, the libraries that have been unused for longest are deleted."""

_SEAL_BYTES = 16
_IN_USE_SECONDS = 600
"""A file that was used more recently may be about to be loaded, or still be being written."""
_WRITES_PER_PRUNING = 200
_OURS = re.compile(r"[0-9a-f]{32}\.(so|lock|\w+\.tmp)")


class Store:
    """One folder, with a library for each key."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._writes = folder, 0

    def problem(self) -> str | None:
        """Make the folder if need be. Then say why nothing may be loaded from it, if so."""
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder = self.folder.resolve()
            if not _is_private(folder.stat()):
                return "other users can write to it"
            for parent in folder.parents:
                if parent.stat().st_mode & (stat.S_IWOTH | stat.S_ISVTX) == stat.S_IWOTH:
                    return f"other users can write to {parent}"
            if os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0):
                return "its file system is mounted noexec"
        except OSError as error:
            return error.strerror
        return None

    def is_writable(self) -> bool:
        """Whether libraries may be added."""
        return os.access(self.folder, os.W_OK)

    def find(self, key: str) -> Path | None:
        """The library, if it is there, whole, and nobody else can have changed it."""
        path = self.folder / f"{key}.so"
        try:
            status = path.lstat()
            if not stat.S_ISREG(status.st_mode) or not _is_private(status):
                return None
            content = path.read_bytes()
        except OSError:
            return None
        if content != _sealed(key, content[:-_SEAL_BYTES]):
            return None
        with suppress(OSError):
            os.utime(path)
        return path

    def add(self, key: str, library: bytes) -> Path:
        """Write a library, so that others see all of it or nothing. Raises OSError if the folder takes none."""
        descriptor, partial = tempfile.mkstemp(".tmp", f"{key}.", self.folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(_sealed(key, library))
            path = Path(partial).replace(self.folder / f"{key}.so")
        finally:
            Path(partial).unlink(missing_ok=True)
        if not self._writes % _WRITES_PER_PRUNING:
            self._prune()
        self._writes += 1
        return path

    @contextmanager
    def claim(self, key: str) -> Iterator[bool]:
        """Gives False if another process is building the library. It only saves work: nothing depends on it."""
        path = self.folder / f"{key}.lock"
        with ExitStack() as held:
            is_mine = True
            try:
                held.enter_context(filelock.FileLock(path, timeout=0, mode=0o600))
            except filelock.Timeout:
                is_mine = False
            except (OSError, NotImplementedError):  # a full disk, or a file system without locks
                pass
            try:
                yield is_mine
            finally:
                if is_mine:
                    with suppress(OSError):
                        path.unlink()

    def _prune(self) -> None:
        files = []
        for entry in os.scandir(self.folder):
            with suppress(OSError):
                if _OURS.fullmatch(entry.name):
                    files.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
        kept = 0
        for used, size, path in sorted(files, reverse=True):
            kept += size
            if time.time() - used > _IN_USE_SECONDS and (kept > MAX_BYTES or not path.endswith(".so")):
                with suppress(OSError):
                    os.unlink(path)


def stores() -> Iterator[Store]:
    """The user's cache, then a folder of the user's among the temporary files, then one of this process alone."""
    chosen = os.environ.get("MPIPAR_CACHE") or platformdirs.user_cache_dir("mpipar")
    yield _store(os.path.abspath(os.path.expanduser(chosen)))
    with suppress(OSError):
        shared = f"{tempfile.gettempdir()}/mpipar-{os.geteuid()}"
        if not os.path.islink(shared):
            yield _store(shared)
        yield _own_store()


@cache
def _store(folder: str) -> Store:
    return Store(Path(os.path.realpath(folder)))


@cache
def _own_store() -> Store:
    folder = tempfile.mkdtemp(prefix="mpipar-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return _store(folder)


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _sealed(key: str, library: bytes) -> bytes:
    """With a checksum at the end, which the loader ignores. Loading a truncated library is a bus error."""
    return library + hashlib.blake2b(library, key=key.encode(), digest_size=_SEAL_BYTES).digest()
