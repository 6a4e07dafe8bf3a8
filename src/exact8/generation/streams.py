"""Text that is generated as it is asked for."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple, Self

from exact8.numerics import Array
from exact8.pickling import public

from .context import Context, feed_together
from .decoder import Decoder
from .sampling import Sampler
from .text import TextStream


class Limits(NamedTuple):
    max_tokens: int
    end_tokens: Collection[int]


class Writer:
    """One prompt's progress."""

    def __init__(
        self, prompt: Sequence[int], context: Context, sampler: Sampler, text: TextStream, limits: Limits
    ) -> None:
        self.prompt, self.context, self._sampler, self._text, self._limits = prompt, context, sampler, text, limits
        self.tokens: list[int] = []
        self.pieces: list[str] = []
        self.finish_reason: Literal["end", "stop", "length"] | None = None if limits.max_tokens else "length"

    def unread_tokens(self) -> Sequence[int]:
        """Rewinds the context to what it has in common with the text so far, short of the last token."""
        text, held = (*self.prompt, *self.tokens), self.context.tokens
        common = min(len(held), len(text) - 1)
        if held[:common] != text[:common]:
            common = next(at for at, (a, b) in enumerate(zip(held, text, strict=False)) if a != b)
        self.context.rewind_to(common)
        return text[common:]

    def take(self, logits: Array) -> None:
        self.tokens.append(token := self._sampler.choose(logits, len(self.prompt) + len(self.tokens)))
        is_end = token in self._limits.end_tokens
        piece = "" if is_end else self._text.add(token)
        if is_end or self._text.is_stopped or len(self.tokens) == self._limits.max_tokens:
            piece += self._text.finish()
            self.finish_reason = "stop" if self._text.is_stopped else "end" if is_end else "length"
        if piece:
            self.pieces.append(piece)


@public
class Generation:
    """An iterator over pieces of text, each of whole characters. The model runs only while one is awaited."""

    def __init__(self, decoder: Decoder, writer: Writer, batch: Sequence[Writer]) -> None:
        self._decoder, self._writer, self._batch, self._given = decoder, writer, batch, 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        while self._given == len(self._writer.pieces):
            if self._writer.finish_reason:
                raise StopIteration
            self._step()
        self._given += 1
        return self._writer.pieces[self._given - 1]

    def read(self) -> str:
        """Runs to the end, and returns the whole text."""
        deque(self, maxlen=0)
        return self.text

    @property
    def text(self) -> str:
        """So far."""
        return "".join(self._writer.pieces)

    @property
    def tokens(self) -> tuple[int, ...]:
        """Those generated so far, with any end token."""
        return tuple(self._writer.tokens)

    @property
    def finish_reason(self) -> Literal["end", "stop", "length"] | None:
        """An end token, a stop string, or `max_tokens` or a full context. None until then."""
        return self._writer.finish_reason

    def _step(self) -> None:
        """One more token for every prompt of the batch that wants one."""
        writers = [each for each in self._batch if not each.finish_reason]
        unread = [each.unread_tokens() for each in writers]
        results = feed_together(self._decoder, [each.context for each in writers], unread)
        for writer, logits in zip(writers, results, strict=True):
            writer.take(logits)
