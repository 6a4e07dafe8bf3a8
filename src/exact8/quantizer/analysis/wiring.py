"""Who makes and who reads each tensor of a graph."""

from __future__ import annotations

import functools
from collections import defaultdict

from exact8.graph.model import Graph, Node, names_read

from ..constants import Constants


class Wiring:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.producers = {name: node for node in graph.nodes for name in node.outputs if name}
        self.readers: dict[str, list[Node]] = defaultdict(list)
        self.varying = {port.name for port in graph.inputs}
        """The tensors that depend on an input."""
        for node in graph.nodes:
            for name in dict.fromkeys(names_read(node)):
                self.readers[name].append(node)
            if not self.varying.isdisjoint(names_read(node)):
                self.varying.update(filter(None, node.outputs))

    @functools.cached_property
    def constants(self) -> Constants:
        return Constants(self.graph)

    def producer(self, name: str, op: str) -> Node | None:
        """The node that makes a tensor, if it is this operator of any domain."""
        node = self.producers.get(name)
        return node if node and short_op(node) == op else None

    def only_reader(self, name: str) -> Node | None:
        return self.readers[name][0] if len(self.readers[name]) == 1 else None


def short_op(node: Node) -> str:
    return node.op.rpartition(".")[2]
