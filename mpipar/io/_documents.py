"""The documents in a text file, a file of JSON Lines, or a folder of either."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from mpipar._base.errors import FileError
from mpipar.io._decoding import pieces
from mpipar.io._errors import FormatError, listed

_JSON_LINES = {".jsonl", ".ndjson", ".json"}
_KINDS = {dict: "an object", list: "an array", str: "a string", bool: "true or false", type(None): "null"}


class Documents:
    """Iterating gives each document as pieces of text.

    Attributes:
        are_several: Whether there may be more than one, so that their ends must be marked.
        warnings: What the user should know about the files that have been read so far.
    """

    def __init__(self, path: Path, encoding: str | None, fields: Sequence[str]) -> None:
        self._path, self._encoding, self._fields = path, encoding, fields
        self.are_several = bool(fields) or path.is_dir()
        self.warnings: dict[str, str] = {}

    def __iter__(self) -> Iterator[Iterable[str]]:
        for path in self._files():
            if path != self._path and not os.access(path, os.R_OK):
                raise FileError(f"cannot read {path}: it is a broken link, or not readable; remove it from the folder")
            if self._fields:
                yield from ([text] for text in self._records(path))
            else:
                yield self._whole(path)

    def _files(self) -> list[Path]:
        if not self._path.is_dir():
            return [self._path]
        files = list(_files_under(self._path, set()))
        wanted = [x for x in files if not self._fields or _suffixes(x) & _JSON_LINES]
        if not wanted:
            kind = "*.jsonl, *.ndjson or *.json" if self._fields else "files"
            raise FormatError(f"the folder {self._path} has no {kind}; name a file, or a folder with data in it")
        if skipped := sorted(map(str, set(files).difference(wanted))):
            self.warnings["skipped"] = f"skipped {listed(skipped)}: a field is read from *.jsonl, *.ndjson and *.json"
        return wanted

    def _whole(self, path: Path) -> Iterator[str]:
        for index, piece in enumerate(pieces(path, self._encoding)):
            if not index and ((names := _first_fields(piece)) or _suffixes(path) & _JSON_LINES):
                self.warnings.setdefault(
                    "raw",
                    f"{path} looks like JSON Lines, and is read as plain text with all its braces and quotes; name "
                    f"the field that has the text with field= or --field{f', one of {listed(names)}' * bool(names)}",
                )
            yield piece

    def _records(self, path: Path) -> Iterator[str]:
        for number, line in enumerate(_lines(pieces(path, self._encoding)), 1):
            if line.strip():
                yield _text_of(line, self._fields, f"{path}, line {number}")


def _files_under(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """In the order of their names, without hidden ones. A folder that several links lead to comes once."""
    seen.add(folder.resolve())
    for path in sorted(x for x in folder.iterdir() if not x.name.startswith(".")):
        if not path.is_dir():
            yield path
        elif path.resolve() not in seen:
            yield from _files_under(path, seen)


def _suffixes(path: Path) -> set[str]:
    return {suffix.lower() for suffix in path.suffixes}


def _first_fields(text: str) -> list[str]:
    """The keys of the first line, quoted, if it is a JSON object."""
    with suppress(ValueError, RecursionError):
        if isinstance(record := json.loads(text.lstrip().partition("\n")[0]), dict):
            return [*map(repr, record)]
    return []


def _lines(texts: Iterable[str]) -> Iterator[str]:
    begun: list[str] = []
    for text in texts:
        *ends, rest = text.split("\n")
        for end in ends:
            yield "".join([*begun, end])
            begun = []
        begun.append(rest)
    yield "".join(begun)


def _text_of(line: str, fields: Sequence[str], where: str) -> str:
    cure = "JSON Lines has one whole object on each line"
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise FormatError(f"{where} is not JSON ({reason}); {cure}") from None
    if not isinstance(record, dict):
        raise FormatError(f"{where} is {_KINDS.get(type(record), 'a number')}; {cure}")
    for field in fields:
        if field not in record:
            found = listed([*map(repr, record)]) or "none"
            raise FormatError(f"{where} has no field {field!r} (it has {found}); name one that every line has")
        if not isinstance(record[field], str):
            kind = _KINDS.get(type(record[field]), "a number")
            raise FormatError(f"{where}: {field!r} is {kind}; name a field that is a string on every line")
    text = "\n".join(record[field] for field in fields)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise FormatError(f"{where} has {text[error.start]!a}, which is half of a character; remove it") from None
    return text
