"""Makes float16 and bfloat16 storage types: afterwards only casts, table look-ups and block scales have them.

Every other node reads and writes float32 where the model has a half type.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from exact8.numerics import HALVES, DType

from ..model import Graph, Node, Port
from ..operators.dtypes import DTYPES, NUMBERS
from ..result_types import TYPE_ATTRIBUTES, result_type
from ..tracing.tensor import FLOAT32

_WORKING_TYPES = ("precision", "softmax_precision", "stash_type")
_BLOCK_PARAMETERS = {
    "DequantizeLinear": (1,), "exact8.DequantizeHalfBytes": (1,), "com.microsoft.GatherBlockQuantized": (2,),
    "com.microsoft.MatMulNBits": (2, 3),
}  # fmt: skip


def widen_halves(graph: Graph) -> Graph:
    """The same inputs and outputs. Subgraphs take and return float32. It leaves dead nodes and casts of constants."""
    return _Widening(graph).main_graph()


class _Widening:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._nodes: list[Node] = []
        self._half_of: dict[str, DType] = {}
        """For each tensor to which the model gives a half type."""
        self._wide: dict[str, str] = {}
        """For those that exist in that type, the name of the float32 copy."""
        self._tables: set[str] = set()
        """The inputs and constants among them."""

    def main_graph(self) -> Graph:
        graph = self._graph
        for port in graph.inputs:
            self._add_table(port.name, port.dtype)
        self._add_body(graph)
        computed = {name for node in graph.nodes for name in node.outputs if name not in self._wide}
        halves = {
            port.name: half
            for port in graph.outputs
            if port.name in computed and (half := self._half_declared(port, port.name))
        }
        wide = {name: self._new_name(name, FLOAT32) for name in halves}
        nodes = [_renamed(node, wide) for node in self._nodes] if wide else self._nodes
        nodes += [_cast(wide[name], name, half) for name, half in halves.items()]
        return replace(graph, nodes=nodes)

    def _subgraph(self, graph: Graph, sources: Sequence[str]) -> Graph:
        """Its last inputs are like the last of `sources`."""
        outer, self._nodes = self._nodes, []
        for port, source in zip(reversed(graph.inputs), [*reversed(sources), *[""] * len(graph.inputs)], strict=False):
            if half := self._half_declared(port, source):
                self._half_of[port.name] = half
        self._add_body(graph)
        nodes, self._nodes = self._nodes, outer
        return Graph(nodes, graph.constants, *(list(map(self._wide_port, x)) for x in (graph.inputs, graph.outputs)))

    def _half_declared(self, port: Port, like: str) -> DType | None:
        return self._half_of.get(like) if port.dtype is None else _half(port.dtype)

    def _wide_port(self, port: Port) -> Port:
        if port.name not in self._half_of and not _half(port.dtype):
            return port
        return replace(port, name=self._wide.get(port.name, port.name), dtype=FLOAT32)

    def _add_body(self, graph: Graph) -> None:
        for name, value in graph.constants.items():
            self._add_table(name, value.dtype)
        for node in graph.nodes:
            self._add_node(node)

    def _add_table(self, name: str, dtype: DType | None) -> None:
        if half := _half(dtype):
            self._tables.add(name)
            self._add_stored(name, half)

    def _add_stored(self, name: str, half: DType) -> None:
        self._half_of[name], self._wide[name] = half, self._new_name(name, FLOAT32)
        self._nodes.append(_cast(name, self._wide[name], FLOAT32))

    def _add_node(self, node: Node) -> None:
        inputs = [self._wide.get(name, name) for name in node.inputs]
        source, result = self._half_of.get(_at(node.inputs, 0)), _at(node.outputs, 0)
        if node.op == "CastLike" and (like := self._half_of.get(node.inputs[1])):
            self._add_node(replace(node, op="Cast", inputs=node.inputs[:1], attributes={"to": NUMBERS[like]}))
        elif node.op == "Cast" and source and DTYPES.get(node.attributes["to"]) in (source, FLOAT32):
            self._nodes.append(replace(node, op="Identity", inputs=inputs, attributes={}))
            if node.attributes["to"] == NUMBERS[source] and result:
                self._half_of[result] = source
        elif node.op in ("Cast", "BitCast"):
            if node.op == "BitCast" and source:
                inputs = [self._stored(node.inputs[0])]
            self._nodes.append(replace(node, inputs=inputs))
            if (half := _half_numbered(node.attributes["to"])) and result:
                self._add_stored(result, half)
        elif node.op == "Gather" and source and result and node.inputs[0] in self._tables:
            rows, self._half_of[result] = self._new_name(result, source), source
            self._nodes.append(replace(node, inputs=[node.inputs[0], *inputs[1:]], outputs=[rows]))
            self._nodes.append(_cast(rows, result, FLOAT32))
        elif (kept := self._half_parameters(node)) and result:
            self._add_block_reader(node, [node.inputs[at] if at in kept else name for at, name in enumerate(inputs)])
        else:
            if node.op == "com.microsoft.EmbedLayerNormalization" and node.inputs[2] in self._tables:
                inputs[2] = node.inputs[2]  # It widens the words that it looks up.
            attributes = {name: self._attribute(node, name) for name in node.attributes}
            self._nodes.append(node.reading(inputs, attributes))
            for position, name in enumerate(node.outputs):
                if name and (half := _half(result_type(node, position, self._half_of.get))):
                    self._half_of[name] = half

    def _half_parameters(self, node: Node) -> Sequence[int]:
        """The positions of block scales and zero points that stay as they are, since they are a tenth of a model."""
        positions = _BLOCK_PARAMETERS.get(node.op, ())
        if not positions or (node.op == "DequantizeLinear" and not node.attributes.get("block_size")):
            return ()
        return positions if _at(node.inputs, positions[0]) in self._tables else ()

    def _add_block_reader(self, node: Node, inputs: list[str]) -> None:
        """It computes float32, which the graph must then say, whatever the type of its scales."""
        if half := _half(result_type(node, 0, self._half_of.get)):
            self._half_of[node.outputs[0]] = half
        if "Dequantize" in node.op:
            self._nodes.append(node.reading(inputs, node.attributes | {"output_dtype": NUMBERS[FLOAT32]}))
        elif "Gather" in node.op:
            rows = self._new_name(node.outputs[0], FLOAT32)
            self._nodes += [replace(node, inputs=inputs, outputs=[rows]), _cast(rows, node.outputs[0], FLOAT32)]
        else:
            self._nodes.append(node.reading(inputs))

    def _stored(self, name: str) -> str:
        if name in self._wide:
            return name
        stored = self._new_name(name, self._half_of[name])
        self._nodes.append(_cast(name, stored, self._half_of[name]))
        return stored

    def _attribute(self, node: Node, name: str) -> Any:
        value = node.attributes[name]
        if isinstance(value, Graph):
            return self._subgraph(value, node.inputs)
        if isinstance(value, np.ndarray) and _half(value.dtype):
            return value.astype(FLOAT32)
        return NUMBERS[FLOAT32] if name in TYPE_ATTRIBUTES + _WORKING_TYPES and _half_numbered(value) else value

    @functools.cached_property
    def _taken(self) -> set[str]:
        return set(_defined_names(self._graph))

    def _new_name(self, name: str, dtype: DType) -> str:
        name = f"{name} as {dtype}"
        while name in self._taken:
            name += "'"
        self._taken.add(name)
        return name


def _half(dtype: DType | None) -> DType | None:
    return dtype if dtype is not None and dtype in HALVES else None


def _half_numbered(number: object) -> DType | None:
    return _half(DTYPES.get(number)) if isinstance(number, int) else None


def _at(names: Sequence[str], position: int) -> str:
    return names[position] if position < len(names) else ""


def _cast(source: str, result: str, dtype: DType) -> Node:
    return Node("Cast", f"{source} to {dtype}", [source], [result], {"to": NUMBERS[dtype]})


def _defined_names(graph: Graph) -> Iterator[str]:
    yield from graph.constants
    yield from (port.name for port in graph.inputs)
    for node in graph.nodes:
        yield from node.outputs
        for value in node.attributes.values():
            yield from _defined_names(value) if isinstance(value, Graph) else ()


def _renamed(node: Node, names: dict[str, str]) -> Node:
    def in_graph(graph: Graph) -> Graph:
        outputs = [replace(port, name=names.get(port.name, port.name)) for port in graph.outputs]
        return replace(graph, nodes=[_renamed(each, names) for each in graph.nodes], outputs=outputs)

    attributes = {key: in_graph(value) if isinstance(value, Graph) else value for key, value in node.attributes.items()}
    inputs, outputs = ([names.get(name, name) for name in side] for side in (node.inputs, node.outputs))
    return replace(node, inputs=inputs, outputs=outputs, attributes=attributes)
