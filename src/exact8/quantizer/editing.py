"""Looks up and extends a graph."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from exact8.graph.model import Graph, Node, all_nodes, names_read
from exact8.graph.operators.control import subgraphs_of
from exact8.graph.passes.simplification import without_dead_nodes
from exact8.numerics import Array


def nested_graphs(graph: Graph) -> Iterator[Graph]:
    """The graph itself, then all those inside it."""
    yield graph
    for node in graph.nodes:
        for inner in subgraphs_of(node).values():
            yield from nested_graphs(inner)


def opsets_of(graph: Graph) -> set[tuple[str, int]]:
    """The engine's own nodes are written in standard operators, of any opset."""
    used = {(node.op.rpartition(".")[0], node.opset) for node in all_nodes(graph)}
    return {(domain, version) for domain, version in used if domain != "exact8"}


def standard_opset(graph: Graph) -> int:
    return max((version for domain, version in opsets_of(graph) if not domain), default=13)


def upstream(graph: Graph, names: Iterable[str], stops: Collection[str] = ()) -> set[str]:
    """These tensors and those that they follow from, other than through the operators in `stops`."""
    found = set(names)

    def extend(graph: Graph) -> None:
        for node in reversed(graph.nodes):
            is_needed = node.op not in stops and not found.isdisjoint(node.outputs)
            for inner in subgraphs_of(node).values():
                found.update(port.name for port in inner.outputs if is_needed)
                extend(inner)
                is_needed |= any(port.name in found for port in inner.inputs)
            found.update(node.inputs if is_needed else ())

    extend(graph)
    return found


class Links:
    """Who makes and who reads each tensor, at the time of the call. A node also reads what its subgraphs capture."""

    def __init__(self, graph: Graph) -> None:
        self.outputs = {port.name for each in nested_graphs(graph) for port in each.outputs}
        self.producers = {name: node for node in all_nodes(graph) for name in node.outputs if name}
        self.readers: dict[str, list[Node]] = defaultdict(list)
        for node in all_nodes(graph):
            for name in names_read(node):
                self.readers[name].append(node)

    def only_reader(self, name: str, *ops: str) -> Node | None:
        """The node that is this tensor's one use, if it is one of `ops`."""
        readers = self.readers[name]
        return readers[0] if len(readers) == 1 and name not in self.outputs and readers[0].op in ops else None


class Builder:
    """Makes new nodes for a graph, under names that clash with none of its own. New constants are the main graph's."""

    def __init__(self, graph: Graph) -> None:
        self.nodes: list[Node] = []
        self.opset = standard_opset(graph)
        self._graph, self.constants = graph, dict(graph.constants)
        self._by_content: dict[Hashable, str] = {}
        self._taken: set[str] = set()
        for each in nested_graphs(graph):
            self._taken.update(each.constants, (port.name for port in each.inputs))
            self._taken.update(name for node in each.nodes for name in (node.name, *node.outputs))

    def name(self, wish: str) -> str:
        name, count = wish, 1
        while name in self._taken:
            count += 1
            name = f"{wish}_{count}"
        self._taken.add(name)
        return name

    def constant(self, wish: str, value: Array) -> str:
        """Equal constants are stored once."""
        value = np.asarray(value, order="C")
        key = value.dtype, value.shape, hashlib.sha256(value.data).digest()
        if key not in self._by_content:
            self._by_content[key] = self.private_constant(wish, value)
        return self._by_content[key]

    def private_constant(self, wish: str, value: Array) -> str:
        name = self.name(wish)
        self.constants[name] = value
        return name

    def add(self, op: str, owner: str, *inputs: str, output: str = "", name: str = "", **attributes: Any) -> str:
        """Appends a node that is named after `owner` unless `name` is given, and returns its output."""
        fresh = self.name(f"{owner}/{op}")
        self.nodes.append(Node(op, name or fresh, list(inputs), [output or fresh], attributes, self.opset))
        return output or fresh

    def graph(self) -> Graph:
        """Without the nodes and constants that no output needs."""
        return without_dead_nodes(replace(self._graph, nodes=self.nodes, constants=self.constants))

    def rebuilt(self, fill: Callable[[Graph], None]) -> Graph:
        """`fill` adds the nodes of one graph. It is given each in turn, once the subgraphs in it are rebuilt."""

        def with_subgraphs(graph: Graph) -> Graph:
            nodes = []
            for node in graph.nodes:
                inner = {name: subgraph(each) for name, each in subgraphs_of(node).items()}
                nodes.append(replace(node, attributes=node.attributes | inner) if inner else node)
            return replace(graph, nodes=nodes)

        def subgraph(graph: Graph) -> Graph:
            graph, self.nodes = with_subgraphs(graph), []
            fill(graph)
            return without_dead_nodes(replace(graph, nodes=self.nodes))

        main, self.nodes = with_subgraphs(self._graph), []
        fill(main)
        return self.graph()
