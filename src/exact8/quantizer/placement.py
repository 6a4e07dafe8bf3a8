"""Decides which activations are stored as uint8.

ONNX Runtime runs a convolution in integers only if its result is quantized at once, or after a ReLU or Clip.
So a residual branch is rounded before its sum too, which exact8 does in registers inside the one kernel.
A tensor that leads to no int8 layer is never rounded.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from exact8.graph.model import Graph, Node, all_nodes

from .editing import Links, upstream
from .layers import FloatLayer, Network

_KEEP_VALUES = ("MaxPool", "Identity")
_AVERAGES = ("AveragePool", "GlobalAveragePool", "ReduceMean")
_STORE_RESULT = (
    "Add", "Mul", "Concat", "AveragePool", "GlobalAveragePool", "Resize", "Pad", "Relu", "Clip", "LeakyRelu",
    "HardSwish",
)  # fmt: skip
MOVES = ("DepthToSpace", "Flatten", "Reshape", "Slice", "SpaceToDepth", "Split", "Squeeze", "Transpose", "Unsqueeze")
CARRY_CODES = (*_KEEP_VALUES, *_STORE_RESULT, *MOVES)
_GATES = ("Sigmoid", "HardSigmoid")
_NEED_FLOATS = (*_GATES, "Softmax", "LogSoftmax", "Exp", "Shape", "Size")
"""Nothing is rounded for the sake of what follows these. They magnify an error, or do not read the values."""

_STEP_RATIO = 4
"""How much coarser a tensor may be than the input of the convolution that it leads to."""


def place(graph: Graph, layers: Iterable[FloatLayer], unrounded: Collection[str] = ()) -> dict[str, str]:
    """The tensors to quantize for these int8 layers, each with the tensor whose grid it takes: mostly itself.

    It does not look inside subgraphs. Each quantizes for itself what it takes from outside.
    """
    own = set(graph.nodes)
    products = [layer for layer in layers if layer.node in own and layer.scheme in ("static", "per-row")]
    links, convolutions = Links(graph), {layer.node for layer in products if layer.taps}
    inputs = {node.inputs[0] for node in convolutions}
    before_convolutions = upstream(graph, inputs, _NEED_FLOATS)
    before_products = upstream(graph, [layer.input for layer in products], _NEED_FLOATS)

    placed = {name: name for name in [port.name for port in graph.inputs] + graph.free_names() if name in inputs}
    gates: set[str] = set()
    for node in graph.nodes:
        result = node.outputs[0]
        operands = node.inputs if node.op in ("Add", "Mul", "Concat") else node.inputs[:1]
        reads_codes = all(name in placed or name in gates for name in operands)
        if node.op in _GATES:
            gates.add(result)
        elif node.op in _KEEP_VALUES and operands[0] in placed and result in before_convolutions:
            placed[result] = placed[operands[0]]
        elif result in (before_products if node in convolutions else before_convolutions) and (
            node in convolutions or (node.op in _STORE_RESULT and reads_codes)
        ):
            if clamp := links.only_reader(result, "Relu", "Clip"):
                result = clamp.outputs[0]
            if result not in links.outputs and result not in unrounded:
                placed[result] = result
        placed.update((name, name) for name in node.outputs if name in inputs and name not in placed)
    return placed


def too_coarse(
    network: Network, steps: Mapping[str, float], uneven: Collection[str], scalings: Collection[Node]
) -> set[str]:
    """The tensors whose rounding would spoil what the layers after them get.

    In an `uneven` tensor many channels would have few codes, which matters unless it only passes on to a convolution
    as it is. `scalings` are the nodes that make quiet channels loud.
    """
    limits: dict[str, float] = defaultdict(lambda: math.inf)
    transformed: set[str] = set()
    for node in reversed(list(all_nodes(network.graph))):
        limit, is_transformed = min(limits[name] for name in node.outputs), not transformed.isdisjoint(node.outputs)
        if node in network.layers and network.layers[node].taps:
            limit, is_transformed = _STEP_RATIO * steps.get(node.inputs[0], math.inf), False
        elif node in scalings:
            limit = 0
        elif node.op in (*_AVERAGES, *_NEED_FLOATS):
            continue
        elif node.op not in CARRY_CODES:
            limit, is_transformed = math.inf if limit or node in network.layers else 0, True
        limits.update([(name, min(limits[name], limit)) for name in node.inputs])
        transformed.update(node.inputs if is_transformed else ())
    return {name for name, step in steps.items() if step > limits[name] or (name in transformed and name in uneven)}


def rectified_summands(graph: Graph, placed: Iterable[str]) -> dict[str, str]:
    """Tensors whose one use is `relu(tensor + other)`, each with that other."""
    links, pairs = Links(graph), {}
    for name in placed:
        if (total := links.only_reader(name, "Add")) and links.only_reader(total.outputs[0], "Relu"):
            pairs[name] = total.inputs[1 - total.inputs.index(name)]
    return pairs
