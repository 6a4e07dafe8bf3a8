"""Estimates what rounding each matrix costs in KL divergence, and how its inputs are best scaled.

For a token that is sampled from the model itself, half the mean square of the change in its log-probability is the
divergence, to second order. One backward pass gives that change for an error in any layer.
"""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np

from exact8.numerics import Array
from exact8.progress import Progress

from ..result import tracked
from .architecture import EMBEDDING, HEAD, LAST_NORM, MIX, Architecture, in_layer
from .authoring import sampled
from .backward import Reading, readings, through_norm
from .blocks import in_blocks
from .checkpoint import Checkpoint
from .curvature import damped_products, segments
from .forward import Layer, Tables, by_sequence, inverse_rms, normalized, softmax
from .shelf import Shelf

_SEQUENCES = 12
_MAX_FACTOR = 16
_TINY = 1e-30


class Survey(NamedTuple):
    """By the names of the matrices. A tied table is there as the embedding."""

    costs: dict[str, float]
    """At 4 bits, in nats."""
    factors: dict[str, Array]
    """A matrix's columns are multiplied by these, and its inputs divided. Projections of one input share them."""
    curvatures: dict[str, Array]
    """Of the tables, with their columns multiplied."""


def survey(checkpoint: Checkpoint, tokens: Array, scratch: Path, progress: Progress) -> Survey:
    design, result = checkpoint.architecture, Survey({}, {}, {})
    tables, inputs = Tables(checkpoint.table_parts(), checkpoint.weights), Shelf(scratch)
    x = tables.embedded(tokens[:_SEQUENCES])
    for index in tracked(range(design.layers), design.layers, "running the float model", progress):
        inputs.put(str(index), x)
        x = by_sequence(Layer.read(checkpoint, index), x)
    gains, random = checkpoint.weights(LAST_NORM), np.random.default_rng(1)
    normal = normalized(x, gains, design.epsilon)
    of_normal, doubts = zip(*(_through_head(tables, sequence, random) for sequence in normal), strict=True)
    gradient = through_norm(np.stack(of_normal), x, gains, design.epsilon)
    for index in tracked(reversed(range(design.layers)), design.layers, "weighing the layers", progress):
        layer = Layer.read(checkpoint, index)
        for reading in readings(layer, inputs.get(str(index)), gradient):
            _add_reading(result, layer, reading)
    scratch.unlink()

    of_head = damped_products(_rows(normal * np.sqrt(np.stack(doubts))[..., None])) / normal[..., 0].size
    of_embedding = np.diag(np.square(_rows(gradient)).mean(0) + _TINY)
    if design.is_tied:
        _add_table(result, tables, EMBEDDING, of_head + of_embedding)
    else:
        _add_table(result, tables, EMBEDDING, of_embedding)
        _add_table(result, tables, HEAD, of_head)
    return result


def _rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def _through_head(tables: Tables, normal: Array, random: np.random.Generator) -> tuple[Array, Array]:
    """The gradient of each sampled token's loss, and the mean square of that of its logits."""
    of_logits = softmax(tables.logits(normal))
    doubts = np.maximum(1 - np.einsum("tv,tv->t", of_logits, of_logits), 0)
    of_logits[np.arange(len(normal)), sampled(of_logits, random)] -= 1
    return np.asarray(sum(of_logits[:, part] @ tables.rows_of(HEAD, part) for part in tables.parts)), doubts


def _add_reading(result: Survey, layer: Layer, reading: Reading) -> None:
    x = _rows(reading.inputs)
    gradients = {name: np.square(_rows(each)) for name, each in reading.gradients.items()}
    squares = np.square(x)
    of_columns = {name: each.sum(1) @ squares / len(x) for name, each in gradients.items()}
    of_rows = {name: _shares(each.sum(0)) for name, each in gradients.items()}
    weights = sum(of_columns[name].sum() * (of_rows[name] @ np.square(layer.weights[name])) for name in gradients)
    sides = [np.asarray(sum(of_columns.values())), np.asarray(weights)]
    factors = _factors(*(_by_shared_head(layer.design, side) if MIX in gradients else side for side in sides))
    x = x / factors
    x *= inverse_rms(x, _TINY)  # A few tokens are thousands of times as large as the others.
    left = float(np.mean([_left_by_feedback(damped_products(x[:, part])) for part in segments(x.shape[1])]))
    for name in gradients:
        noise = of_rows[name] @ _noise(layer.weights[name] * factors)
        result.costs[in_layer(layer.index, name)] = left * _cost(noise, of_columns[name] / np.square(factors))
        result.factors[in_layer(layer.index, name)] = factors


def _add_table(result: Survey, tables: Tables, name: str, curvature: Array) -> None:
    squares = np.sum([np.square(tables.rows_of(name, part)).sum(0) for part in tables.parts], 0)
    factors = _factors(np.diagonal(curvature), squares)
    curvature = curvature / np.outer(factors, factors)
    noise = sum(_noise(tables.rows_of(name, part) * factors).sum(0) for part in tables.parts) / tables.parts[-1].stop
    result.costs[name] = _left_by_feedback(curvature) * _cost(noise, np.diagonal(curvature))
    result.factors[name], result.curvatures[name] = factors, curvature


def _shares(amounts: Array) -> Array:
    return np.asarray(amounts / (amounts.sum() + _TINY))


def _by_shared_head(design: Architecture, amounts: Array) -> Array:
    """Heads that read the same values can only be scaled alike."""
    heads = amounts.reshape(design.cache_heads, -1, design.head_size)
    return np.broadcast_to(heads.mean(1, keepdims=True), heads.shape).ravel()


def _factors(inputs: Array, weights: Array) -> Array:
    """From their mean squares. Rounding either side costs least when the two are in proportion."""
    inputs, weights = (_shares(each) + 1e-3 / len(each) for each in (inputs, weights))
    factors = (inputs / weights) ** 0.25
    return np.asarray(np.clip(factors / np.median(factors), 1 / _MAX_FACTOR, _MAX_FACTOR), np.float32)


def _noise(weights: Array) -> Array:
    """The variance of plain rounding to 4 bits, as [rows, blocks]."""
    blocks = np.ascontiguousarray(in_blocks(weights).transpose(2, 0, 1))
    return np.asarray(np.square((blocks.max(0, initial=0) - blocks.min(0, initial=0)) / 15) / 12)


def _cost(noise: Array, of_columns: Array) -> float:
    return float(noise @ in_blocks(of_columns).sum(1)) / 2


def _left_by_feedback(curvature: Array) -> float:
    """The share of plain rounding's cost."""
    return float(np.square(np.diagonal(np.linalg.cholesky(curvature))).sum() / np.trace(curvature))
