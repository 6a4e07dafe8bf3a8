"""Recovers the factors by which exact8's quantizer rescaled the channels of tensors, whose names it keeps."""

from __future__ import annotations

import numpy as np

from exact8.graph.model import Node
from exact8.numerics import Array

from .pairing import PairedLayer, Pairing
from .wiring import Wiring

_PASS_ON = frozenset(
    {"Relu", "LeakyRelu", "MaxPool", "AveragePool", "GlobalAveragePool", "Identity", "Add", "BatchNormalization"}
)
_SCALE_BY_CONSTANT = frozenset({"Mul", "LayerNormalization", "RMSNormalization"})
_DEAD = 1e-3
"""Weights this small beside their bias are mostly rounded away, so only the bias shows the factor."""
_ROUNDING = 0.05
"""Factors that are all this close to 1 come from the rounding of the weights that they were fitted to."""


def channel_gains(pairing: Pairing) -> dict[str, Array]:
    """For each rescaled tensor, the int8 model's values over the float model's, shaped to broadcast."""
    gains: dict[str, Array] = {}
    layers = {layer.node: layer for layer in pairing.matched if not layer.is_table}
    for node in pairing.float.graph.nodes:
        gain = next((gains[name] for name in node.inputs if name in gains), None)
        if node in layers:
            gain = _fitted(pairing, layers[node], gain)
        elif node.op in _SCALE_BY_CONSTANT:
            gain = _constant_ratio(pairing, node)
        elif node.op == "Flatten" and gain is not None:
            gain = gain.ravel()
        elif node.op not in _PASS_ON:
            gain = None
        if gain is not None:
            gains[node.outputs[0]] = gain.astype(np.float32)
    return gains


def _fitted(pairing: Pairing, layer: PairedLayer, input_gain: Array | None) -> Array | None:
    """By least squares, from the weights of each output channel."""
    node, before = layer.node, _float_weights(pairing.float, layer)
    after, factor = _rounded_weights(pairing.int8, pairing.nodes_of(layer))
    if before is None or after is None or before.shape != (after := _outputs_first(node, after)).shape:
        return None
    groups = node.attributes.get("group", 1)
    grouped = (groups, len(before) // groups, before.shape[1], -1)
    factor = factor.ravel() * (1 if input_gain is None else input_gain.ravel())
    factor = factor.reshape(groups, 1, -1, 1) if factor.size > 1 else factor
    products = (after.reshape(grouped) * factor * before.reshape(grouped)).sum((2, 3), dtype=np.float64)
    gain = _ratio(products, np.square(before).reshape(grouped).sum((2, 3), dtype=np.float64))
    if biases := _biases(pairing, layer):
        is_dead = np.abs(before).reshape(len(before), -1).sum(1) < _DEAD * np.abs(biases[0])
        gain = np.where(is_dead, _ratio(biases[1], biases[0]), gain.ravel())
    return None if np.abs(gain - 1).max() < _ROUNDING else gain.reshape(-1, *(1,) * (before.ndim - 2))


def _biases(pairing: Pairing, layer: PairedLayer) -> tuple[Array, Array] | None:
    """A convolution's, before and after."""
    twin = next((node for node in pairing.nodes_of(layer) if node.op in ("Conv", "ConvTranspose")), None)
    if twin is None or min(len(twin.inputs), len(layer.node.inputs)) < 3:
        return None
    before, after = _constant(pairing.float, layer.node.inputs[2]), _constant(pairing.int8, twin.inputs[2])
    if source := pairing.int8.producer(twin.inputs[2], "DequantizeLinear"):
        codes, scales = (pairing.int8.graph.constants[name] for name in source.inputs[:2])
        after = codes * scales
    return None if before is None or after is None else (before, after)


def _float_weights(model: Wiring, layer: PairedLayer) -> Array | None:
    """With the output channels first, and a batch normalisation folded in."""
    node, weights = layer.node, _constant(model, layer.node.inputs[1])
    if weights is None or weights.ndim < 2:
        return None
    weights = weights if node.attributes.get("transB") else _outputs_first(node, weights)
    factor = np.asarray(node.attributes.get("alpha", 1), np.float32)
    for norm in filter(None, (model.producer(name, "BatchNormalization") for name in layer.chain)):
        scale, variance = _constant(model, norm.inputs[1]), _constant(model, norm.inputs[4])
        if scale is not None and variance is not None and len(scale) == len(weights):
            factor = factor * scale / np.sqrt(variance + norm.attributes.get("epsilon", 1e-5))
    return np.asarray(weights * factor.reshape(-1, *(1,) * (weights.ndim - 1)))


def _outputs_first(node: Node, weights: Array) -> Array:
    if node.op == "ConvTranspose":
        groups = node.attributes.get("group", 1)
        swapped = weights.reshape(groups, -1, *weights.shape[1:]).swapaxes(1, 2)
        return swapped.reshape(-1, *swapped.shape[2:])
    return weights if node.op == "Conv" else weights.reshape(-1, weights.shape[-1]).T


def _rounded_weights(model: Wiring, nodes: list[Node]) -> tuple[Array | None, Array]:
    """As the file lays them out, and the factors that the layer applies to its input."""
    constants, factors, codes = model.graph.constants, np.ones(()), None
    for node in nodes:
        read = [constants[name] for name in node.inputs if name in constants]
        if node.op == "DequantizeLinear" and read and read[0].ndim > 1:
            trailing = read[0].ndim - 1 - node.attributes.get("axis", 1)
            return read[0] * read[1].reshape(-1, *(1,) * trailing), factors
        if node.op == "MatMulInteger" and node.inputs[1] in constants:
            codes = read[0]
        elif node.op == "Mul" and read and read[0].ndim:
            if codes is not None:
                return codes * read[0], factors
            factors = read[0]
    return None, factors


def _constant_ratio(pairing: Pairing, node: Node) -> Array | None:
    twin = pairing.int8.producer(node.outputs[0], node.op)
    for own, other in zip(node.inputs[:2], twin.inputs if twin else (), strict=False):
        before, after = _constant(pairing.float, own), _constant(pairing.int8, other)
        if own != other and before is not None and after is not None and before.size in (1, after.size):
            return _ratio(after, before)
    return None


def _constant(model: Wiring, name: str) -> Array | None:
    return model.constants.get(name)


def _ratio(after: Array, before: Array) -> Array:
    with np.errstate(all="ignore"):
        ratio = after / before
        return np.where(np.isfinite(ratio) & (ratio > 0), ratio, 1)
