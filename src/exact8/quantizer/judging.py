"""Chooses the tensors by which a quantized model is judged."""

from __future__ import annotations

from exact8.graph.model import Graph, names_read
from exact8.graph.operators.control import subgraphs_of

from .editing import Links, upstream
from .layers import Network

_REORDER = ("Compress", "NonMaxSuppression", "NonZero", "TopK", "Unique")
_DECIDE = (
    "ArgMax", "ArgMin", "Ceil", "Equal", "Floor", "Greater", "GreaterOrEqual", "Hardmax", "Less", "LessOrEqual",
    "Round", "Sign",
)  # fmt: skip


def with_earlier_layouts(graph: Graph, names: list[str]) -> list[str]:
    """And what each was before it was reshaped, since that may have hidden its channels."""
    links, found = Links(graph), list(names)
    for name in names:
        while (node := links.producers.get(name)) and node.op in ("Flatten", "Reshape", "Transpose"):
            name = node.inputs[0]
        found += [name] if name in links.producers else []
    return list(dict.fromkeys(found))


def before_decisions(network: Network) -> list[str]:
    """The outputs, or for one that follows from a decision, what the decision is made on.

    The least error can reorder two boxes or change a label, which an SQNR would take for ruin.
    """
    graph = network.graph
    before_layers = upstream(graph, [layer.input for layer in network.with_scheme("static", "per-row")])
    noisy, decided, deciders = set[str](), set[str](), list[str]()
    for node in graph.nodes:
        sources = [] if node.op in ("Shape", "Size") else names_read(node)
        is_last = before_layers.isdisjoint(node.outputs)
        decides = not noisy.isdisjoint(sources) and (node.op in _REORDER or (node.op in _DECIDE and is_last))
        if decides or not decided.isdisjoint(names_read(node)):
            decided.update(node.outputs)
            deciders += [name for name in sources if name in noisy and (is_last or decides)]
        elif node in network.layers or not noisy.isdisjoint(sources) or subgraphs_of(node):
            noisy.update(filter(None, node.outputs))
    return list(dict.fromkeys([*(port.name for port in graph.outputs if port.name not in decided), *deciders]))
