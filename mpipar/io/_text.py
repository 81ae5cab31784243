"""A text file as tokens that no rank holds in memory."""

import platform
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from mpipar._ir.context import now
from mpipar._runtime.consensus import agree, from_all_ranks
from mpipar.io._decoding import pieces
from mpipar.io._errors import FormatError
from mpipar.io._together import PathLike, common_path, together
from mpipar.io._tokenizer import Tokenizer

_UP_TO_A_WORD_END = re.compile(r".*\S(?=\s)", re.DOTALL)


def load_text(path: PathLike, tokenizer: Tokenizer | None = None, encoding: str | None = None) -> np.ndarray:
    """The tokens of a text file, as a read-only memory map. One rank on each host reads the file.

    The file is UTF-8, unless `encoding` or a byte-order mark says otherwise. Windows or old Mac line ends, and gzip,
    bzip2 or xz give the tokens of the plain file. Unless the file is already its own tokens, they are written to the
    host's temporary folder.

    Args:
        path: The file.
        tokenizer: By default, the bytes of UTF-8.
        encoding: Such as `"cp1252"` or `"utf-16-le"`. It is never guessed, and it overrides a byte-order mark.
    """
    path, tokenizer = common_path(path), tokenizer or Tokenizer()
    rank, doing = now.engine.rank, f"read {path}"
    reader = rank if now.engine.records else from_all_ranks(platform.node(), doing).index(platform.node())
    with ExitStack() as stack:
        source = path
        with together(doing):
            if rank == reader and not (tokenizer._model is None and _is_plain(path, encoding)):
                copy = stack.enter_context(tempfile.NamedTemporaryFile(prefix="mpipar-tokens-"))
                copy.writelines(tokenizer.encode(piece).data for piece in _whole_words(pieces(path, encoding)))
                copy.flush()
                source = Path(copy.name)
        source = from_all_ranks(source, doing)[reader]
        with together(doing):
            if not source.stat().st_size:
                raise FormatError(f"{path} is empty; name a file that has text in it")
            tokens = np.memmap(source, tokenizer.encode("").dtype, "r")
    agree(len(tokens), f"the length of {path}", "every host needs the same file")
    return tokens


def _is_plain(path: Path, encoding: str | None) -> bool:
    """Whether the file's bytes are the UTF-8 of its text."""
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        same = all(file.read(len(data)) == data for data in map(str.encode, pieces(path, encoding)))
        return same and not file.read(1)


def _whole_words(texts: Iterator[str]) -> Iterator[str]:
    """The same text, cut only where a word meets white space, which no token of GPT-2 spans."""
    rest = ""
    for text in texts:
        found = _UP_TO_A_WORD_END.match(text)
        end = found.end() if found else len(text)
        yield rest + text[:end]
        rest = text[end:]
    yield rest
