"""What can be wrong with a file."""

from collections.abc import Sequence

from mpipar._base.errors import Error, FileError

_LISTED = 8


class MissingFileError(FileError, FileNotFoundError):
    """The FileError that `except FileNotFoundError` catches too."""


class FormatError(Error, ValueError):
    """A file is damaged, of another kind, or does not fit what it is loaded into."""


def listed(names: Sequence[str]) -> str:
    """The first few of `names`, and how many more there are."""
    return ", ".join(names[:_LISTED]) + (f" and {len(names) - _LISTED} more" if len(names) > _LISTED else "")
