"""Refuses at load the element types that ONNX allows and an operator does not take.

Tracing refuses them too, but reaches a subgraph, or what follows a step in NumPy, only in a run.
"""

from __future__ import annotations

from collections.abc import Iterator

from exact8.numerics import DType

from ..model import Graph, ModelError, Node
from ..tracing.tensor import BOOL, FLOAT32
from ..value_types import ValueTypes

_FLOAT32_INPUTS = {
    **dict.fromkeys(("Conv", "ConvTranspose", "DeformConv", "GRU", "LSTM", "RNN", "com.microsoft.FusedConv"), (0,)),
    "Attention": (0, 2),
    "QuantizeLinear": (1,),
}
"""By position. Half types have been widened."""


def check_types(graph: Graph) -> None:
    if problem := next(_problems(graph, ValueTypes([])), None):
        raise ModelError(problem)


def _problems(graph: Graph, types: ValueTypes, owner: Node | None = None) -> Iterator[str]:
    types.add_graph(graph, owner)
    for node in graph.nodes:
        for value in node.attributes.values():
            yield from _problems(value, types, node) if isinstance(value, Graph) else ()
        for position, name in enumerate(node.inputs):
            if (dtype := types[name].dtype) is not None and (wanted := _wanted(node, position, dtype)):
                yield f"{node}: it is supported for {wanted}, not for {dtype}"
        types.add_node(node)


def _wanted(node: Node, position: int, dtype: DType) -> str | None:
    """What the input should be instead, if anything."""
    if position in _FLOAT32_INPUTS.get(node.op, ()) and dtype != FLOAT32:
        return "float32"
    if node.op == "GridSample" and dtype.kind != "f":
        return "floats"
    if node.op == "Resize" and dtype == BOOL and node.attributes.get("mode", "nearest") != "nearest":
        return "numbers"
    return None
