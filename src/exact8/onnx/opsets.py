"""Which versions of ONNX's operators are read."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from exact8.graph.model import ModelError

from .schema import text

OLDEST_OPSET = 7
BASE_OPSET = 11
"""A graph has no node from before it: older ones are read as its own, or rewritten."""
NEWEST_OPSET = 29

_SAME_SINCE = {
    1: """ArgMax ArgMin Constant Conv ConvTranspose DepthToSpace Flatten Gather GlobalAveragePool GlobalMaxPool Hardmax
        Identity If LRN LogSoftmax Loop LpNormalization MatMul MaxPool Not RandomNormal RandomNormalLike RandomUniform
        RandomUniformLike ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
        ReduceSum ReduceSumSquare Shape Size Slice Softmax Softplus Softsign SpaceToDepth Squeeze TopK Transpose
        Unsqueeze""",
    2: "GlobalLpPool LpPool Pad Split",
    4: "Concat",
    5: "Reshape",
    6: """Abs Cast Ceil Clip Elu Exp Floor HardSigmoid InstanceNormalization LeakyRelu Log Max Mean Min Neg Reciprocal
        Relu Selu Sigmoid Sqrt Sum Tanh Tile""",
}
"""From each of these opsets on, a valid node of these operators means what it means in the oldest supported one."""

_FIRST_OPSET = {op: opset for opset, ops in _SAME_SINCE.items() for op in ops.split()}


def domain_name(domain: str) -> str:
    return "" if domain == "ai.onnx" else text(domain)


def read_opsets(imports: Iterable[Any]) -> dict[str, int]:
    return {domain_name(entry.domain): entry.version for entry in imports}


def check_opset(op: str, opset: int, subject: object) -> None:
    if not _FIRST_OPSET.get(op, OLDEST_OPSET) <= opset <= NEWEST_OPSET:
        raise ModelError(
            f"{subject} is from opset {opset}, and opsets {OLDEST_OPSET} to {NEWEST_OPSET} are supported: convert the"
            f" model with onnx.version_converter.convert_version(model, {min(max(opset, 13), NEWEST_OPSET)})"
        )
