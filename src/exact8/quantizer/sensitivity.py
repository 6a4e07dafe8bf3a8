"""Estimates how much noise in each channel of a layer's input reaches the outputs, from the weights alone."""

from __future__ import annotations

import numpy as np

from exact8.graph.model import all_nodes
from exact8.numerics import Array

from .layers import FloatLayer, Network

_PASS_ON = (
    "Add", "AveragePool", "Clip", "Elu", "Flatten", "Gelu", "GlobalAveragePool", "HardSwish", "Identity", "LeakyRelu",
    "MaxPool", "Mish", "Mul", "PRelu", "Pad", "Relu", "Resize", "Swish",
)  # fmt: skip


def noise_gains(network: Network) -> dict[FloatLayer, Array]:
    """For each product. Activations count as linear, and all channels as equal before any other operator."""
    of_tensors: dict[str, Array] = {}
    gains = {}
    for node in reversed(list(all_nodes(network.graph))):
        gain, layer = of_tensors.get(node.outputs[0]), network.layers.get(node)
        if layer and layer.scheme in ("static", "per-row"):
            is_usable = gain is not None and gain.size == layer.output_channels and 0 < gain.max() < np.inf
            gain = gains[layer] = layer.input_gains(gain if is_usable else None)
        elif node.op not in _PASS_ON or gain is None:
            continue
        for name in node.inputs:
            known = of_tensors.get(name)
            of_tensors[name] = gain + known if known is not None and known.size == gain.size else gain
    return gains
