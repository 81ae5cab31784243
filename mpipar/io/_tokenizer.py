"""Text to tokens and back."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from mpipar._base.errors import ArgumentError
from mpipar.io._errors import FormatError
from mpipar.io._hub import model_folder, optional_package, read_json, write_into
from mpipar.io._together import PathLike, together

_FILE = "tokenizer.json"


class Tokenizer:
    """Turns text into tokens and back. `Tokenizer()` gives the bytes of UTF-8; `from_pretrained` a model's tokens.

    Attributes:
        vocab_size: The number of different tokens.
    """

    def __init__(self) -> None:
        self.vocab_size = 256
        self._model: Any = None
        self._description = ""

    @classmethod
    def from_pretrained(cls, name_or_folder: PathLike) -> "Tokenizer":
        """The `tokenizer.json` of a folder, or of a model on the Hugging Face Hub. Needs the extra `hub`."""
        path, tokenizer = model_folder(name_or_folder, [_FILE]) / _FILE, cls()
        with together(f"read {path}"):
            package, settings = optional_package("tokenizers"), read_json(path) | {"truncation": None, "padding": None}
            tokenizer._description = json.dumps(settings, ensure_ascii=False)
            try:
                model = package.Tokenizer.from_str(tokenizer._description)
                tokenizer._model = model.compile() if hasattr(model, "compile") else model  # from tokenizers 1.0 on
            except Exception as error:  # the package raises nothing narrower
                raise FormatError(f"{path} does not describe a tokenizer: {error}") from None
        tokenizer.vocab_size = tokenizer._model.get_vocab_size()
        return tokenizer

    def save_pretrained(self, folder: PathLike) -> None:
        """Write `tokenizer.json` into a model's folder."""
        if self._model is None:
            raise ArgumentError("a tokenizer of bytes has nothing to save; make it again with Tokenizer()")
        write_into(folder, _FILE, self._description)

    def encode(self, text: str) -> np.ndarray:
        """The tokens of `text`, as uint8 if they are bytes and else as int32. No special token is added."""
        if self._model is None:
            return np.frombuffer(text.encode(), np.uint8)
        return np.array(self._model.encode(text, add_special_tokens=False).ids, np.int32)

    def decode(self, tokens: Iterable[int]) -> str:
        """The text of `tokens`. Bytes that form no character become U+FFFD."""
        numbers = [int(token) for token in tokens]
        if self._model is None:
            return bytes(numbers).decode(errors="replace")
        return self._model.decode(numbers, skip_special_tokens=False)
