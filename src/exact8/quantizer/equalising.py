"""Evens out the channels of the tensors that convolutions read."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from exact8.graph.model import Graph, Node
from exact8.numerics import Array

from .balancing import Balance
from .calibration import Rescaled
from .editing import Builder, Links
from .layers import FloatLayer, Network
from .sensitivity import noise_gains
from .statistics import ChannelSizes

# A positive factor on each channel passes through these.
_CHANNELWISE = ("Relu", "LeakyRelu", "MaxPool", "AveragePool", "GlobalAveragePool", "Identity", "Add", "Flatten")
_BALANCE = Balance(strength=1, floor=0.5)
_CANDIDATES = np.array([(0, 1), *itertools.product((0.25, 0.5, 0.75, 1), (1, 1.2, 1.45, 1.75))])
"""Powers of its divisor, each with a headroom. A static range clips what calibration did not see."""
_UNTESTED = 0.75, 1.2
_FOLDS = 8
_CLIPPED_TOGETHER = 8
"""About how many values of a channel are clipped with its peak: neighbours rise and fall together."""
_GOOD_ENOUGH, _WORTH_A_NODE = 10 ** (32 / 10), 10 ** (4 / 10)
"""As ratios of powers: an SQNR that needs no help, and the least gain for which a Mul is added."""


def equalise(network: Network, activations: Mapping[str, ChannelSizes]) -> tuple[dict[str, Rescaled], list[Node]]:
    """Returns the tensors that it rescaled or made, and the nodes that it added.

    Where only operators like ReLU lie between convolutions, their weights take the factors. Elsewhere a Mul does, if
    the tensor needs it: the layer before then gives floats, which ONNX Runtime cannot compute in integers.
    """
    gains, rescaled = noise_gains(network, activations), dict[str, Rescaled]()
    for names, writers, readers in _closed_regions(network):
        if sizes := [activations[name] for name in names if name in activations and activations[name].peak.any()]:
            divisor, headroom = _best_divisor(sizes, np.sum([gains[layer] for layer in readers], axis=0))
            for layer in writers:
                layer.scale_output(1 / divisor)
            for layer in readers:
                layer.expect_divided_input(divisor)
            rescaled.update((name, Rescaled(name, divisor, headroom)) for name in names if name in activations)

    builder, scalings = Builder(network.graph), []

    def fill(graph: Graph) -> None:
        readers: dict[str, list[FloatLayer]] = defaultdict(list)
        for layer in filter(None, map(network.layers.get, graph.nodes)):
            if layer.scheme == "static" and not layer.reason and layer.input not in rescaled:
                readers[layer.input].append(layer)
        for node in graph.nodes:
            if node in network.layers and network.layers[node] in readers.get(name := node.inputs[0], ()):
                layers = readers.pop(name)
                gain = np.sum([gains[layer] for layer in layers], axis=0)
                divisor, headroom = _best_divisor([activations[name]], gain)
                if _is_needed(divisor, activations[name], gain):
                    factor = builder.constant(
                        f"{name}/equalising", (1 / divisor).reshape(-1, *(1,) * len(layers[0].taps))
                    )
                    scaled = builder.add("Mul", f"{name}/equalise", name, factor)
                    rescaled[scaled] = Rescaled(name, divisor, headroom)
                    scalings.append(builder.nodes[-1])
                    for layer in layers:
                        layer.expect_divided_input(divisor)
                        layer.node.inputs = [scaled]
            builder.nodes.append(node)

    network.graph = builder.rebuilt(fill)
    return rescaled, scalings


def _best_divisor(tensors: list[ChannelSizes], gains: Array) -> tuple[Array, float]:
    """With its headroom, for tensors that share their channels. Each candidate is judged on held-out samples."""

    def full(peaks: list[Array]) -> Array:
        relative = [peak / (peak.max() or 1) for peak in peaks]
        return _BALANCE.divisor(np.max(np.broadcast_arrays(gains, *relative)[1:], axis=0), gains)

    divisor, errors = full([each.peak for each in tensors]), np.zeros(len(_CANDIDATES))
    if min(len(each.sample_peaks) for each in tensors) < _FOLDS:
        return divisor ** _UNTESTED[0], _UNTESTED[1]
    for fold in range(_FOLDS):
        seen = [np.delete(each.sample_peaks, np.s_[fold::_FOLDS], 0).max(0) for each in tensors]
        fitted = full(seen).astype(np.float64) ** _CANDIDATES[:, :1]
        for sizes, peaks in zip(tensors, seen, strict=True):
            limits = (peaks / fitted).max(1, keepdims=True) * fitted * _CANDIDATES[:, 1:]
            excess = np.maximum(sizes.sample_peaks[fold::_FOLDS, None] - limits, 0)
            steps = limits * (sizes.high.max() - sizes.low.min()) / sizes.peak.max() / 255
            errors += (_CLIPPED_TOGETHER * np.square(excess).mean(0) + sizes.nonzeros * np.square(steps) / 12) @ gains
    power, headroom = _CANDIDATES[errors.argmin()].tolist()
    return divisor**power, headroom


def _is_needed(divisor: Array, sizes: ChannelSizes, gains: Array) -> bool:
    def noise(divisor: Array) -> float:
        step = float((sizes.high / divisor).max() - (sizes.low / divisor).min()) / 255
        return float(step**2 / 12 * (np.square(divisor, dtype=np.float64) @ gains))

    before, after = noise(np.ones_like(divisor)), noise(divisor)
    return bool(before * _GOOD_ENOUGH > sizes.power @ gains and before > after * _WORTH_A_NODE)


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
                elif node in layers and not layers[node].is_shared and not layers[node].reason:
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
