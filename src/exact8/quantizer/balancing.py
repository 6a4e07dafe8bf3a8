"""Moves differences between channels out of activations, which have one scale, and into weights.

Nothing here changes what the float network computes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from exact8.graph.model import Node
from exact8.numerics import Array

from .editing import Builder, Links
from .layers import FloatLayer, Network
from .statistics import Extremes

# A positive factor on each channel passes through these.
_CHANNELWISE = ("Relu", "LeakyRelu", "MaxPool", "AveragePool", "GlobalAveragePool", "Identity", "Add", "Flatten")


class _Rule(NamedTuple):
    """SmoothQuant's (Xiao et al., 2023)."""

    strength: float
    """At 1, all channels of the activation get the same peak."""
    floor: float
    """A channel that calibration hardly excited may be louder later, so it counts as this share of the median."""

    def divisor(self, peaks: Array, readers: list[FloatLayer]) -> Array:
        gains = np.max([layer.input_gains() for layer in readers], axis=0)
        divisor = self._floored(peaks) ** self.strength / self._floored(gains) ** (1 - self.strength)
        return np.asarray(divisor / np.median(divisor), np.float32)

    def _floored(self, sizes: Array) -> Array:
        if not sizes.any():
            return np.ones(sizes.shape)
        least = max(self.floor * np.median(sizes[sizes > 0]), sizes.max() * 1e-4)
        return np.asarray(np.maximum(sizes.astype(np.float64), least))


# A static range clips what calibration did not see, so it is given more caution than a row's own scale.
_EQUALISING, _SMOOTHING = _Rule(strength=0.4, floor=1.0), _Rule(strength=0.5, floor=0.25)


def equalise(network: Network, activations: Mapping[str, Extremes]) -> dict[str, Array]:
    """Rescales the channels between convolutions, and returns what each tensor was divided by."""
    divisors = {}
    for names, writers, readers in _closed_regions(network):
        peaks = [activations[name].peak for name in names if name in activations]
        peaks = [peak / peak.max() for peak in peaks if peak.any()]
        if peaks:
            divisor = _EQUALISING.divisor(np.max(peaks, axis=0), readers)
            for layer in writers:
                layer.scale_output(1 / divisor)
            for layer in readers:
                layer.expect_divided_input(divisor)
            divisors.update(dict.fromkeys(names, divisor))
    return divisors


def _closed_regions(network: Network) -> Iterator[tuple[list[str], list[FloatLayer], list[FloatLayer]]]:
    """Tensors that channelwise operators join, with the layers that write and read them, if nothing else does."""
    links, layers, seen = Links(network.graph), network.layers, set()
    for start in network.with_scheme("static"):
        if start.output in seen:
            continue
        names, writers, readers, is_closed = [start.output], list[FloatLayer](), list[FloatLayer](), True
        for name in names:
            producer = links.producers.get(name)
            is_closed &= name not in links.outputs and producer is not None
            for node in filter(None, [producer, *links.readers[name]]):
                if node.op in _CHANNELWISE and node.attributes.get("axis", 1) == 1:
                    names += [other for other in dict.fromkeys([*node.inputs, *node.outputs]) if other not in names]
                elif node in layers and not layers[node].is_shared:
                    (writers if node is producer else readers).append(layers[node])
                    # A dense layer reads the last axis, which holds the channels only once it is flattened.
                    is_flat = node is not producer and producer is not None and producer.op == "Flatten"
                    is_closed &= layers[node].scheme == ("per-row" if is_flat else "static")
                else:
                    is_closed = False
        seen.update(names)
        if is_closed and readers:
            channels = {layer.output_channels for layer in writers} | {layer.input_channels for layer in readers}
            if len(channels) == len({len(layer.taps) for layer in writers}) == 1:
                yield names, writers, readers


def smooth(network: Network, rows: Mapping[str, Extremes]) -> None:
    """Rescales the inputs of dense layers: in what produces them if possible, and otherwise with a Mul."""
    links, builder = Links(network.graph), Builder(network.graph)
    readers: dict[str, list[FloatLayer]] = defaultdict(list)
    for layer in network.with_scheme("per-row"):
        if not layer.is_shared:
            readers[layer.input].append(layer)
    for node in network.graph.nodes:
        if node in network.layers and network.layers[node] in readers.get(name := node.inputs[0], ()):
            layers = readers.pop(name)
            divisor = _SMOOTHING.divisor(rows[name].peak / layers[0].input_divisor[0], layers)
            is_private = len(links.readers[name]) == len(layers) and name not in links.outputs
            if not (is_private and _fold(links.producers.get(name), 1 / divisor, network, links, builder)):
                name = builder.add("Mul", f"{name}/smooth", name, builder.constant(f"{name}/smoothing", 1 / divisor))
            for layer in layers:
                layer.expect_divided_input(divisor)
                layer.node.inputs = [name]
        builder.nodes.append(node)
    network.graph = builder.graph()


def _fold(node: Node | None, factor: Array, network: Network, links: Links, builder: Builder) -> bool:
    """Multiplies the node's result by `factor` along its last axis, if its constants can do that."""
    if node is None or any(node.outputs[1:]):
        return False
    if layer := network.layers.get(node):
        if can_scale := layer.scheme == "per-row" and not layer.is_shared:
            layer.scale_output(factor)
        return can_scale
    constants = network.graph.constants
    fixed = [place for place, name in enumerate(node.inputs) if name in constants and constants[name].ndim <= 1]
    computed = [name for name in node.inputs if name and name not in constants]
    if len(computed) != 1 or len(fixed) + 1 != len(list(filter(None, node.inputs))):
        return False
    if node.op in ("Relu", "Add"):
        source = links.producers.get(computed[0]) if links.only_reader(computed[0], node.op) else None
        if not _fold(source, factor, network, links, builder):
            return False
    elif node.op == "Mul":
        if constants[node.inputs[fixed[0]]].shape != factor.shape:
            return False
    elif node.op not in ("LayerNormalization", "RMSNormalization") or node.inputs[0] != computed[0]:
        return False
    for place in fixed:
        node.inputs[place] = builder.constant(f"{node.inputs[place]}/smoothed", constants[node.inputs[place]] * factor)
    return True
