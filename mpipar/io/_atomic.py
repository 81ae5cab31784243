"""Replaces a file in one step, with contents that all ranks write."""

import glob
import os
import secrets
import shutil
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from mpipar._base.errors import FileError
from mpipar._ir.context import now
from mpipar.io._together import by_rank_zero, revalidate, together

_TOKEN_BYTES = 6


def replace_file(path: Path, extents: Iterable[tuple[int, np.ndarray | bytes]]) -> None:
    """Make `path` the bytes that the ranks give, each with its offset. No two ranks may give bytes of one page.

    All of it goes into a draft beside `path`, which is renamed once every rank has synced and closed it. So whenever
    the job or the machine stops, `path` is the old file or the new one. A dry run writes nothing.
    """
    if now.engine.root.records:
        return
    doing, remaining = f"write {path}", iter(extents)
    target, draft = by_rank_zero(lambda: _begin(path), doing)
    try:
        revalidate(target)
        with together(doing):
            try:
                _write(draft, remaining)
            except OSError:
                deque(remaining, maxlen=0)  # making the extents may be collective, and the other ranks go on
                raise
        replaced = by_rank_zero(lambda: _publish(draft, target), doing)
        revalidate(target)
        if replaced:
            # A mount that holds an NFSv4 delegation of the old file trusts its name until it reads the folder, and
            # the server recalls no delegation if the rename came from another mount with the same client ID.
            with suppress(OSError):
                os.listdir(target.parent)
    finally:
        with suppress(OSError):
            draft.unlink()


def _write(draft: Path, extents: Iterable[tuple[int, np.ndarray | bytes]]) -> None:
    """Through a memory map, a full disk would be a crash."""
    with open(os.open(draft, os.O_WRONLY), "wb", buffering=0) as file:
        for offset, data in extents:
            view, done = np.frombuffer(data, np.uint8).data, 0
            while done < len(view):
                done += os.pwrite(file.fileno(), view[done:], offset + done)
        os.fsync(file.fileno())


def _begin(path: Path) -> tuple[Path, Path]:
    """Remove the drafts of jobs that were killed, and start a new one. A link is followed, not replaced."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise FileError(f"cannot write {path}: it is a folder or a device; name a file")
    for stale in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 2 * _TOKEN_BYTES}.partial"):
        stale.unlink(missing_ok=True)
    draft = target.with_name(f".{target.name}.{secrets.token_hex(_TOKEN_BYTES)}.partial")
    draft.touch(exist_ok=False)
    return target, draft


def _publish(draft: Path, target: Path) -> bool:
    """Rename the draft, and say whether that replaced a file."""
    replaced = target.exists()
    with suppress(OSError):
        shutil.copymode(target, draft)
    os.replace(draft, target)
    with suppress(OSError):  # some file systems cannot sync a folder
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    return replaced
