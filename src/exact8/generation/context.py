"""The tokens that a language model has read, with their keys and values."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence, Set, Sized
from typing import NamedTuple, NoReturn

import numpy as np

from exact8.graph.running.explain import StepReport
from exact8.kernels.matmul.cached_attention import PAGE
from exact8.numerics import Array, ceil_div
from exact8.pickling import public

from .decoder import Decoder, Piece


@public
class Context:
    """What a model has read so far. `LanguageModel.new_context` makes one. One thread at a time may use it.

    A call that raises, even for Ctrl-C, leaves it as it was.
    """

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._state = _State((), (), 0)

    def __len__(self) -> int:
        return len(self._state.tokens)

    @property
    def tokens(self) -> tuple[int, ...]:
        return self._state.tokens

    def feed(self, token_ids: Iterable[int]) -> Array:
        """Reads more tokens, and returns the float32 logits after the last one, of shape (vocabulary,)."""
        return feed_together(self._decoder, [self], [checked_tokens(self._decoder, token_ids, len(self))])[0]

    def rewind_to(self, length: int) -> None:
        """Forgets all but the first `length` tokens."""
        tokens, pages, shared = self._state
        if not 0 <= (length := whole_number("length", length)) <= len(tokens):
            raise ValueError(f"cannot rewind a context of {len(tokens)} tokens to a length of {length}")
        self._state = _State(tokens[:length], pages[: ceil_div(length, PAGE)], shared)

    def copy(self) -> Context:
        """An independent context with the same tokens. The two share the memory of what they have in common."""
        other = Context(self._decoder)
        other._state = self._state = self._state._replace(shared_pages=len(self._state.pages))
        return other

    def _explain(self, tokens: Sequence[int]) -> list[StepReport]:
        """The steps of one pass that feeds these checked tokens. The context stays as it is."""
        return self._decoder.explain(_piece(self._state.extended(self._decoder, tokens), tokens))

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> Context:
        return self.copy()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a context cannot be pickled: keep its tokens, and feed them to a new one")


class _State(NamedTuple):
    """It is replaced whole, never changed."""

    tokens: tuple[int, ...]
    pages: tuple[Array, ...]
    shared_pages: int
    """So many of the first may be another context's too, and are never written to."""

    def extended(self, decoder: Decoder, tokens: Sequence[int]) -> _State:
        """With pages that the new tokens may be written to."""
        first, pages = len(self.tokens) // PAGE, list(self.pages)
        if first < min(self.shared_pages, len(pages)):
            pages[first] = decoder.new_page()
            pages[first][...] = self.pages[first]
        pages += [decoder.new_page() for _ in range(len(pages), ceil_div(len(self.tokens) + len(tokens), PAGE))]
        return _State((*self.tokens, *tokens), tuple(pages), min(self.shared_pages, first))


def feed_together(decoder: Decoder, contexts: Sequence[Context], tokens: Sequence[Sequence[int]]) -> list[Array]:
    """The contexts are distinct and the decoder's own, and the tokens have been checked."""
    states = [context._state.extended(decoder, own) for context, own in zip(contexts, tokens, strict=True)]
    logits = decoder.logits([_piece(state, own) for state, own in zip(states, tokens, strict=True)])
    for context, state in zip(contexts, states, strict=True):
        context._state = state
    return logits


def _piece(state: _State, last_tokens: Sequence[int]) -> Piece:
    return Piece(state.pages, len(state.tokens) - len(last_tokens), last_tokens)


def check_contexts(decoder: Decoder, contexts: Sequence[object]) -> None:
    for context in contexts:
        if not isinstance(context, Context):
            raise TypeError(f"a context must come from new_context, not be a {type(context).__name__}")
        if context._decoder is not decoder:
            raise ValueError("a context belongs to another model")
    if len(set(map(id, contexts))) < len(contexts):
        raise ValueError("a context is given twice")


def whole_number(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    return operator.index(value)


def token_list(token_ids: Iterable[int], vocabulary_size: int, most: int | None) -> list[int]:
    """It reads no more than `most`."""
    if isinstance(token_ids, str | bytes | Mapping | Set) or not isinstance(token_ids, Iterable):
        raise TypeError(f"tokens must be a sequence of integers, not {type(token_ids).__name__}")
    tokens = [whole_number("a token", token) for token in itertools.islice(token_ids, most)]
    if outside := [token for token in tokens if not 0 <= token < vocabulary_size]:
        raise ValueError(f"token {outside[0]} is outside the vocabulary, which runs from 0 to {vocabulary_size - 1}")
    return tokens


def checked_tokens(decoder: Decoder, token_ids: Iterable[int], length: int) -> list[int]:
    """That are to follow so many others."""
    room = decoder.context_length - length
    tokens = token_list(token_ids, decoder.vocabulary_size, room + 1)
    if not tokens:
        raise ValueError("there are no tokens to feed")
    if len(tokens) > room:
        count = f"{len(token_ids):,}" if isinstance(token_ids, Sized) else "these"
        held = f", of which {length:,} are taken" if length else ""
        raise ValueError(f"{count} tokens do not fit in the model's context of {decoder.context_length:,}{held}")
    return tokens
