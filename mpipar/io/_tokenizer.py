"""Text to tokens and back."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from mpipar._base.errors import ArgumentError
from mpipar.io._errors import FormatError
from mpipar.io._hub import model_folder, optional_package, read_json, read_texts, write_into
from mpipar.io._together import PathLike, together

_FILE = "tokenizer.json"
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json")
_COMPANIONS = (*_SETTINGS, "chat_template.jinja")
"""They tell `transformers` the special tokens and the form of a chat, and are saved as they came."""


class Tokenizer:
    """Turns text into tokens and back. `Tokenizer()` gives the bytes of UTF-8; `from_pretrained` a model's tokens.

    Attributes:
        vocab_size: The number of different tokens.
        eos: The token that ends a text, if there is one.
    """

    def __init__(self) -> None:
        self.vocab_size = 256
        self.eos: int | None = None
        self._companions: dict[str, str] = {}
        self._model: Any = None
        self._description = ""

    @classmethod
    def from_pretrained(cls, name_or_folder: PathLike) -> "Tokenizer":
        """The `tokenizer.json` of a folder, or of a model on the Hugging Face Hub. Needs the extra `hub`."""
        path, tokenizer = model_folder(name_or_folder, [_FILE, *_COMPANIONS]) / _FILE, cls()
        tokenizer._companions = read_texts(path.parent, _COMPANIONS)
        with together(f"read {path}"):
            package, settings = optional_package("tokenizers"), read_json(path) | {"truncation": None, "padding": None}
            tokenizer._description = json.dumps(settings, ensure_ascii=False)
            try:
                model = package.Tokenizer.from_str(tokenizer._description)
                tokenizer._model = model.compile() if hasattr(model, "compile") else model  # from tokenizers 1.0 on
            except Exception as error:  # the package raises nothing narrower
                raise FormatError(f"{path} does not describe a tokenizer: {error}") from None
            tokenizer.eos = _eos(
                settings, [read_json(path.parent / x) for x in _SETTINGS if x in tokenizer._companions]
            )
        tokenizer.vocab_size = tokenizer._model.get_vocab_size()
        return tokenizer

    def save_pretrained(self, folder: PathLike) -> None:
        """Write `tokenizer.json`, and the settings and chat template that came with it, into a model's folder."""
        if self._model is None:
            raise ArgumentError("a tokenizer of bytes has nothing to save; make it again with Tokenizer()")
        for name, text in {_FILE: self._description, **self._companions}.items():
            write_into(folder, name, text)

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


def _eos(description: dict[str, Any], settings: list[dict[str, Any]]) -> int | None:
    """The added token that the first of `settings` names. GPT-2's files name none, and mean `<|endoftext|>`."""
    named = next((fields["eos_token"] for fields in settings if fields.get("eos_token")), "<|endoftext|>")
    text = named.get("content") if isinstance(named, dict) else named
    return next((token["id"] for token in description.get("added_tokens") or () if token["content"] == text), None)
