"""Text files as tokens that no rank holds in memory."""

import platform
import re
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from mpipar._base.errors import ArgumentError
from mpipar._ir.context import now
from mpipar._runtime.consensus import agree, from_all_ranks
from mpipar.io._documents import Documents
from mpipar.io._errors import FormatError
from mpipar.io._together import PathLike, common_path, together
from mpipar.io._tokenizer import Tokenizer

_UP_TO_A_WORD_END = re.compile(r".*\w(?=\s)|.*\S(?=\s)", re.DOTALL)


def load_text(
    path: PathLike,
    tokenizer: Tokenizer | None = None,
    encoding: str | None = None,
    field: str | Sequence[str] | None = None,
) -> np.ndarray:
    """The tokens of a text file, or of a folder of them, as a read-only memory map. One rank on each host reads.

    The file is UTF-8, unless `encoding` or a byte-order mark says otherwise. Windows or old Mac line ends, and gzip,
    bzip2 or xz give the tokens of the plain file. Unless the file is already its own tokens, they are written to the
    host's temporary folder.

    Args:
        path: The file, or a folder. Each file in it, at any depth, is a document, unless it is hidden.
        tokenizer: By default, the bytes of UTF-8.
        encoding: Such as `"cp1252"` or `"utf-16-le"`. It is never guessed, and it overrides a byte-order mark.
        field: The files are JSON Lines, and this field of each line is a document. Several are joined by line feeds.
            A document is followed by the tokenizer's `eos` or, if it has none, by an empty line.
    """
    fields: list[Any] = [] if field is None else list(field) if isinstance(field, list | tuple) else [field]
    if not all(isinstance(name, str) for name in fields):
        raise ArgumentError(f"field is the name of a field of JSON Lines, or a list of such, not {field!r}")
    path, tokenizer = common_path(path), tokenizer or Tokenizer()
    rank, doing = now.engine.rank, f"read {path}"
    reader = rank if now.engine.records else from_all_ranks(platform.node(), doing).index(platform.node())
    with ExitStack() as stack:
        source = path
        with together(doing):
            documents = Documents(path, encoding, fields)
            if rank == reader and not (tokenizer._model is None and _is_plain(path, documents)):
                copy = stack.enter_context(tempfile.NamedTemporaryFile(prefix="mpipar-tokens-"))
                copy.writelines(tokens.data for tokens in _encoded(documents, tokenizer))
                copy.flush()
                source = Path(copy.name)
        source = from_all_ranks(source, doing)[reader]
        with together(doing):
            if not source.stat().st_size:
                raise FormatError(f"{path} is empty; name a file that has text in it")
            tokens = np.memmap(source, tokenizer.encode("").dtype, "r")
    agree(len(tokens), f"the length of {path}", "every host needs the same file")
    for warning in documents.warnings.values() if rank == 0 else ():
        warnings.warn(warning, stacklevel=2)
    return tokens


def _encoded(documents: Documents, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    end = tokenizer.encode("\n\n") if tokenizer.eos is None else np.array([tokenizer.eos], np.int32)
    for document in documents:
        is_empty = True
        for text in filter(None, _whole_words(document)):
            is_empty = False
            yield tokenizer.encode(text)
        if documents.are_several and not is_empty:
            yield end


def _is_plain(path: Path, documents: Documents) -> bool:
    """Whether the file's bytes are the UTF-8 of its text."""
    if documents.are_several or not path.is_file():
        return False
    with open(path, "rb") as file:
        same = all(file.read(len(data)) == data for data in map(str.encode, next(iter(documents))))
        return same and not file.read(1)


def _whole_words(texts: Iterable[str]) -> Iterator[str]:
    """The same text in as many pieces, cut only where a word meets white space, which no token spans."""
    rest = ""
    for text in texts:
        found = _UP_TO_A_WORD_END.match(rest)
        end = found.end() if found else len(rest)
        yield rest[:end]
        rest = rest[end:] + text
    yield rest
