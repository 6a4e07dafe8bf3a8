"""Which versions of ONNX's operators are read."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from exact8.graph.model import ModelError

from .schema import text

OLDEST_OPSET = 11
NEWEST_OPSET = 29

_SAME_SINCE = {
    1: """ArgMax ArgMin Constant Conv DepthToSpace Flatten Gather GlobalAveragePool GlobalMaxPool Identity If LRN
        LogSoftmax MatMul MaxPool Not ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
        ReduceProd ReduceSum ReduceSumSquare Shape Size Softmax Softplus Softsign SpaceToDepth Squeeze Transpose
        Unsqueeze""",
    2: "Split",
    4: "Concat",
    5: "Reshape",
    6: """Abs Cast Ceil Elu Exp Floor HardSigmoid InstanceNormalization LeakyRelu Log Max Mean Min Neg Reciprocal Relu
        Selu Sigmoid Sqrt Sum Tanh Tile""",
    7: "Acos Add And Asin Atan AveragePool Cos Div Equal Gemm Greater Less Mul Or PRelu Pow Sin Sub Tan Xor",
    8: "Expand",
    9: "Acosh Asinh Atanh BatchNormalization ConstantOfShape Cosh Erf EyeLike IsNaN NonZero Shrink Sign Sinh Where",
    10: """ConvInteger DequantizeLinear Dropout IsInf MatMulInteger Mod NonMaxSuppression QLinearConv QLinearMatMul
        QuantizeLinear ReverseSequence Slice ThresholdedRelu TopK""",
}
"""From each of these opsets on, a valid node of these operators means what it means in the oldest supported one."""

_FIRST_OPSET = {op: opset for opset, ops in _SAME_SINCE.items() for op in ops.split()}


def domain_name(domain: str) -> str:
    return "" if domain == "ai.onnx" else text(domain)


def read_opsets(imports: Iterable[Any]) -> dict[str, int]:
    return {domain_name(entry.domain): entry.version for entry in imports}


def supported_opset(op: str, opset: int, subject: str) -> int:
    """The opset to run one of ONNX's own operators in."""
    if not _FIRST_OPSET.get(op, OLDEST_OPSET) <= opset <= NEWEST_OPSET:
        raise ModelError(
            f"{subject} is from opset {opset}, and opsets {OLDEST_OPSET} to {NEWEST_OPSET} are supported: convert the"
            f" model with onnx.version_converter.convert_version(model, {min(max(opset, 13), NEWEST_OPSET)})"
        )
    return max(opset, OLDEST_OPSET)
