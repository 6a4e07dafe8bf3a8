"""The limit of the promise that a model gives the same bits on every CPU.

Kernels keep it. NumPy's arithmetic is not ours: which zero a maximum returns, or which NaN a sum, depends on the CPU.
"""

from __future__ import annotations

import numpy as np

from exact8.numerics import Array

from .model import Graph, Node, all_nodes
from .operators.control import CONTROL_FLOW
from .registry import operator_of

_ONLY_SELECT = frozenset({"Compress", "NonZero", "TopK", "Unique", "tflite.TOPK_V2"})
_ONLY_COPY = frozenset({*CONTROL_FLOW, "TensorScatter"})
_IN_FIXED_ORDER = frozenset({"Col2Im", "Det", "TfIdfVectorizer"})
"""These round each operation as IEEE 754 does, in one order, and return `with_plain_nans`."""
_ONE_DYNAMIC_SCALE = frozenset({"DynamicQuantizeLinear", "com.microsoft.DynamicQuantizeMatMul"})
_ANGLE_INPUTS = {
    "Cos": 0,
    "RotaryEmbedding": 1,
    "com.microsoft.RotaryEmbedding": 2,
    "com.microsoft.GroupQueryAttention": 7,
}


def nodes_that_may_vary(graph: Graph) -> list[Node]:
    """Those that run in NumPy and may take some bits from the CPU, in any branch of a graph that is supported."""
    return [node for node in all_nodes(graph) if operator_of(node).host and not _is_exact(node)]


def has_whole_tensor_scales(graph: Graph) -> bool:
    """Whether a run takes a scale from all the rows of a tensor, so that each row's bits depend on the others."""
    return any(node.op in _ONE_DYNAMIC_SCALE for node in all_nodes(graph))


def has_switching_angles(graph: Graph) -> bool:
    """Whether a comparison chooses the rotary angles, as in models that take other ones for a long text."""
    feeding: set[str] = set()
    for node in reversed(graph.nodes):
        if node.op in _ANGLE_INPUTS:
            feeding.update(filter(None, node.inputs[_ANGLE_INPUTS[node.op] :][:1]))
        if node.op != "Shape" and not feeding.isdisjoint(node.outputs):
            if node.op == "Greater":
                return True
            feeding.update(filter(None, node.inputs))
    return False


def _is_exact(node: Node) -> bool:
    return node.op in _ONLY_SELECT | _ONLY_COPY | _IN_FIXED_ORDER


def with_plain_nans(x: Array) -> Array:
    """Every NaN gets the one pattern that kernels store."""
    return np.where(np.isnan(x), x.dtype.type(np.nan), x) if x.dtype.kind == "f" else x
