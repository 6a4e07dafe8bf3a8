"""The element types of a node's results, from its attributes and the types of its inputs."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from exact8.numerics import DType

from .model import Graph, Node, Port
from .operators.dtypes import DTYPES

TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")

_RESULTS: dict[tuple[int | str, ...], str] = {
    ("bool",): "Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual OptionalHasElement exact8.PaddingMask",
    ("int32",): "ConvInteger MatMulInteger Multinomial com.microsoft.MatMulInteger16",
    ("int64",): "ArgMax ArgMin NonMaxSuppression NonZero Shape Size exact8.SplitCount",
    ("float32",): """BlackmanWindow ConstantOfShape HammingWindow HannWindow MelWeightMatrix RandomNormal RandomUniform
        TfIdfVectorizer exact8.CachedPast""",
    ("float32", "int32"): "com.microsoft.QEmbedLayerNormalization",
    ("uint8", "float32", "uint8"): "DynamicQuantizeLinear",
    (0, "bool"): "Dropout",
    (0, "int64"): "MaxPool TopK Unique",
    (0, "float32"): "LayerNormalization",
    (1, "float32"): "SimplifiedLayerNormalization",
    (0, "float32", "float32", 0): """com.microsoft.SkipLayerNormalization
        com.microsoft.SkipSimplifiedLayerNormalization""",
    (0, 0, 2, 0): "Attention",
    (0, 3): "BatchNormalization",
    (1,): """CastLike DequantizeLinear RMSNormalization Where com.microsoft.DequantizeLinear
        com.microsoft.QLinearConcat com.microsoft.QLinearWhere exact8.DequantizeHalfBytes""",
    (2,): """OneHot QuantizeLinear com.microsoft.MatMulIntegerToFloat com.microsoft.QAttention
        com.microsoft.QuantizeLinear com.microsoft.GatherBlockQuantized""",
    (2, "int32", 2): "com.microsoft.EmbedLayerNormalization",
    (7,): "QLinearConv QLinearMatMul com.microsoft.QLinearConv",
    (8,): "com.microsoft.QGemm",
}
"""Each result's type, or the position of the input that has it. The last entry repeats. Other operators have (0,)."""
_RESULTS_OF = {op: results for results, ops in _RESULTS.items() for op in ops.split()}
_WITHOUT_ZERO_POINT = {
    "QuantizeLinear": "uint8", "com.microsoft.QuantizeLinear": "uint8", "com.microsoft.QGemm": "float32",
}  # fmt: skip


def result_type(node: Node, position: int, type_of: Callable[[str], DType | None]) -> DType | None:
    """None if it is not known. `type_of` also answers for the outputs of the node's subgraphs."""
    if node.op.startswith(("tf.", "tflite.")):
        return None
    if body := next((value for value in node.attributes.values() if isinstance(value, Graph)), None):
        ports = body.outputs[position + (node.op == "Loop") :]  # A Loop's body returns its condition first.
        return _port_type(ports[0], type_of) if ports else None
    for name in TYPE_ATTRIBUTES:
        if isinstance(code := node.attributes.get(name), int) and code:
            return DTYPES.get(code)
    if isinstance(value := node.attributes.get("value"), np.ndarray):
        return np.dtype(value.dtype)
    results = _RESULTS_OF.get(node.op, (0,))
    source = results[min(position, len(results) - 1)]
    if isinstance(source, str):
        return np.dtype(source)
    if source < len(node.inputs) and node.inputs[source]:
        return type_of(node.inputs[source])
    return np.dtype(_WITHOUT_ZERO_POINT[node.op]) if node.op in _WITHOUT_ZERO_POINT else None


def _port_type(port: Port, type_of: Callable[[str], DType | None]) -> DType | None:
    dtype = type_of(port.name)
    return port.dtype if dtype is None else dtype
