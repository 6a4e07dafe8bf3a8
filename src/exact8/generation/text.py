"""Between text and tokens."""

from __future__ import annotations

import codecs
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from exact8.extras import optional_module
from exact8.graph.model import quoted
from exact8.runtime.capacity import return_freed_memory

from .folder import ModelFolder

MAX_TOKEN_CHARACTERS = 256
"""On average. A text that needs more to fit in the context is refused before it is tokenized."""

_FILE = "tokenizer.json"
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_LEAD_TOKENS = 8
_CHARACTER_BYTES = 4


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
            with _failing_as(lambda why: self._folder.error(_FILE, f"is damaged, or not UTF-8: {why}")):
                tokenizer = library.Tokenizer.from_buffer(data.removeprefix(codecs.BOM_UTF8))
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
        try:
            text.encode()
        except UnicodeEncodeError as error:  # The library would report a wrong type.
            raise ValueError(f"the text has surrogates, such as {text[error.start]!a}: was it UTF-8?") from None
        tokenizer = self._tokenizer
        with _failing_as(lambda why: ValueError(f"{_FILE} cannot tokenize the text: {why}")):
            return list(tokenizer.encode(text, add_special_tokens=adds_special_tokens).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        tokenizer = self._tokenizer
        with _failing_as(lambda why: ValueError(f"{_FILE} cannot decode the tokens: {why}")):
            return str(tokenizer.decode(list(tokens), skip_special_tokens=True))

    def number_of(self, token: str) -> int | None:
        number: int | None = self._tokenizer.token_to_id(token)
        return number


@contextlib.contextmanager
def _failing_as(error_for: Callable[[str], Exception]) -> Iterator[None]:
    """The library raises Exception itself, and for a panic a BaseException that cannot be imported."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        raise error_for(quoted(str(error))) from None


class TextStream:
    """Turns tokens into whole characters as they come. It holds back what may be the start of a stop string.

    Its members are replaced and never changed, so a shallow copy is independent.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._tokenizer, self._stops, self._held = tokenizer, stops, ""
        self._continue_from(tuple(prompt[-_LEAD_TOKENS - _CHARACTER_BYTES :]))
        self.is_stopped = False

    def add(self, token: int) -> str:
        self._pending += (token,)
        decoded, new = self._decoded()
        whole = new.rstrip(_INCOMPLETE)
        if whole and whole == new:
            self._continue_from(self._lead + self._pending)
        elif whole:
            self._given = decoded.rstrip(_INCOMPLETE)
        return self._before_stop(self._held + whole)

    def finish(self) -> str:
        """What was held back. Bytes that make no character become U+FFFD."""
        if self.is_stopped:
            return ""
        return self._before_stop(self._held + self._decoded()[1]) + self._held

    def _continue_from(self, tokens: tuple[int, ...]) -> None:
        """Some tokenizers drop a space at the start of a text, so new tokens are decoded after a few earlier ones.

        Those start with a whole character: one stray byte can turn a whole run of byte tokens into U+FFFD.
        """
        decode = self._tokenizer.decode
        self._lead: tuple[int, ...] = ()
        self._pending: tuple[int, ...] = ()
        self._given = ""
        for end in range(len(tokens), len(tokens) - _CHARACTER_BYTES, -1):
            for start in reversed(range(max(end - _LEAD_TOKENS, 0), end)):
                if (text := decode(tokens[start:end])) and _INCOMPLETE not in text:
                    self._lead = tokens[start:]
                    with_rest = decode(self._lead) if end < len(tokens) else text
                    self._given = with_rest if with_rest.startswith(text) else text
                    return

    def _decoded(self) -> tuple[str, str]:
        """The text of the lead and what is pending, and the part of it that has not been given."""
        decoded = self._tokenizer.decode(self._lead + self._pending)
        if not decoded.startswith(self._given.rstrip(_INCOMPLETE)):  # A stray byte has spoiled the lead's.
            return decoded, self._tokenizer.decode(self._pending)
        given = self._given
        while not decoded.startswith(given):  # The prompt's last character has been completed.
            given = given[:-1]
        return decoded, decoded[len(given) :]

    def _before_stop(self, text: str) -> str:
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.is_stopped, self._held = True, ""
            return text[: min(found)]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        end = next(starts, len(text))
        self._held = text[end:]
        return text[:end]
