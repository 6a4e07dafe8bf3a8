"""The limit of the promise that a model gives the same bits on every CPU.

Kernels keep it. NumPy's arithmetic is not ours: which zero a maximum returns, or which NaN a sum, depends on the CPU.
"""

from __future__ import annotations

from .model import Graph, Node, all_nodes
from .registry import operator_of

_ONLY_SELECT = frozenset({"ArgMax", "ArgMin", "Compress", "Hardmax", "If", "NonZero", "TopK", "tf.ArgMax", "tf.ArgMin"})
_SCATTERS = frozenset({"ScatterElements", "ScatterND"})


def nodes_that_may_vary(graph: Graph) -> list[Node]:
    """Those that run in NumPy and do more than compare and copy, in any branch of a graph that is supported."""
    return [node for node in all_nodes(graph) if operator_of(node).host and not _only_selects(node)]


def _only_selects(node: Node) -> bool:
    return node.op in _ONLY_SELECT or (node.op in _SCATTERS and node.attributes.get("reduction", "none") == "none")
