"""Series of feeds whose shapes vary as a service's do."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from inputs import render_line, tokenize

SENTENCES, LARGEST_BATCH = 150, 8
PROMPT_TOKENS, NEW_TOKENS = 16, 200
LINES, LINE_CHARACTERS = 50, (5, 60)

Feed = dict[str, np.ndarray]


def singles(name: str, sentences: list[str]) -> list[Feed]:
    return [tokenize(name, [sentence]) for sentence in sentences[:SENTENCES]]


def mixed_batches(name: str, sentences: list[str]) -> list[Feed]:
    """The same sentences in batches of random sizes, each padded to its longest."""
    random, feeds, left = np.random.default_rng(0), [], sentences[:SENTENCES]
    while left:
        size = random.integers(LARGEST_BATCH) + 1
        feeds.append(tokenize(name, left[:size]))
        left = left[size:]
    return feeds


def decoding(name: str, sentences: list[str]) -> list[Feed]:
    """A prompt, and then one token a run. The tokens are given, so that every engine gets the same."""
    text = tokenize(name, [" ".join(sentences[:SENTENCES])], PROMPT_TOKENS + NEW_TOKENS)
    ends = range(PROMPT_TOKENS, PROMPT_TOKENS + NEW_TOKENS + 1)
    return [
        {
            "input_ids": text["input_ids"][:, start:end],
            "attention_mask": text["attention_mask"][:, :end],
            "position_ids": np.arange(start, end, dtype=np.int64)[None],
        }
        for start, end in zip([0, *ends], ends, strict=False)
    ]


def printed_lines(name: str, sentences: list[str]) -> list[Feed]:
    """The beginnings of sentences, no two of the same width."""
    random, by_width = np.random.default_rng(0), {}
    for sentence in sentences:
        line = render_line(sentence[: random.integers(*LINE_CHARACTERS, endpoint=True)])
        by_width.setdefault(line.shape[-1], {"x": line})
        if len(by_width) == LINES:
            break
    return list(by_width.values())


def play(session: Any, feeds: list[Feed]) -> Iterator[tuple[float, np.ndarray]]:
    """Each run's time and first output, in either engine. A decoder's `present` outputs are its next run's past."""
    inputs = {port.name: port.shape for port in session.get_inputs()}
    names = (port.name.replace("present", "past_key_values") for port in session.get_outputs())
    carried = {name: position for position, name in enumerate(names) if name in inputs}
    past = {name: np.empty((1, inputs[name][1], 0, inputs[name][3]), np.float32) for name in carried}
    for feed in feeds:
        start = time.perf_counter()
        outputs = session.run(None, feed | past)
        past = {name: outputs[position] for name, position in carried.items()}
        yield time.perf_counter() - start, outputs[0]
