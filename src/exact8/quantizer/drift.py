"""Measures the mean error that rounding activations leaves in each convolution's input, for its bias to take away.

A channel that hardly varies is always rounded the same way. That error does not average out, as noise does.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from exact8.graph.model import Graph
from exact8.numerics import Array
from exact8.progress import Progress

from .editing import Builder
from .layers import FloatLayer, Network
from .placement import CARRY_CODES, place
from .probing import Probe
from .ranges import Grid
from .recording import Recording
from .result import tracked
from .rewriting import build, rounded_copy

_MOST_SAMPLES = 16


def input_drifts(
    network: Network, grids: Mapping[str, Grid], samples: Recording, threads: int, progress: Progress
) -> dict[FloatLayer, Array]:
    """By channel, for the convolutions of the main graph."""
    own = set(network.graph.nodes)
    layers = [layer for layer in network.with_scheme("static") if layer.node in own and not layer.is_transposed]
    if not layers:
        return {}
    graph, errors = _with_errors(network, grids, layers)
    probe, means = Probe(graph, errors.values(), threads), {name: list[Array]() for name in errors.values()}
    step = -(-len(samples) // _MOST_SAMPLES)
    for index, feed in enumerate(tracked(samples, len(samples), "Correcting biases", progress)):
        for name, (values,) in probe(feed).items() if index % step == 0 else ():
            means[name] += [row.ravel() for row in values if np.isfinite(row).all()]
    return {layer: np.mean(rows, axis=0) for layer in layers if (rows := means[errors[layer.input]])}


def _with_errors(network: Network, grids: Mapping[str, Grid], layers: list[FloatLayer]) -> tuple[Graph, dict[str, str]]:
    """Beside the float network runs a rounded copy of what lies between its layers.

    The layers themselves read the float tensors, so an error is counted only by the first ones that it reaches.
    """
    graph, placed = build(network), place(network.graph, network.with_scheme(), network.unrounded)
    builder, copies = Builder(graph), dict[str, str]()
    builder.nodes = list(graph.nodes)
    copies |= {
        port.name: rounded_copy(builder, port.name, grids[port.name]) for port in graph.inputs if port.name in placed
    }
    for node in network.graph.nodes:
        results = dict(zip(node.outputs, node.outputs, strict=True))
        if node.op in CARRY_CODES and not copies.keys().isdisjoint(node.inputs):
            results = {name: name and builder.name(f"{name}/copy") for name in node.outputs}
            inputs = [copies.get(name, name) for name in node.inputs]
            builder.nodes.append(
                replace(node, name=builder.name(node.name), inputs=inputs, outputs=[*results.values()])
            )
            copies |= {name: copy for name, copy in results.items() if name}
        copies |= {name: rounded_copy(builder, results[name], grids[name]) for name in node.outputs if name in placed}
    names = dict.fromkeys(layer.input for layer in layers)
    errors = {
        name: builder.add("GlobalAveragePool", name, builder.add("Sub", name, copies[name], name)) for name in names
    }
    return replace(graph, nodes=builder.nodes, constants=builder.constants), errors
