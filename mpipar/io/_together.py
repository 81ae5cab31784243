"""Files that all ranks use together: they name the same path, see the same contents, and raise the same errors."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from mpipar._base.digest import text_digest
from mpipar._base.errors import DTypeError, Error, FileError
from mpipar._ir.context import now
from mpipar._runtime.consensus import agree, from_one_rank, raising_together
from mpipar.io._errors import MissingFileError

Result = TypeVar("Result")
PathLike = str | os.PathLike[str]


@contextmanager
def together(doing: str) -> Iterator[None]:
    """`raising_together`, for a block that uses files. `doing` completes "cannot ..." in their errors."""
    with raising_together(doing), _as_file_error(doing):
        yield


def by_rank_zero(work: Callable[[], Result], doing: str) -> Result:
    """`from_one_rank`, for work on files that rank 0 does."""
    return from_one_rank(0, _as_file_error(doing)(work), doing)


@contextmanager
def _as_file_error(doing: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
        rank = now.engine.rank
        where = f" on rank {rank} (every rank must see the same files)" if rank and kind is MissingFileError else ""
        raise kind(f"cannot {doing}{where}: {error.strerror or error}") from error


def common_path(path: PathLike) -> Path:
    """`path`, which every rank must have passed. What any rank did to it before this call is visible to all."""
    if not isinstance(path, str | os.PathLike):
        raise DTypeError(f"expected the path of a file, not {type(path).__name__}")
    agree(text_digest(repr(os.path.normpath(path))), "the path of a file", "pass the same path on every rank")
    path = Path(path).expanduser()
    revalidate(path)
    return path


def revalidate(path: Path) -> None:
    """Make this host look `path` up afresh, after another host may have created or replaced it.

    An NFS client remembers for up to a minute that a name is absent, or which file it stands for. It forgets that
    when it sees that the folder has changed, and close-to-open consistency makes it check whenever a folder is opened.
    """
    for resolve in Path.absolute, os.path.realpath:  # the links on the way first, then where they lead
        with suppress(OSError):
            resolved = Path(resolve(path))
            for folder in (*reversed(resolved.parents), resolved):
                with suppress(OSError):
                    os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
