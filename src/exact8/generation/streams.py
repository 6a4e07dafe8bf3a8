"""Text that is generated as it is asked for."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple, NoReturn, Self, TypeAlias

from exact8.numerics import Array
from exact8.pickling import public

from .context import Context, feed_together
from .decoder import Decoder
from .sampling import Sampler
from .text import TextStream

FinishReason: TypeAlias = Literal["end", "stop", "length"] | None


class Limits(NamedTuple):
    max_tokens: int
    end_tokens: Collection[int]


class Answer(NamedTuple):
    """So far. A step replaces it in one assignment, so Ctrl-C cannot leave half of one."""

    stream: TextStream
    tokens: tuple[int, ...] = ()
    pieces: tuple[str, ...] = ()
    finish_reason: FinishReason = None


class Writer:
    """One prompt's progress."""

    def __init__(
        self, prompt: Sequence[int], context: Context, sampler: Sampler, stream: TextStream, limits: Limits
    ) -> None:
        self.prompt, self.context, self._sampler, self._limits = prompt, context, sampler, limits
        self.answer = Answer(stream, finish_reason=None if limits.max_tokens else "length")

    def unread_tokens(self) -> Sequence[int]:
        """Rewinds the context to what it has in common with the text so far, short of the last token."""
        text, held = (*self.prompt, *self.answer.tokens), self.context.tokens
        common = min(len(held), len(text) - 1)
        if held[:common] != text[:common]:
            common = next(at for at, (a, b) in enumerate(zip(held, text, strict=False)) if a != b)
        self.context.rewind_to(common)
        return text[common:]

    def take(self, logits: Array) -> None:
        stream, tokens, pieces, reason = self.answer
        token = self._sampler.choose(logits, len(self.prompt) + len(tokens))
        stream, is_end = copy.copy(stream), token in self._limits.end_tokens
        piece = "" if is_end else stream.add(token)
        if is_end or stream.is_stopped or len(tokens) + 1 == self._limits.max_tokens:
            piece += stream.finish()
            reason = "stop" if stream.is_stopped else "end" if is_end else "length"
        self.answer = Answer(stream, (*tokens, token), (*pieces, piece) if piece else pieces, reason)


@public
class Generation:
    """An iterator over pieces of text, each of whole characters. The model runs only while one is awaited."""

    def __init__(self, decoder: Decoder, writer: Writer, batch: Sequence[Writer]) -> None:
        self._decoder, self._writer, self._batch, self._given = decoder, writer, batch, 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        while self._given == len(self._writer.answer.pieces):
            if self._writer.answer.finish_reason:
                raise StopIteration
            self._step()
        self._given += 1
        return self._writer.answer.pieces[self._given - 1]

    def read(self) -> str:
        """Runs to the end, and returns the whole text."""
        deque(self, maxlen=0)
        return self.text

    @property
    def text(self) -> str:
        """So far."""
        return "".join(self._writer.answer.pieces)

    @property
    def tokens(self) -> tuple[int, ...]:
        """Those generated so far, with any end token."""
        return self._writer.answer.tokens

    @property
    def finish_reason(self) -> FinishReason:
        """An end token, a stop string, or `max_tokens` or a full context. None until then."""
        return self._writer.answer.finish_reason

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Generation cannot be pickled: keep its text or its tokens")

    def _step(self) -> None:
        """One more token for every prompt of the batch that wants one."""
        writers = [each for each in self._batch if not each.answer.finish_reason]
        unread = [each.unread_tokens() for each in writers]
        results = feed_together(self._decoder, [each.context for each in writers], unread)
        for writer, logits in zip(writers, results, strict=True):
            writer.take(logits)
