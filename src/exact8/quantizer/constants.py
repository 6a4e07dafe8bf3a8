"""The tensors that follow from constants alone, such as weights that are transposed, sliced or normalised first."""

from __future__ import annotations

from exact8.graph.calls import Call
from exact8.graph.model import Graph, Node, all_nodes
from exact8.graph.operators.control import subgraphs_of
from exact8.graph.registry import operator_of
from exact8.graph.tracing.trace import ModelResources
from exact8.isa import current_isa
from exact8.numerics import Array
from exact8.runtime import default_floats

from .editing import nested_graphs


class Constants:
    """Of a checked graph and those inside it. The engine's kernels compute a value when it is first asked for."""

    def __init__(self, graph: Graph) -> None:
        self._values = {name: value for each in nested_graphs(graph) for name, value in each.constants.items()}
        self._producers: dict[str, Node] = {}
        for node in all_nodes(graph):
            is_fixed = not subgraphs_of(node) and not operator_of(node).is_random
            if is_fixed and all(name in self for name in node.inputs if name):
                self._producers.update((name, node) for name in node.outputs if name)

    def __contains__(self, name: str) -> bool:
        return name in self._values or name in self._producers

    def __getitem__(self, name: str) -> Array:
        pending = [name]
        while pending:
            if pending[-1] in self._values:
                pending.pop()
                continue
            node = self._producers[pending[-1]]
            if missing := [source for source in node.inputs if source and source not in self._values]:
                pending += missing
            else:
                self._values.update(zip(node.outputs, self._results(node), strict=False))
                self._values.pop("", None)
        return self._values[name]

    def get(self, name: str) -> Array | None:
        return None if name not in self else self[name]  # noqa: SIM401 - This is that method.

    def _results(self, node: Node) -> list[Array]:
        inputs = [self._values.get(name) for name in node.inputs]
        if node.op == "Identity":
            return [self._values[node.inputs[0]]]
        with default_floats():
            return Call(node).evaluate(ModelResources(current_isa(), threads=1), inputs)
