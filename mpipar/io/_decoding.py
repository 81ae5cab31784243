"""Reads a text file, however it was saved, a piece at a time."""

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
_SNIFFED_BYTES = 4096
_COMPRESSIONS: dict[bytes, Any] = {rb"\x1f\x8b": gzip, rb"BZh\d1AY&SY": bz2, rb"\xfd7zXZ\x00": lzma}
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",  # before UTF-16, whose mark starts it
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_CURE = "save it as UTF-8, or name its encoding, such as cp1252"


def pieces(path: Path, encoding: str | None) -> Iterator[str]:
    """The text of a file, uncompressed, without byte-order marks, and with every line end as a line feed."""
    with ExitStack() as stack:
        file = stack.enter_context(open(path, "rb"))
        try:
            for magic, module in _COMPRESSIONS.items():
                if re.match(magic, file.peek()):
                    file = stack.enter_context(io.BufferedReader(module.open(file)))
            yield from _decoded(file, _encoding_of(file.peek()[:_SNIFFED_BYTES], encoding), path)
        except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
            raise FormatError(f"{path} is compressed, and truncated or damaged: {error}") from None


def _encoding_of(start: bytes, given: str | None) -> str:
    """A mark decides, then the caller. UTF-16 without one shows by zero bytes that are nearly all on one side."""
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    if given is not None:
        return given
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > max(len(start) // 40, 8 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def _decoded(file: io.BufferedReader, encoding: str, path: Path) -> Iterator[str]:
    try:
        text, line = io.TextIOWrapper(file, encoding, "surrogateescape"), 1
    except LookupError:
        raise ArgumentError(f"there is no text encoding {encoding!r}; name one such as utf-8 or cp1252") from None
    try:
        while piece := text.read(_PIECE_CHARACTERS):
            if bad := _NOT_TEXT.search(piece):
                line += piece.count("\n", 0, bad.start())
                raise FormatError(
                    f"{path} is not {encoding} text, and its encoding cannot be told: line {line} has the byte "
                    f"0x{ord(bad[0]) & 0xFF:02x}; {_CURE}"
                )
            line += piece.count("\n")
            yield piece.replace("\ufeff", "")
    except UnicodeError as error:
        reason = getattr(error, "reason", error)
        raise FormatError(f"{path} is truncated, or its encoding is not {encoding} ({reason}); {_CURE}") from None
