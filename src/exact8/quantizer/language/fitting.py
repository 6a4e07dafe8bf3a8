"""Rounds the layers in order. Each is fitted to give the float model's output from the quantized model's input.

So a layer also makes up for part of the error of those before it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from exact8.numerics import Array

from .architecture import DOWN, FIRST_NORM, GATE, KEY, MIX, QUERY, SECOND_NORM, UP, VALUE, in_layer
from .blocks import Blocks, Feedback, as_multiplied, joined, round_in_blocks
from .curvature import damped_products, segments
from .forward import Layer, by_sequence, gated, inverse_rms

_SOURCES = {QUERY: FIRST_NORM, MIX: VALUE, GATE: SECOND_NORM, DOWN: UP}
"""The weights that a projection's input is in proportion to."""


class Pair(NamedTuple):
    """The same activations in the float model and in the quantized one."""

    exact: Array
    rounded: Array


def balance(layer: Layer, factors: Mapping[str, Array]) -> None:
    """Moves factors from the projections' inputs to their weights, which leaves the layer's function as it is."""
    for name in layer.weights:
        if (own := factors.get(in_layer(layer.index, name))) is None:
            continue
        layer.weights[name] = layer.weights[name] * own
        if source := _SOURCES.get(name):
            own = layer.by_head(own[None, None])[:, :, 0].ravel() if name == MIX else own
            layer.weights[source] = (layer.weights[source].T / own).T
            if source in layer.biases:
                layer.biases[source] = layer.biases[source] / own


class LayerFit:
    """Only the first `fitted` sequences have a say. A matrix with no `bits` stays in float."""

    def __init__(self, layer: Layer, bits: Mapping[str, int], fitted: int) -> None:
        self._layer, self._fitted = layer, fitted
        self._bits = {name: bits[full] for name in layer.weights if (full := in_layer(layer.index, name)) in bits}
        self.blocks: dict[str, Blocks] = {}

    def run(self, x: Pair) -> Pair:
        """From the layer's input to its output. It fills `blocks`."""
        attended = _each(self._layer.attend, *self._project((QUERY, KEY, VALUE), self._normalized(FIRST_NORM, x)))
        (x,) = self._project((MIX,), attended, x)
        del attended
        (x,) = self._project((DOWN,), _each(gated, *self._project((GATE, UP), self._normalized(SECOND_NORM, x))), x)
        return x

    def _normalized(self, name: str, x: Pair) -> Pair:
        return _each(lambda each: self._layer.normalized(name, each), x)

    def _project(self, names: Sequence[str], x: Pair, residual: Pair | None = None) -> list[Pair]:
        layer, results = self._layer, {}
        multiplied = by_sequence(as_multiplied, x.rounded)
        for name in names:
            exact = layer.project(name, x.exact)
            rounded = layer.project(name, multiplied if name in self._bits else x.rounded)
            if residual:
                exact += residual.exact
                rounded += residual.rounded
            results[name] = Pair(exact, rounded)
        if chosen := {name: results[name] for name in names if name in self._bits}:
            # The next norm divides a token's error by its size.
            emphasis = inverse_rms(exact[: self._fitted], layer.design.epsilon) if residual else np.ones((), np.float32)
            self._round(multiplied, chosen, emphasis)
        return list(results.values())

    def _round(self, x: Array, outputs: Mapping[str, Pair], emphasis: Array) -> None:
        """The rounded outputs are those of the float weights at first, and follow as their columns are rounded."""
        pieces: dict[str, list[Blocks]] = {name: [] for name in outputs}
        for part in segments(x.shape[-1]):
            rows = (x[: self._fitted, :, part] * emphasis).reshape(-1, part.stop - part.start)
            curvature = damped_products(rows)
            feedback = Feedback.of(curvature)
            for name, (exact, rounded) in outputs.items():
                missed = exact[: self._fitted] - rounded[: self._fitted]
                missed *= emphasis
                weights = self._layer.weights[name][:, part]
                wanted = weights + np.linalg.solve(curvature, rows.T @ missed.reshape(len(rows), -1)).T
                pieces[name].append(round_in_blocks(wanted, feedback, self._bits[name]))
                change = (pieces[name][-1].values(rows.shape[1]) - weights).T
                for inputs, output in zip(x, rounded, strict=True):
                    output += inputs[:, part] @ change
        self.blocks |= {name: joined(each, 1) for name, each in pieces.items()}


def _each(function: Callable[..., Array], *pairs: Pair) -> Pair:
    return Pair(*(by_sequence(function, *side) for side in zip(*pairs, strict=True)))
