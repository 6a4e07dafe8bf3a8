"""Rounds the embedding and the output layer, and compares the two models' logits."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from exact8.numerics import Array

from .architecture import EMBEDDING, HEAD, LAST_NORM
from .assembly import constants_of
from .blocks import Blocks, Feedback, as_multiplied, joined, round_in_blocks
from .checkpoint import Checkpoint
from .forward import Tables, normalized, softmax
from .survey import Survey


class Pair(NamedTuple):
    """The same activations in the float model and in the quantized one."""

    exact: Array
    rounded: Array


class Agreement(NamedTuple):
    divergence: float
    top1: float


class RoundedTables:
    """A table with no `bits` stays in float."""

    def __init__(self, checkpoint: Checkpoint, survey: Survey, bits: Mapping[str, int]) -> None:
        self._checkpoint, self._factors, parts = checkpoint, survey.factors, checkpoint.table_parts()
        self._head = EMBEDDING if checkpoint.architecture.is_tied else HEAD
        self._blocks: dict[str, Blocks] = {}
        for name in {EMBEDDING, HEAD} & bits.keys():
            feedback = Feedback.of(survey.curvatures[name])
            scaled = (checkpoint.weights(name, part) * self._factors[name] for part in parts)
            self._blocks[name] = joined([round_in_blocks(rows, feedback, bits[name]) for rows in scaled], 0)
        self._exact, self._rounded = Tables(parts, checkpoint.weights), Tables(parts, self._rows)
        self._gains = checkpoint.weights(LAST_NORM)
        self._scaled_gains = self._gains / self._factors[self._head] if self._head in self._blocks else self._gains

    def _rows(self, name: str, part: slice) -> Array:
        if (blocks := self._blocks.get(self._head if name == HEAD else name)) is None:
            return self._checkpoint.weights(name, part)
        return blocks.values(self._checkpoint.architecture.width, part)

    def constants(self) -> Iterator[tuple[str, Array]]:
        for name in dict.fromkeys((EMBEDDING, self._head)):
            yield from constants_of(name, self._blocks.get(name) or self._checkpoint.weights(name)).items()
        if EMBEDDING in self._blocks:
            yield f"{EMBEDDING}.factors", self._factors[EMBEDDING]
        yield from constants_of(LAST_NORM, self._scaled_gains).items()

    def embedded(self, tokens: Array) -> Pair:
        divisors = self._factors[EMBEDDING] if EMBEDDING in self._blocks else np.float32(1)
        return Pair(self._exact.embedded(tokens), self._rounded.embedded(tokens) / divisors)

    def agreement(self, x: Pair) -> Agreement:
        """From the last layer's output."""
        epsilon, results = self._checkpoint.architecture.epsilon, []
        for exact, rounded in zip(*x, strict=True):
            rounded = normalized(rounded, self._scaled_gains, epsilon)
            found = softmax(self._rounded.logits(as_multiplied(rounded) if self._head in self._blocks else rounded))
            wanted = softmax(self._exact.logits(normalized(exact, self._gains, epsilon)))
            divergence = (wanted * np.log(wanted / found)).sum(dtype=np.float64) / len(wanted)
            results.append((divergence, np.mean(wanted.argmax(1) == found.argmax(1))))
        divergence, top1 = np.mean(results, 0).tolist()
        return Agreement(max(divergence, 0.0), top1)
