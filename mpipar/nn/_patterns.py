"""Patterns over dotted paths: `*` is one component, and `**` is any number of them."""

import difflib
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from mpipar._base.errors import DTypeError


def matching(pattern: str, paths: Iterable[str]) -> list[str]:
    """The paths that `pattern` matches."""
    if not isinstance(pattern, str):
        raise DTypeError(f"a pattern is a dotted path, such as 'blocks.*.up', not {type(pattern).__name__}")
    wanted = _components(pattern)
    return [path for path in paths if _matches(wanted, _components(path))]


def advice(pattern: str, paths: Iterable[str]) -> str:
    """The cure for a pattern that matches none of `paths`."""
    near = difflib.get_close_matches(pattern, list(paths), 3, 0)
    return f"`*` is one component of paths like {near}, and `**` is any number"


def _components(path: str) -> list[str]:
    return path.split(".") if path else []


def _matches(wanted: Sequence[str], parts: Sequence[str]) -> bool:
    if not wanted:
        return not parts
    if wanted[0] == "**":
        return any(_matches(wanted[1:], parts[skipped:]) for skipped in range(len(parts) + 1))
    return bool(parts) and fnmatchcase(parts[0], wanted[0]) and _matches(wanted[1:], parts[1:])
