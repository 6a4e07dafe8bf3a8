"""Groups of nodes that exporters spell out, and that become our one definition of the same function."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from .model import Graph, Node, names_read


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

    def mean_of_last_axis(self, name: str) -> Node | None:
        node = self.source(name, "ReduceMean")
        if node is None or node.attributes.get("keepdims", 1) != 1:
            return None
        is_last = self.scalar(node.inputs[1]) == -1 if len(node.inputs) > 1 else node.attributes.get("axes") == (-1,)
        return node if is_last else None


def fuse_patterns(graph: Graph) -> Graph:
    """Leaves the nodes that it made dead."""
    index = _Index(graph)
    return replace(graph, nodes=[_normalization(index, node) or node for node in graph.nodes])


def _normalization(index: _Index, divide: Node) -> Node | None:
    """`(x - mean(x)) / sqrt(mean((x - mean(x)) ** 2) + epsilon)` in float32, along the last axis."""
    if not (
        divide.op == "Div"
        and (centred := index.source(divide.inputs[0], "Sub", reads=3))
        and (mean := index.mean_of_last_axis(centred.inputs[1]))
        and mean.inputs[0] == centred.inputs[0]
        and (root := index.source(divide.inputs[1], "Sqrt"))
        and (padded := index.source(root.inputs[0], "Add"))
        and (epsilon := index.scalar(padded.inputs[1])) is not None
        and index.constants[padded.inputs[1]].dtype == "float32"
        and (variance := index.mean_of_last_axis(padded.inputs[0]))
        and (square := index.source(variance.inputs[0], "Pow", "Mul"))
        and square.inputs[0] == divide.inputs[0]
        and (index.scalar(square.inputs[1]) == 2 if square.op == "Pow" else square.inputs[1] == square.inputs[0])
    ):
        return None
    absorbed = tuple(node.name for node in (mean, centred, square, variance, padded, root))
    return Node("exact8.Normalize", divide.name, centred.inputs[:1], divide.outputs, {"epsilon": epsilon}, 1, absorbed)
