"""Replaces the nodes that no operator runs as they stand: old forms, sequences, and ONNX's own functions."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Protocol

from exact8.graph.model import Graph, Node, Port, all_nodes
from exact8.graph.operators.dtypes import NUMBERS
from exact8.graph.registry import OPERATORS, find
from exact8.graph.tracing.tensor import INT32, INT64
from exact8.graph.value_types import ValueTypes
from exact8.numerics import Array

from .names import UniqueNames
from .opsets import BASE_OPSET
from .replacement import Replacement
from .schema import FunctionProto
from .sequences import Sequences
from .upgrades import upgrade_for


class Reader(Protocol):
    value_names: UniqueNames
    node_names: UniqueNames

    def declarations(self) -> Iterable[Port]: ...

    def inlined(self, function: FunctionProto, call: Node) -> Graph: ...


def needs_rewriting(node: Node) -> bool:
    return "." not in node.op and (node.op not in OPERATORS or upgrade_for(node) is not None)


class Rewriter:
    """A node for which it knows nothing stays, so that one error can name all that is not supported."""

    def __init__(self, reader: Reader, overridable: Collection[str]) -> None:
        self._reader, self._overridable = reader, overridable
        self._types = ValueTypes(reader.declarations())
        self._constants: dict[str, Array] = {}
        self._sequences = Sequences(self._constants)

    def rewrite(self, graph: Graph, owner: Node | None = None) -> None:
        self._types.add_graph(graph, owner)
        self._constants.update(item for item in graph.constants.items() if item[0] not in self._overridable)
        nodes, graph.nodes = graph.nodes, []
        for node in nodes:
            if replacement := self._replacement(node):
                graph.nodes += replacement.nodes
                graph.constants.update(replacement.constants)
            else:
                self._keep(node)
                graph.nodes.append(node)
        for port in graph.outputs:
            self._sequences.check_tensor(port.name, f"an output of {owner or 'the graph'}")

    def _keep(self, node: Node) -> None:
        node.opset = node.opset if "." in node.op else max(node.opset, BASE_OPSET)
        for name in node.inputs if node.op in OPERATORS else ():
            self._sequences.check_tensor(name, node)
        for value in node.attributes.values():
            if isinstance(value, Graph):
                self.rewrite(value, node)
        self._types.add_node(node)

    def _replacement(self, node: Node) -> Graph | None:
        """Its own nodes are rewritten too."""
        new = Replacement(node, self._types, self._reader.value_names, self._reader.node_names)
        if upgrade := upgrade_for(node):
            upgrade(new)
        elif node.op == "CenterCropPad" and self._types[new.inputs(2)[1]].dtype == INT32:  # Its body needs int64.
            new.finish(node.op, node.inputs[0], new.add("Cast", node.inputs[1], to=NUMBERS[INT64]))
        elif not self._sequences.rewrite(new):
            return self._expansion(node, new.opset) if needs_rewriting(node) else None
        self.rewrite(new.graph)
        return new.graph

    def _expansion(self, node: Node, opset: int) -> Graph | None:
        from .function_bodies import function_for  # It imports the whole of ONNX's package.

        if (function := function_for(node, opset, self._types)) is None:
            return None
        body = self._reader.inlined(function, node)
        self.rewrite(body)
        return body if all(map(find, all_nodes(body))) else None
