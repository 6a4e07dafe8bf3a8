"""Finds the weights on which engines that add two `uint8 * int8` products in int16 can give wrong sums."""

from __future__ import annotations

import numpy as np

from exact8.graph.model import Node
from exact8.numerics import Array

from .findings import Saturation
from .wiring import Wiring, short_op

_SAFE_SUM = np.iinfo(np.int16).max // np.iinfo(np.uint8).max
_WEIGHT_POSITIONS = {
    **dict.fromkeys(("MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "QAttention", "ConvInteger"), 1),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QGemm"), 3),
}
_BETWEEN_QDQ = ("Conv", "MatMul", "Gemm")


def saturating_weights(model: Wiring) -> list[Saturation]:
    found = []
    for node in model.graph.nodes:
        codes = _weight_codes(model, node)
        if codes is None or codes.dtype != np.int8 or codes.ndim < 2 or (rows := _along_k(node, codes)) is None:
            continue
        even = rows.shape[-1] // 2 * 2
        sums = np.add(rows[..., 0:even:2], rows[..., 1:even:2], dtype=np.int16)
        # Weights of opposite signs pass this test, and rightly: neither product can overflow alone.
        if pairs := np.count_nonzero(np.abs(sums) > _SAFE_SUM):
            found.append(Saturation(node.name, int(pairs), sums.size))
    return found


def _weight_codes(model: Wiring, node: Node) -> Array | None:
    if position := _WEIGHT_POSITIONS.get(short_op(node)):
        return model.graph.constants.get(node.inputs[position])
    if node.op in _BETWEEN_QDQ:
        activations, weights = (model.producer(name, "DequantizeLinear") for name in node.inputs[:2])
        if activations and weights:
            return model.graph.constants.get(weights.inputs[0])
    return None


def _along_k(node: Node, codes: Array) -> Array | None:
    """With the summed axis last, in ONNX Runtime's order. Its depthwise kernels widen before they add."""
    if "Conv" not in node.op:
        return codes if node.attributes.get("transB") else codes.swapaxes(-1, -2)
    if codes.shape[1] == 1 and node.attributes.get("group", 1) == len(codes) and node.op != "ConvInteger":
        return None
    return (codes if node.op == "ConvInteger" else np.moveaxis(codes, 1, -1)).reshape(len(codes), -1)
