"""Work that can fail on one rank alone, such as reading a file, made to fail on all of them."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from mpipar._base.errors import DTypeError, Error, MismatchError
from mpipar._ir.context import now
from mpipar._tensor.distribute import from_all_ranks
from mpipar.io._errors import FileError, MissingFileError

Result = TypeVar("Result")
PathLike = str | os.PathLike[str]


@contextmanager
def together(doing: str) -> Iterator[None]:
    """Run a block that does not communicate. If it fails on any rank, all raise the error of the first such rank.

    `doing` completes "cannot ...", for errors of the operating system.
    """
    problem: Error | None = None
    cause: OSError | None = None
    try:
        yield
    except Error as error:
        problem = error
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
        rank = now.engine.rank
        where = f" on rank {rank} (every rank must see the same files)" if rank and kind is MissingFileError else ""
        problem, cause = kind(f"cannot {doing}{where}: {error.strerror or error}"), error
    for found in from_all_ranks(problem, doing):
        if found is not None:
            raise found from cause or (problem and problem.__cause__)


def by_rank_zero(work: Callable[[], Result], doing: str) -> Result:
    """Call `work` on rank 0 alone, and give every rank its small result or its error."""
    with together(doing):
        result = work() if now.engine.rank == 0 or now.engine.records else None
    return from_all_ranks(result, doing)[0]


def agree(item: object, what: str, cure: str) -> None:
    """Raise on every rank unless all have an equal, small `item`."""
    items = from_all_ranks(item, what)
    for rank, other in enumerate(items):
        if other != items[0]:
            raise MismatchError(f"ranks 0 and {rank} disagree on {what}; {cure}")


def common_path(path: PathLike) -> Path:
    """`path`, which every rank must have passed. What any rank did to it before this call is visible to all."""
    if not isinstance(path, str | os.PathLike):
        raise DTypeError(f"expected the path of a file, not {type(path).__name__}")
    agree(os.path.normpath(path), "the path of a file", "pass the same path on every rank")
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
