"""The tokens to calibrate on, and those that are held out to judge the result."""

from __future__ import annotations

import datetime
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from exact8.generation.folder import ModelFolder
from exact8.generation.settings import read_settings
from exact8.generation.templates import ChatTemplate
from exact8.generation.text import Tokenizer
from exact8.graph.model import ModelError
from exact8.numerics import Array
from exact8.progress import Progress

from .authoring import Opening, written_by_model
from .checkpoint import Checkpoint

SEQUENCES, LENGTH = 48, 256
MIN_TOKENS = 64
_HELD_OUT_SHARE = 8
_CHAT_SHARE = 4
_MAX_CHARACTERS = 1 << 22
"""Of all the texts together. Each is cut to its share, which is far more than will be used."""
_MARK, _FIXED_DATE = "\N{OBJECT REPLACEMENT CHARACTER}", datetime.datetime(2025, 1, 1)


class Sample(NamedTuple):
    tokens: Array
    """[sequences, positions]."""
    fitted: int
    """So many of the first sequences are calibrated on."""


def checked_texts(texts: Sequence[str]) -> list[str]:
    if isinstance(texts, str | bytes) or not all(isinstance(text, str) for text in texts):
        raise TypeError("texts must be a list of str")
    return [text for text in texts if text.strip()]


def sample_of(
    folder: ModelFolder, checkpoint: Checkpoint, texts: Sequence[str] | None, scratch: Path, progress: Progress
) -> Sample:
    design, settings = checkpoint.architecture, read_settings(folder)
    tokenizer, length = Tokenizer(folder, _MAX_CHARACTERS), min(LENGTH, design.context_length)
    # A model that was trained with a start token behaves badly without it.
    plain, marked = (tokenizer.encode("a", adds_special_tokens=adds) for adds in (False, True))
    lead = marked[: marked.index(plain[0])][: length // 2] if plain and plain[0] in marked else []

    def checked(tokens: list[int]) -> list[int]:
        if max(tokens, default=0) >= design.vocabulary_size:
            problem = f"gives the token {max(tokens)}, but the model has only {design.vocabulary_size}"
            raise folder.error("tokenizer.json", problem)
        return tokens

    ends = [token for token in settings.end_tokens if 0 <= token < design.vocabulary_size]
    if texts is not None:
        stream = checked(_joined(tokenizer, checked_texts(texts), ends[:1]))
        tokens = _windows(stream, checked(lead), length)
    else:
        chat, prose = checked(_chat_opening(folder, tokenizer)), Opening(checked(lead), ends, starts_at_random=True)
        kinds = [Opening(chat, [], starts_at_random=False) if 0 < len(chat) <= length // 2 else prose]
        kinds += [prose] * (_CHAT_SHARE - 1)
        openings = [kinds[at % len(kinds)] for at in range(SEQUENCES)]
        tokens = written_by_model(checkpoint, openings, length, scratch, progress)
    return Sample(tokens, len(tokens) - max(len(tokens) // _HELD_OUT_SHARE, 1))


def _chat_opening(folder: ModelFolder, tokenizer: Tokenizer) -> list[int]:
    """Up to the user's first words. It is empty if the model has no template that works."""
    try:
        opening, mark, _ = ChatTemplate(folder).render(_MARK, _FIXED_DATE).partition(_MARK)
    except ModelError:
        return []
    return tokenizer.encode(opening, adds_special_tokens=False) if mark else []


def _joined(tokenizer: Tokenizer, texts: list[str], separator: list[int]) -> list[int]:
    texts = texts[:: len(texts) // (SEQUENCES * LENGTH) + 1]
    share = _MAX_CHARACTERS // max(len(texts), 1)
    return [token for text in texts for token in tokenizer.encode(text[:share], adds_special_tokens=False) + separator]


def _windows(stream: list[int], lead: list[int], length: int) -> Array:
    """Spread evenly over the stream, with no overlap, and in a shuffled order."""
    if len(stream) < MIN_TOKENS:
        raise ValueError(
            f"the calibration text has {len(stream)} tokens, and needs at least {MIN_TOKENS}: "
            "give more, or none, so that the model writes its own"
        )
    size = min(length - len(lead), len(stream) // _HELD_OUT_SHARE)
    count = min(len(stream) // size, SEQUENCES)
    starts = np.random.default_rng(0).permutation(count) * (len(stream) // count)
    return np.array([lead + stream[start : start + size] for start in starts])
