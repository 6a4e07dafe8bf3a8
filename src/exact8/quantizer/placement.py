"""Decides which activations are stored as uint8.

ONNX Runtime runs a convolution in integers only if its result is quantized at once, or after a ReLU or Clip.
So a residual branch is rounded before its sum too, which exact8 does in registers inside the one kernel.
"""

from __future__ import annotations

from collections.abc import Iterable

from exact8.graph.model import Graph

from .editing import Links
from .layers import FloatLayer

_KEEP_VALUES = ("MaxPool", "Identity")
_STORE_RESULT = (
    "Add", "Mul", "Concat", "AveragePool", "GlobalAveragePool", "Resize", "Pad", "Relu", "Clip", "LeakyRelu",
    "HardSwish",
)  # fmt: skip
_GATES = ("Sigmoid", "HardSigmoid")


def place(graph: Graph, convolutions: Iterable[FloatLayer]) -> dict[str, str]:
    """The tensors to quantize, each with the tensor whose grid it takes: mostly itself."""
    links, nodes = Links(graph), {layer.node for layer in convolutions}
    inputs = {node.inputs[0] for node in nodes}
    upstream = set(inputs)
    for node in reversed(graph.nodes):
        if not upstream.isdisjoint(node.outputs):
            upstream.update(node.inputs)

    placed = {port.name: port.name for port in graph.inputs if port.name in inputs}
    gates: set[str] = set()
    for node in graph.nodes:
        result = node.outputs[0]
        operands = node.inputs if node.op in ("Add", "Mul", "Concat") else node.inputs[:1]
        reads_codes = all(name in placed or name in gates for name in operands) and result in upstream
        if node.op in _KEEP_VALUES and reads_codes and operands[0] in placed:
            placed[result] = placed[operands[0]]
        elif node in nodes or (node.op in _STORE_RESULT and reads_codes):
            if clamp := links.only_reader(result, "Relu", "Clip"):
                result = clamp.outputs[0]
            if result not in links.outputs:
                placed[result] = result
        elif node.op in _GATES and reads_codes:
            gates.add(result)
        placed.update((name, name) for name in node.outputs if name in inputs and name not in placed)
    return placed


def rectified_summands(graph: Graph, placed: Iterable[str]) -> dict[str, str]:
    """Tensors whose one use is `relu(tensor + other)`, each with that other."""
    links, pairs = Links(graph), {}
    for name in placed:
        if (total := links.only_reader(name, "Add")) and links.only_reader(total.outputs[0], "Relu"):
            pairs[name] = total.inputs[1 - total.inputs.index(name)]
    return pairs
