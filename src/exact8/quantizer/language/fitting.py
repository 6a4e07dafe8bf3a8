"""Rounds one layer's projections, for the inputs that the float model gives them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from exact8.numerics import Array

from .architecture import DOWN, FIRST_NORM, GATE, KEY, MIX, QUERY, SECOND_NORM, UP, VALUE, in_layer
from .blocks import Blocks, Feedback, as_multiplied, joined, round_in_blocks
from .curvature import damped_products, segments
from .forward import Layer, by_sequence, gated, inverse_rms

_SOURCES = {QUERY: FIRST_NORM, MIX: VALUE, GATE: SECOND_NORM, DOWN: UP}
"""The weights that a projection's input is in proportion to."""


@dataclass
class RoundedLayer(Layer):
    """It computes as the written file does, but for the order of float sums."""

    blocks: dict[str, Blocks]

    @staticmethod
    def of(layer: Layer, blocks: dict[str, Blocks]) -> RoundedLayer:
        values = {name: each.values(layer.weights[name].shape[1]) for name, each in blocks.items()}
        return RoundedLayer(layer.design, layer.index, layer.weights | values, layer.biases, blocks)

    def project(self, name: str, x: Array) -> Array:
        return super().project(name, as_multiplied(x) if name in self.blocks else x)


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


def round_layer(layer: Layer, x: Array, bits: Mapping[str, int]) -> dict[str, Blocks]:
    """It turns `x` from the layer's input into its output, in place. A matrix with no `bits` is left out."""
    blocks: dict[str, Blocks] = {}

    def round_readers(inputs: Array, *names: str) -> None:
        chosen = {name: bits[full] for name in names if (full := in_layer(layer.index, name)) in bits}
        pieces: dict[str, list[Blocks]] = {name: [] for name in chosen}
        rows = inputs.reshape(-1, inputs.shape[-1])
        for part in segments(rows.shape[1]) if chosen else ():
            feedback = Feedback.of(damped_products(rows[:, part]))
            for name, own in chosen.items():
                pieces[name].append(round_in_blocks(layer.weights[name][:, part], feedback, own))
        blocks.update({name: joined(each, 1) for name, each in pieces.items()})

    def add_branch(inputs: Array, name: str) -> None:
        x[...] += layer.project(name, inputs)
        inputs *= inverse_rms(x, layer.design.epsilon)  # As the next norm will scale each token's error.
        round_readers(inputs, name)

    round_readers(normal := layer.normalized(FIRST_NORM, x), QUERY, KEY, VALUE)
    add_branch(by_sequence(layer.attend, *(layer.project(name, normal) for name in (QUERY, KEY, VALUE))), MIX)
    round_readers(normal := layer.normalized(SECOND_NORM, x), GATE, UP)
    add_branch(by_sequence(lambda own: gated(layer.project(GATE, own), layer.project(UP, own)), normal), DOWN)
    return blocks
