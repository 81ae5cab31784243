"""Replaces a file in one step, with contents that all ranks write."""

import glob
import os
import secrets
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from mpipar._graph.context import now
from mpipar.io._errors import FileError
from mpipar.io._together import by_rank_zero, together

_TOKEN_BYTES = 6


def replace_file(path: Path, head: bytes, fill: Callable[[int, int], None] | None = None) -> None:
    """Make `path` rank 0's `head`, followed by what each rank's `fill(descriptor, len(head))` writes after it.

    All of it goes into a draft beside `path`, which is renamed once every rank's part is on the disk. So whenever
    the job or the machine stops, `path` is the old file or the new one. A dry run writes nothing.
    """
    if now.engine.root.records:
        return
    doing = f"write {path}"
    target, draft, start = by_rank_zero(lambda: _begin(path, head), doing)
    try:
        with together(doing):
            if fill is not None:
                with open(os.open(draft, os.O_WRONLY), "wb", buffering=0) as file:
                    fill(file.fileno(), start)
                    os.fsync(file.fileno())
        by_rank_zero(lambda: _publish(draft, target), doing)
    finally:
        with suppress(OSError):
            draft.unlink()


def _begin(path: Path, head: bytes) -> tuple[Path, Path, int]:
    """Remove the drafts of jobs that were killed, and start a new one. A link is followed, not replaced."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise FileError(f"cannot write {path}: it is a folder or a device; name a file")
    for stale in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 2 * _TOKEN_BYTES}.partial"):
        stale.unlink(missing_ok=True)
    draft = target.with_name(f".{target.name}.{secrets.token_hex(_TOKEN_BYTES)}.partial")
    try:
        with open(draft, "xb") as file:
            file.write(head)
            file.flush()
            os.fsync(file.fileno())
    except OSError:
        draft.unlink(missing_ok=True)
        raise
    return target, draft, len(head)


def _publish(draft: Path, target: Path) -> None:
    with suppress(OSError):
        shutil.copymode(target, draft)
    os.replace(draft, target)
    with suppress(OSError):  # some file systems cannot sync a folder
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
