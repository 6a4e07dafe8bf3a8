"""Has the float model write its own calibration text, all sequences at once."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from exact8.graph.model import ModelError
from exact8.numerics import Array
from exact8.progress import Progress

from ..result import tracked
from .architecture import HEAD, LAST_NORM
from .checkpoint import Checkpoint
from .forward import Cache, Layer, Tables, normalized, softmax
from .shelf import Shelf

_KEPT_WEIGHT_BYTES = _KEPT_CACHE_BYTES = 768 << 20
"""What does not fit is read from its file again for each token."""


class Opening(NamedTuple):
    tokens: Sequence[int]
    banned: Sequence[int]
    """Tokens that are never chosen."""
    starts_at_random: bool
    """Whether the next token is any of the vocabulary, which varies the subject."""


class _KeptWeights:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._room = checkpoint, _KEPT_WEIGHT_BYTES
        self._layers: dict[int, Layer] = {}
        self._rows: dict[tuple[str, int], Array] = {}

    def layer(self, index: int) -> Layer:
        if index in self._layers:
            return self._layers[index]
        layer = Layer.read(self._checkpoint, index)
        if self._claim(sum(each.nbytes for each in layer.weights.values())):
            self._layers[index] = layer
        return layer

    def rows(self, name: str, part: slice) -> Array:
        key = HEAD if self._checkpoint.architecture.is_tied else name, part.start
        if key in self._rows:
            return self._rows[key]
        rows = self._checkpoint.weights(name, part)
        if self._claim(rows.nbytes):
            self._rows[key] = rows
        return rows

    def _claim(self, size: int) -> bool:
        fits = size <= self._room
        self._room -= size * fits
        return fits


def written_by_model(
    checkpoint: Checkpoint, openings: Sequence[Opening], length: int, scratch: Path, progress: Progress
) -> Array:
    """[sequences, length] tokens, sampled with a fixed seed."""
    design, random, weights = checkpoint.architecture, np.random.default_rng(0), _KeptWeights(checkpoint)
    tables, gains = Tables(checkpoint.table_parts(), weights.rows), checkpoint.weights(LAST_NORM)
    tokens = np.full((len(openings), length), -1)
    for row, opening in zip(tokens, openings, strict=True):
        given = [*opening.tokens, *random.integers(design.vocabulary_size, size=int(opening.starts_at_random))]
        row[: len(given)] = given
    caches, shape = Shelf(scratch, _KEPT_CACHE_BYTES), (2, len(tokens), design.cache_heads, length, design.head_size)
    for index in range(design.layers):
        caches.put(str(index), np.zeros(shape, np.float32))
    for position in tracked(range(length - 1), length - 1, "writing calibration text", progress):
        x = tables.embedded(tokens[:, position : position + 1])
        for index in range(design.layers):
            x = weights.layer(index)(x, Cache(caches.get(str(index)), position))
        logits = tables.logits(normalized(x[:, 0], gains, design.epsilon))
        for row, opening in zip(logits, openings, strict=True):
            row[list(opening.banned)] = -np.inf
        following = tokens[:, position + 1]
        following[...] = np.where(following < 0, sampled(softmax(logits), random), following)
    scratch.unlink(missing_ok=True)
    return tokens


def sampled(probabilities: Array, random: np.random.Generator) -> Array:
    """A column for each row."""
    if not np.isfinite(probabilities.sum()):
        raise ModelError("the float model's logits are not finite")
    draws = random.random(len(probabilities))
    totals = (np.cumsum(row, dtype=np.float64) for row in probabilities)
    return np.array([np.searchsorted(row, draw * row[-1]) for row, draw in zip(totals, draws, strict=True)])
