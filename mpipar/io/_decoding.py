"""Reads a text file, which may be compressed, a piece at a time."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mpipar._base.errors import ArgumentError
from mpipar.io._errors import FormatError

_PIECE_CHARACTERS = 1 << 18
_COMPRESSIONS: dict[bytes, Any] = {rb"\x1f\x8b": gzip, rb"BZh\d1AY&SY": bz2, rb"\xfd7zXZ\x00": lzma}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",  # before UTF-16, whose mark starts it
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_UNDECODABLE = re.compile("[\ud800-\udfff]")
_UNDECODABLE_OR_NUL = re.compile("[\0\ud800-\udfff]")
"""Unless the caller names the encoding, a NUL is refused too: UTF-16 without a mark is often valid UTF-8."""
_CURE = "save it as UTF-8, or name its encoding, such as cp1252 or utf-16-le, or utf-8 to keep NUL bytes"


def pieces(path: Path, encoding: str | None) -> Iterator[str]:
    """The text of a file, uncompressed, without byte-order marks, and with every line end as a line feed.

    Without `encoding` it is in the one that its byte-order mark declares, or else in UTF-8.
    """
    with ExitStack() as stack:
        file = stack.enter_context(open(path, "rb"))
        try:
            for magic, module in _COMPRESSIONS.items():
                if re.match(magic, file.peek()):
                    file = stack.enter_context(io.BufferedReader(module.open(file)))
            declared = next((name for mark, name in _MARKS.items() if file.peek().startswith(mark)), "utf-8")
            yield from _decoded(file, encoding or declared, _UNDECODABLE if encoding else _UNDECODABLE_OR_NUL, path)
        except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
            raise FormatError(f"{path} is compressed, and truncated or damaged: {error}") from None


def _decoded(file: io.BufferedReader, encoding: str, refused: re.Pattern[str], path: Path) -> Iterator[str]:
    try:
        text, line = io.TextIOWrapper(file, encoding, "surrogateescape"), 1
    except LookupError:
        raise ArgumentError(f"there is no text encoding {encoding!r}; name one such as utf-8 or cp1252") from None
    try:
        while piece := text.read(_PIECE_CHARACTERS):
            if bad := refused.search(piece):
                line += piece.count("\n", 0, bad.start())
                raise FormatError(
                    f"{path} is not {encoding} text: line {line} has the byte 0x{ord(bad[0]) & 0xFF:02x}; {_CURE}"
                )
            line += piece.count("\n")
            yield piece.replace("\ufeff", "")
    except UnicodeError as error:
        reason = getattr(error, "reason", error)
        raise FormatError(f"{path} is truncated, or its encoding is not {encoding} ({reason}); {_CURE}") from None
    finally:
        text.close()
