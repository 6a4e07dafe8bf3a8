"""The types of a graph's tensors, as far as they follow without tracing it.

ONNX's own inference is not used: it knows no operator of ONNX Runtime's, and some damaged nodes crash it.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from exact8.graph.model import Graph, Node, Port
from exact8.graph.operators.dtypes import DTYPES
from exact8.graph.registry import find
from exact8.numerics import DType

_RESULTS: dict[tuple[int | str, ...], str] = {
    ("bool",): "Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual OptionalHasElement",
    ("int32",): "ConvInteger MatMulInteger Multinomial",
    ("int64",): "ArgMax ArgMin NonMaxSuppression NonZero Shape Size exact8.SplitCount",
    ("float32",): """BlackmanWindow ConstantOfShape HammingWindow HannWindow MelWeightMatrix RandomNormal RandomUniform
        TfIdfVectorizer com.microsoft.QEmbedLayerNormalization""",
    ("uint8", "float32", "uint8"): "DynamicQuantizeLinear",
    (0, "bool"): "Dropout",
    (0, "int64"): "MaxPool TopK Unique",
    (0, "float32"): "LayerNormalization",
    (1,): "CastLike DequantizeLinear Where com.microsoft.DequantizeLinear",
    (2,): """OneHot QuantizeLinear com.microsoft.MatMulIntegerToFloat com.microsoft.QAttention
        com.microsoft.QuantizeLinear""",
    (2, "int32", 2): "com.microsoft.EmbedLayerNormalization",
    (7,): "QLinearConv QLinearMatMul",
    (8,): "com.microsoft.QGemm",
}
"""Each result's type, or the position of the input that has it. The last entry repeats. Other operators have (0,)."""
_RESULTS_OF = {op: results for results, ops in _RESULTS.items() for op in ops.split()}
_WITHOUT_ZERO_POINT = {"QuantizeLinear": "uint8", "com.microsoft.QGemm": "float32"}
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
_KEEP_FIRST_SHAPE = ("CastLike", "CumSum", "DequantizeLinear", "QuantizeLinear", "ScatterElements", "ScatterND")

Shape = tuple[int | str | None, ...]


class ValueTypes:
    """It is told of each graph, and then of that graph's nodes in order."""

    def __init__(self, declarations: Iterable[Port]) -> None:
        self._ports = {port.name: port for port in declarations}

    def __getitem__(self, name: str) -> Port:
        return self._ports.get(name) or Port(name, None, None)

    def add_graph(self, graph: Graph, owner: Node | None = None) -> None:
        """The inputs of a Loop's or a Scan's body have the types of its owner's."""
        for port in (*graph.outputs, *graph.inputs):
            self._learn(port.name, port.dtype, port.shape)
        for port, source in zip(graph.inputs, owner.inputs if owner else (), strict=False):
            self._learn(port.name, self[source].dtype, None)
        for name, value in graph.constants.items():
            self._learn(name, value.dtype, value.shape)

    def add_node(self, node: Node) -> None:
        body = next((value for value in node.attributes.values() if isinstance(value, Graph)), None)
        if body:  # A Loop's body returns its condition first.
            for name, port in zip(reversed(node.outputs), reversed(body.outputs), strict=False):
                self._learn(name, self[port.name].dtype, None)
            return
        for position, name in enumerate(node.outputs):
            self._learn(name, self._dtype(node, position), None if position else self._shape(node))

    def _learn(self, name: str, dtype: DType | None, shape: Shape | None) -> None:
        if name:
            known = self[name]
            shape = shape if known.shape is None else known.shape
            self._ports[name] = replace(known, dtype=known.dtype if dtype is None else dtype, shape=shape)

    def _dtype(self, node: Node, position: int) -> DType | None:
        for name in _TYPE_ATTRIBUTES:
            if isinstance(code := node.attributes.get(name), int) and code:
                return DTYPES.get(code)
        if isinstance(value := node.attributes.get("value"), np.ndarray):
            return np.dtype(value.dtype)
        results = _RESULTS_OF.get(node.op, (0,))
        source = results[min(position, len(results) - 1)]
        if isinstance(source, str):
            return np.dtype(source)
        if source < len(node.inputs) and node.inputs[source]:
            return self[node.inputs[source]].dtype
        return np.dtype(_WITHOUT_ZERO_POINT[node.op]) if node.op in _WITHOUT_ZERO_POINT else None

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
