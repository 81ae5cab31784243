"""Keeps Python code from changing files: what it writes goes to a folder that is then removed."""

import builtins
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_SKIPPED = "mkdir", "rmdir", "remove", "unlink", "truncate", "chmod", "utime"
_SKIPPED_PAIRS = "rename", "replace", "link", "symlink"
_CHANGES = {"os.mkdir", "os.rmdir", "os.remove", "os.rename", "os.truncate", "sqlite3.connect"}
_open, _os_open, _stat, _savetxt = io.open, os.open, os.stat, np.savetxt


class _Overlay:
    def __init__(self, folder: str) -> None:
        caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", os.environ.get("HF_HOME") or folder
        self._folder, self._free = folder, tuple(os.path.realpath(path) + os.sep for path in (folder, *caches))
        self._copies: dict[str, str] = {}
        self._allowing = False

    def protects(self, path: Any) -> bool:
        """All but open files, devices, the temporary folder and caches of downloads."""
        if self._allowing or not isinstance(path, str | bytes | os.PathLike) or path == ":memory:":
            return False
        real = os.path.realpath(os.fsdecode(path))
        is_special = os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))
        return not is_special and not (real + os.sep).startswith(self._free)

    def open(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        return _open(self._instead(file, not set(mode).isdisjoint("wax+"), "w" not in mode), mode, *args, **kwargs)

    def os_open(self, path: Any, flags: int, *args: Any, **kwargs: Any) -> int:
        return _os_open(self._instead(path, bool(flags & _WRITING), not flags & os.O_TRUNC), flags, *args, **kwargs)

    def stat(self, path: Any, **kwargs: Any) -> os.stat_result:
        is_named = self._copies and isinstance(path, str | os.PathLike)
        return _stat(self._copies.get(os.path.realpath(path), path) if is_named else path, **kwargs)

    def savetxt(self, fname: Any, *args: Any, **kwargs: Any) -> None:
        """NumPy took hold of the real `open` for text files when it was imported."""
        _savetxt(self._instead(fname, writes=True, keeps=False), *args, **kwargs)

    def skipping(self, function: Callable[..., Any], paths: int) -> Callable[..., Any]:
        """`function`, which does nothing if one of its first `paths` arguments is protected."""

        def skipped(*args: Any, **kwargs: Any) -> None:
            named = [kwargs[key] for key in ("path", "src", "dst") if key in kwargs]
            if not any(map(self.protects, [*args[:paths], *named])):
                with patch.object(self, "_allowing", True):  # rmtree names files relative to an open folder
                    function(*args, **kwargs)

        return skipped

    def _instead(self, path: Any, writes: bool, keeps: bool) -> Any:
        if not self.protects(path):
            return path
        real = os.path.realpath(os.fsdecode(path))
        if writes and real not in self._copies:
            copy = os.path.join(self._folder, f"copy{len(self._copies)}")
            if keeps and os.path.isfile(real):
                shutil.copyfile(real, copy)
            self._copies[real] = copy
        return self._copies.get(real, path)


_active: list[_Overlay] = []


@cache
def _install_guard() -> None:
    """Code that took hold of the real functions earlier is refused instead. Audit hooks cannot be removed."""

    def guard(event: str, args: tuple[Any, ...]) -> None:
        changes = _active and (event in _CHANGES or (event == "open" and args[2] & _WRITING))
        if changes and _active[-1].protects(args[0]):
            raise PermissionError(f"a script may not change {args[0]} while it is only being planned")

    sys.addaudithook(guard)


@contextmanager
def writes_discarded() -> Iterator[None]:
    """Files opened for writing are private copies, which can be read back. Removing and renaming do nothing.

    This is a courtesy to well-meant scripts, not a sandbox: C libraries and child processes are not held back.
    """
    _install_guard()
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="mpipar-plan-"))
        overlay = _Overlay(folder)
        changes: list[tuple[Any, str, Any]] = [
            (builtins, "open", overlay.open),
            (io, "open", overlay.open),
            (os, "open", overlay.os_open),
            (os, "stat", overlay.stat),
            (np, "savetxt", overlay.savetxt),
            (shutil, "rmtree", overlay.skipping(shutil.rmtree, 1)),
            (tempfile, "tempdir", folder),
            (sys, "dont_write_bytecode", True),
            *((os, name, overlay.skipping(getattr(os, name), 1)) for name in _SKIPPED),
            *((os, name, overlay.skipping(getattr(os, name), 2)) for name in _SKIPPED_PAIRS),
        ]
        if accessor := getattr(Path, "_accessor", None):  # Python 3.10's pathlib keeps functions of its own
            changes += [(accessor, n, new) for owner, n, new in changes if owner in (io, os) and hasattr(accessor, n)]
            changes.append((accessor, "open", overlay.open))
        for change in changes:
            stack.enter_context(patch.object(*change))
        _active.append(overlay)
        stack.callback(_active.pop)
        yield
