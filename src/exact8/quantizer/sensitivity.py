"""Estimates how much noise in each channel of a layer's input reaches the outputs."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from exact8.graph.model import all_nodes
from exact8.numerics import Array

from .layers import FloatLayer, Network
from .statistics import ChannelSizes

_PASS_ON = (
    "Add", "AveragePool", "Clip", "Elu", "Flatten", "Gelu", "GlobalAveragePool", "HardSwish", "Identity", "LeakyRelu",
    "MaxPool", "Mish", "Mul", "PRelu", "Pad", "Relu", "Resize", "Swish",
)  # fmt: skip
_LEAST_ACTIVITY = 0.02
"""A channel that a ReLU always shut in calibration may still open later."""


def noise_gains(network: Network, activations: Mapping[str, ChannelSizes]) -> dict[FloatLayer, Array]:
    """For each product. A ReLU passes noise while it is open, and other activations always.

    Before any other operator, all channels count the same.
    """
    of_tensors: dict[str, Array] = {}
    gains = {}
    for node in reversed(list(all_nodes(network.graph))):
        gain, layer = of_tensors.get(node.outputs[0]), network.layers.get(node)
        if layer and layer.scheme in ("static", "per-row"):
            is_usable = gain is not None and gain.size == layer.output_channels and 0 < gain.max() < np.inf
            gain = gains[layer] = layer.input_gains(gain if is_usable else None)
        elif node.op not in _PASS_ON or gain is None:
            continue
        elif node.op == "Relu" and (sizes := activations.get(node.outputs[0])) and sizes.activity.size == gain.size:
            gain = gain * np.maximum(sizes.activity, _LEAST_ACTIVITY)
        for name in node.inputs:
            known = of_tensors.get(name)
            of_tensors[name] = gain + known if known is not None and known.size == gain.size else gain
    return gains
