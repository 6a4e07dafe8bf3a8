"""Between text and tokens."""

from __future__ import annotations

import codecs
from collections.abc import Sequence
from typing import Any

from exact8.extras import optional_module
from exact8.graph.model import quoted
from exact8.runtime.capacity import return_freed_memory

from .folder import ModelFolder

MAX_TOKEN_CHARACTERS = 256
"""On average. A text that needs more to fit in the context is refused before it is tokenized."""

_FILE = "tokenizer.json"
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_LEAD_TOKENS = 4


class Tokenizer:
    """It is parsed on first use, as it takes tens of megabytes that a caller with tokens of its own never needs."""

    def __init__(self, folder: ModelFolder, context_length: int) -> None:
        self._data = folder.read(_FILE)
        if self._data is None:
            raise folder.error(_FILE, "is missing: copy it from the original model")
        self._folder, self._context_length, self._parsed = folder, context_length, None

    @property
    def _tokenizer(self) -> Any:
        if (data := self._data) is not None:
            library = optional_module("tokenizers", "tokenizers", "chat", "a language model's text")
            try:
                tokenizer = library.Tokenizer.from_buffer(data.removeprefix(codecs.BOM_UTF8))
            except Exception as error:  # The library raises Exception itself.
                raise self._folder.error(_FILE, f"is damaged, or not UTF-8: {quoted(str(error))}") from None
            tokenizer.no_padding()
            tokenizer.no_truncation()
            self._parsed, self._data = tokenizer, None
            del data
            return_freed_memory()
        return self._parsed

    def encode(self, text: str, *, adds_special_tokens: bool) -> list[int]:
        if not isinstance(text, str):
            raise TypeError(f"text must be a str, not {type(text).__name__}")
        if len(text) > MAX_TOKEN_CHARACTERS * self._context_length:
            raise ValueError(f"{len(text):,} characters do not fit in the model's context of {self._context_length:,}")
        text.encode()  # Names a lone surrogate, which the library reports as a wrong type.
        tokenizer = self._tokenizer
        try:
            return list(tokenizer.encode(text, add_special_tokens=adds_special_tokens).ids)
        except Exception as error:
            raise ValueError(f"the text cannot be tokenized: {error}") from None

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=True))

    def number_of(self, token: str) -> int | None:
        number: int | None = self._tokenizer.token_to_id(token)
        return number


class TextStream:
    """Turns tokens into whole characters as they come. It holds back what may be the start of a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str]) -> None:
        """Some tokenizers drop a space at the start of a text, so each token is decoded after a few earlier ones."""
        self._tokenizer, self._stops, self._held = tokenizer, stops, ""
        self._window = list(prompt[-_LEAD_TOKENS:])
        self._taken = len(tokenizer.decode(self._window).rstrip(_INCOMPLETE))
        self._lead = len(self._window)
        self.is_stopped = False

    def add(self, token: int) -> str:
        self._window.append(token)
        decoded = self._tokenizer.decode(self._window)
        whole = decoded.rstrip(_INCOMPLETE)
        new, self._taken = whole[self._taken :], max(self._taken, len(whole))
        if new and whole == decoded:
            self._window = self._window[self._lead :]
            self._lead, self._taken = len(self._window), len(self._tokenizer.decode(self._window))
        return self._before_stop(self._held + new)

    def finish(self) -> str:
        """What was held back. Bytes that make no character become U+FFFD."""
        if self.is_stopped:
            return ""
        rest = self._tokenizer.decode(self._window)[self._taken :] if len(self._window) > self._lead else ""
        return self._before_stop(self._held + rest) + self._held

    def _before_stop(self, text: str) -> str:
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.is_stopped, self._held = True, ""
            return text[: min(found)]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        end = next(starts, len(text))
        self._held = text[end:]
        return text[:end]
