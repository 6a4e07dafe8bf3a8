"""A decoder in float32 NumPy, a layer at a time. Activations are [sequences, positions, features]."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from exact8.numerics import Array

from .architecture import (
    DOWN,
    EMBEDDING,
    FIRST_NORM,
    GATE,
    HEAD,
    KEY,
    KEY_NORM,
    MIX,
    QUERY,
    QUERY_NORM,
    SECOND_NORM,
    UP,
    VALUE,
    Architecture,
    in_layer,
)
from .checkpoint import Checkpoint

_FEW_ROWS = 64
"""Up to so many, OpenBLAS is faster with the weights on the left."""
_LEAST_SCORE = -60
"""Under a row's best. Subnormal weights would be slow."""


def product(x: Array, weights: Array) -> Array:
    """By a matrix of [outputs, inputs]."""
    rows = x.reshape(-1, x.shape[-1])
    result = np.ascontiguousarray((weights @ rows.T).T) if len(rows) <= _FEW_ROWS else rows @ weights.T
    return np.asarray(result).reshape(*x.shape[:-1], -1)


def inverse_rms(x: Array, epsilon: float) -> Array:
    return np.asarray(1 / np.sqrt(np.einsum("...k,...k->...", x, x)[..., None] / x.shape[-1] + epsilon))


def normalized(x: Array, gains: Array, epsilon: float) -> Array:
    result = x * inverse_rms(x, epsilon)
    result *= gains
    return np.asarray(result)


def sigmoid(x: Array) -> Array:
    result = np.tanh(x * 0.5)
    result *= 0.5
    result += 0.5
    return np.asarray(result)


def gated(gate: Array, up: Array) -> Array:
    result = sigmoid(gate)
    result *= gate
    result *= up
    return result


def softmax(scores: Array) -> Array:
    """Along the last axis, in place."""
    scores -= scores.max(-1, keepdims=True)
    np.exp(np.maximum(scores, _LEAST_SCORE, out=scores), out=scores)
    scores *= 1 / scores.sum(-1, keepdims=True)
    return scores


def by_sequence(function: Callable[..., Array], *arrays: Array) -> Array:
    """One sequence's temporaries fit in the cache."""
    first = function(*(x[:1] for x in arrays))
    result = np.empty((len(arrays[0]), *first.shape[1:]), first.dtype)
    result[:1] = first
    for at in range(1, len(result)):
        result[at : at + 1] = function(*(x[at : at + 1] for x in arrays))
    return result


class Cache(NamedTuple):
    heads: Array
    """The keys and the values, as [2, sequences, heads, positions, features]."""
    length: int


@dataclass
class Layer:
    design: Architecture
    index: int
    weights: dict[str, Array]
    biases: dict[str, Array]

    @staticmethod
    def read(checkpoint: Checkpoint, index: int) -> Layer:
        design = checkpoint.architecture
        weights = {name: checkpoint.weights(in_layer(index, name)) for name in design.layer_shapes()}
        return Layer(design, index, weights, {name: checkpoint.bias(in_layer(index, name)) for name in design.biased})

    def __call__(self, x: Array, cache: Cache | None = None) -> Array:
        normal = self.normalized(FIRST_NORM, x)
        queries, keys, values = (self.project(name, normal) for name in (QUERY, KEY, VALUE))
        x = x + self.project(MIX, self.attend(queries, keys, values, cache))
        normal = self.normalized(SECOND_NORM, x)
        return x + self.project(DOWN, gated(self.project(GATE, normal), self.project(UP, normal)))

    def project(self, name: str, x: Array) -> Array:
        result = product(x, self.weights[name])
        if name in self.biases:
            result += self.biases[name]
        return result

    def normalized(self, name: str, x: Array) -> Array:
        return normalized(x, self.weights[name], self.design.epsilon)

    def attend(self, queries: Array, keys: Array, values: Array, cache: Cache | None = None) -> Array:
        start = cache.length if cache else 0
        queries = self.turned(self.head_normalized(QUERY_NORM, self.by_head(queries)), start)
        keys, values = self.turned(self.head_normalized(KEY_NORM, self.by_head(keys)), start), self.by_head(values)
        if cache:
            end = start + queries.shape[3]
            cache.heads[:, :, :, start:end] = keys[:, :, 0], values[:, :, 0]
            keys, values = cache.heads[:, :, :, None, :end]
        return self.heads_joined(_shared_product(self.attention_weights(queries, keys), values))

    def by_head(self, x: Array) -> Array:
        """[sequences, heads of the cache, heads that share one of those, positions, features]."""
        return x.reshape(*x.shape[:2], self.design.cache_heads, -1, self.design.head_size).transpose(0, 2, 3, 1, 4)

    def heads_joined(self, heads: Array) -> Array:
        return heads.transpose(0, 3, 1, 2, 4).reshape(len(heads), heads.shape[3], -1)

    def head_normalized(self, name: str, heads: Array) -> Array:
        return self.normalized(name, heads) if self.design.has_head_norms else heads

    def turned(self, heads: Array, start: int = 0, direction: int = 1) -> Array:
        frequencies, amplitude = self.design.rotary
        angles = np.arange(start, start + heads.shape[3], dtype=np.float32)[:, None] * frequencies
        cosines, sines = np.cos(angles) * amplitude, np.sin(angles) * (amplitude * direction)
        low, high = np.split(heads, 2, -1)
        return np.concatenate([low * cosines - high * sines, high * cosines + low * sines], -1)

    def attention_weights(self, queries: Array, keys: Array) -> Array:
        """The queries are those of the last positions."""
        scores = _shared_product(queries * self.design.head_size**-0.5, keys.swapaxes(3, 4))
        count, total = scores.shape[3:]
        ages = np.arange(total - count, total)[:, None] - np.arange(total)
        is_seen = (ages >= 0) & (ages < (self.design.windows[self.index] or total))
        scores += np.where(is_seen, np.float32(0), np.float32(-np.inf))
        return softmax(scores)


def _shared_product(heads: Array, shared: Array) -> Array:
    """One product for all the heads that share a matrix."""
    rows = heads.reshape(*heads.shape[:2], 1, -1, heads.shape[4])
    return np.asarray(rows @ shared).reshape(*heads.shape[:4], -1)


class Tables:
    """The embedding and the output layer, a range of the vocabulary at a time."""

    def __init__(self, parts: list[slice], rows_of: Callable[[str, slice], Array]) -> None:
        self.parts, self.rows_of = parts, rows_of

    def embedded(self, tokens: Array) -> Array:
        flat = tokens.ravel()
        places = [(part, np.flatnonzero((flat >= part.start) & (flat < part.stop))) for part in self.parts]
        rows = [self.rows_of(EMBEDDING, part)[flat[at] - part.start] for part, at in places if at.size]
        return np.concatenate(rows)[np.argsort(np.concatenate([at for _, at in places]))].reshape(*tokens.shape, -1)

    def logits(self, normal: Array) -> Array:
        return np.concatenate([product(normal, self.rows_of(HEAD, part)) for part in self.parts], -1)
