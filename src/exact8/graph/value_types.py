"""The types of a graph's tensors, as far as they follow without tracing it.

ONNX's own inference is not used: it knows no operator of ONNX Runtime's, and some damaged nodes crash it.
"""

from __future__ import annotations

from collections.abc import Iterable

from exact8.numerics import DType

from .model import Graph, Node, Port
from .registry import find
from .result_types import result_type

_KEEP_FIRST_SHAPE = ("CastLike", "CumSum", "DequantizeLinear", "QuantizeLinear", "ScatterElements", "ScatterND")

Shape = tuple[int | str | None, ...]


class ValueTypes:
    """It is told of each graph, and then of that graph's nodes in order."""

    def __init__(self, declarations: Iterable[Port]) -> None:
        self._ports = {port.name: port for port in declarations}

    def __getitem__(self, name: str) -> Port:
        return self._ports.get(name) or Port(name, None, None)

    def add_graph(self, graph: Graph, owner: Node | None = None) -> None:
        """Unless they declare them, the inputs of a Loop's or a Scan's body have the types of its owner's."""
        for port in (*graph.outputs, *graph.inputs):
            self._learn(port.name, port.dtype, port.shape)
        for port, source in zip(graph.inputs, owner.inputs if owner else (), strict=False):
            self._learn(port.name, self[source].dtype if port.dtype is None else None, None)
        for name, value in graph.constants.items():
            self._learn(name, value.dtype, value.shape)

    def add_node(self, node: Node) -> None:
        for position, name in enumerate(node.outputs):
            dtype = result_type(node, position, lambda source: self[source].dtype)
            self._learn(name, dtype, None if position else self._shape(node))

    def _learn(self, name: str, dtype: DType | None, shape: Shape | None) -> None:
        if name:
            known = self[name]
            shape = shape if known.shape is None else known.shape
            self._ports[name] = Port(name, known.dtype if dtype is None else dtype, shape)

    def _shape(self, node: Node) -> Shape | None:
        """Through the operators that a weight may pass, and the rank through those that broadcast."""
        shapes = [self[name].shape for name in node.inputs if name]
        if not shapes or not (entry := find(node)):
            return None
        if node.op in _KEEP_FIRST_SHAPE or (entry.elementwise and len(shapes) == 1):
            return shapes[0]
        if None in shapes or not (entry.elementwise or node.op in ("Concat", "Slice", "Transpose")):
            return None
        return (None,) * max(len(shape or ()) for shape in (shapes if entry.elementwise else shapes[:1]))
