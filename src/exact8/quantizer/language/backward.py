"""Carries a gradient back through one layer, to learn how much an error in each projection matters."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from exact8.numerics import Array

from .architecture import DOWN, FIRST_NORM, GATE, KEY, KEY_NORM, MIX, QUERY, QUERY_NORM, SECOND_NORM, UP, VALUE
from .forward import Layer, by_sequence, gated, inverse_rms, product, sigmoid


class Reading(NamedTuple):
    """An input, and the gradient at the output of each projection that reads it."""

    inputs: Array
    gradients: dict[str, Array]


def through_norm(gradient: Array, x: Array, gains: Array, epsilon: float) -> Array:
    factor = inverse_rms(x, epsilon)
    unit, gradient = x * factor, gradient * gains
    return np.asarray((gradient - unit * (gradient * unit).mean(-1, keepdims=True)) * factor)


def readings(layer: Layer, x: Array, gradient: Array) -> Iterator[Reading]:
    """From the last projection to the first. It turns `gradient` from the output's into the input's, in place."""
    weights, epsilon = layer.weights, layer.design.epsilon

    def back(gradients: dict[str, Array]) -> Array:
        return np.asarray(sum(product(each, weights[name].T) for name, each in gradients.items()))

    first = layer.normalized(FIRST_NORM, x)
    projected = [layer.project(name, first) for name in (QUERY, KEY, VALUE)]
    attended = by_sequence(layer.attend, *projected)
    middle = x + layer.project(MIX, attended)
    second = layer.normalized(SECOND_NORM, middle)
    gate, up = layer.project(GATE, second), layer.project(UP, second)
    yield Reading(by_sequence(gated, gate, up), {DOWN: gradient})
    both = by_sequence(_through_gate, back({DOWN: gradient}), gate, up)
    del gate, up
    gradients = dict(zip((GATE, UP), np.split(both, 2, -1), strict=True))
    yield Reading(second, gradients)
    gradient += through_norm(back(gradients), middle, weights[SECOND_NORM], epsilon)
    yield Reading(attended, {MIX: gradient})
    joined = by_sequence(lambda *each: _through_attention(layer, *each), back({MIX: gradient}), *projected)
    ends = np.cumsum([each.shape[-1] for each in projected[:2]])
    gradients = dict(zip((QUERY, KEY, VALUE), np.split(joined, ends, -1), strict=True))
    yield Reading(first, gradients)
    gradient += through_norm(back(gradients), x, weights[FIRST_NORM], epsilon)


def _through_gate(gradient: Array, gate: Array, up: Array) -> Array:
    opening = sigmoid(gate)
    gradient = gradient * opening
    return np.concatenate([gradient * up * (1 + gate * (1 - opening)), gradient * gate], -1)


def _through_attention(layer: Layer, *joined: Array) -> Array:
    """From the gradient of its result, its queries, keys and values, to the gradients of those three side by side."""
    gradient, raw_queries, raw_keys, values = map(layer.by_head, joined)
    queries = layer.turned(layer.head_normalized(QUERY_NORM, raw_queries))
    keys = layer.turned(layer.head_normalized(KEY_NORM, raw_keys))
    weights = layer.attention_weights(queries, keys)
    weights[weights < 1e-9] = 0  # Their products would be subnormal, and slow.
    of_scores = gradient @ values.swapaxes(3, 4)
    of_scores -= np.einsum("...k,...k->...", of_scores, weights)[..., None]
    of_scores *= weights
    results = []
    for name, raw, turned in (
        (QUERY_NORM, raw_queries, of_scores @ keys),
        (KEY_NORM, raw_keys, (of_scores.swapaxes(3, 4) @ queries).sum(2, keepdims=True)),
    ):
        result = layer.turned(turned * layer.design.head_size**-0.5, direction=-1)
        if layer.design.has_head_norms:
            result = through_norm(result, raw, layer.weights[name], layer.design.epsilon)
        results.append(result)
    results.append((weights.swapaxes(3, 4) @ gradient).sum(2, keepdims=True))
    return np.concatenate([layer.heads_joined(result) for result in results], -1)
