"""Groups of nodes that exporters spell out, and that become our one definition of the same function."""

from __future__ import annotations

import sys
from collections import Counter
from dataclasses import replace

from exact8.kernels.rows.symmetric import SMALLEST_NORMAL, DivideRows, DivideSkewedRows

from ..model import Graph, Node, names_read

_UINT8 = 2  # ONNX's number for the type.


class _Index:
    def __init__(self, graph: Graph) -> None:
        self.constants = graph.constants
        self._producers = {name: node for node in graph.nodes for name in node.outputs}
        self._reads = Counter(name for node in graph.nodes for name in names_read(node))
        self._reads.update(port.name for port in graph.outputs)

    def source(self, name: str, *ops: str, reads: int = 1) -> Node | None:
        """The node that makes this tensor, if it is one of `ops` and the tensor has no other use."""
        node = self._producers.get(name)
        return node if node and node.op in ops and self._reads[name] <= reads else None

    def scalar(self, name: str) -> float | None:
        value = self.constants.get(name)
        return float(value.item()) if value is not None and value.size == 1 and value.ndim <= 1 else None

    def with_scalar(self, name: str, op: str, scalar: float, reads: int = 1) -> Node | None:
        """The source, if its second of two inputs is this float32 number."""
        node = self.source(name, op, reads=reads)
        if node is None or len(node.inputs) != 2 or self.scalar(node.inputs[1]) != scalar:
            return None
        return node if self.constants[node.inputs[1]].dtype == "float32" else None

    def over_last_axis(self, name: str, op: str) -> Node | None:
        node = self.source(name, op)
        if node is None or node.attributes.get("keepdims", 1) != 1:
            return None
        is_last = self.scalar(node.inputs[1]) == -1 if len(node.inputs) > 1 else node.attributes.get("axes") == (-1,)
        return node if is_last else None


def fuse_patterns(graph: Graph) -> Graph:
    """Leaves the nodes that it made dead."""
    index = _Index(graph)
    replacements: dict[Node, Node | None] = {}
    for node in graph.nodes:
        if fused := _normalization(index, node):
            replacements[node] = fused
        elif (found := _row_quantization(index, node)) and found[0] not in replacements:
            replacements[found[0]], replacements[node] = found[1], None
    return replace(graph, nodes=list(filter(None, (replacements.get(node, node) for node in graph.nodes))))


def _row_quantization(index: _Index, cast: Node) -> tuple[Node, Node] | None:
    """The quantizer's per-row scheme: the node that makes the scales, and one that makes the codes too."""
    if cast.op != "Cast" or cast.attributes["to"] != _UINT8:
        return None
    is_skewed = index.with_scalar(cast.inputs[0], "Add", DivideSkewedRows.zero_point) is not None
    scheme = DivideSkewedRows if is_skewed else DivideRows
    if not (
        (shifted := index.with_scalar(cast.inputs[0], "Add", scheme.zero_point))
        and (rounded := index.source(shifted.inputs[0], "Round"))
        and (steps := index.source(rounded.inputs[0], "Div"))
        and (scale := index.with_scalar(steps.inputs[1], "Max", SMALLEST_NORMAL, reads=sys.maxsize))
        and (step := index.with_scalar(scale.inputs[0], "Div", scheme.top))
        and (largest := index.over_last_axis(step.inputs[0], "ReduceMax"))
        and (magnitudes := _magnitudes(index, largest.inputs[0], is_skewed))
        and all(node.inputs[0] == steps.inputs[0] for node in magnitudes)
    ):
        return None
    absorbed = tuple(node.name for node in (*magnitudes, largest, step, scale, steps, rounded, shifted))
    outputs, attributes = [cast.outputs[0], scale.outputs[0]], {"is_skewed": int(is_skewed)}
    return scale, Node("exact8.QuantizeRows", cast.name, steps.inputs[:1], outputs, attributes, 1, absorbed)


def _magnitudes(index: _Index, name: str, is_skewed: bool) -> list[Node]:
    """The nodes of `abs(x)` or `max(x, x * skew)`, if they make this tensor."""
    if not (last := index.source(name, "Max" if is_skewed else "Abs")) or not is_skewed:
        return [last] if last else []
    turned = index.with_scalar(last.inputs[1], "Mul", DivideSkewedRows.skew) if len(last.inputs) == 2 else None
    return [turned, last] if turned else []


def _normalization(index: _Index, divide: Node) -> Node | None:
    """`(x - mean(x)) / sqrt(mean((x - mean(x)) ** 2) + epsilon)` in float32, along the last axis."""
    if not (
        divide.op == "Div"
        and (centred := index.source(divide.inputs[0], "Sub", reads=3))
        and (mean := index.over_last_axis(centred.inputs[1], "ReduceMean"))
        and mean.inputs[0] == centred.inputs[0]
        and (root := index.source(divide.inputs[1], "Sqrt"))
        and (padded := index.source(root.inputs[0], "Add"))
        and (epsilon := index.scalar(padded.inputs[1])) is not None
        and index.constants[padded.inputs[1]].dtype == "float32"
        and (variance := index.over_last_axis(padded.inputs[0], "ReduceMean"))
        and (square := index.source(variance.inputs[0], "Pow", "Mul"))
        and square.inputs[0] == divide.inputs[0]
        and (index.scalar(square.inputs[1]) == 2 if square.op == "Pow" else square.inputs[1] == square.inputs[0])
    ):
        return None
    absorbed = tuple(node.name for node in (mean, centred, square, variance, padded, root))
    return Node("exact8.Normalize", divide.name, centred.inputs[:1], divide.outputs, {"epsilon": epsilon}, 1, absorbed)
