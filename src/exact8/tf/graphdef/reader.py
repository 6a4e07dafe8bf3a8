"""Reads the part of a frozen GraphDef that its outputs need into a graph.

Control edges are checked and dropped, since no supported operator has a side effect.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from exact8.graph.model import Graph, ModelError, Node, Port, quoted
from exact8.graph.order import sorted_nodes
from exact8.graph.registry import OPERATORS
from exact8.graph.running.engine import check_support
from exact8.numerics import Array

from .. import operators  # noqa: F401  Registers the quantized operators.
from .results import attribute, output_count, output_port, result_port
from .schema import Message, attribute_value, parse, type_name
from .tensors import ConstantReader

_PLACEHOLDERS = ("Placeholder", "PlaceholderV2")
_VARIABLES = ("Variable", "VariableV2", "VarHandleOp", "ReadVariableOp", "ResourceGather")
_NEVER_OUTPUTS = (*_PLACEHOLDERS, "PlaceholderWithDefault", "Const", "NoOp", "Assert")
_SOURCE_ATTRIBUTES = {"Const": {"dtype", "value"}} | {
    op: {"dtype", "shape"} for op in (*_PLACEHOLDERS, "PlaceholderWithDefault")
}
_REDUNDANT_ATTRIBUTES = frozenset({
    "N", "T", "U", "Index", "SrcT", "Taxis", "Tdim", "Tidx", "Tindices", "Tlen", "Tmultiples", "Tpaddings", "Tparams",
    "Tperm", "Tshape", "index_type", "use_cudnn_on_gpu", "grad_a", "grad_b", "grad_x", "grad_y",
})  # fmt: skip
"""These describe the inputs, or advise a GPU or a gradient. They reach only the operators that ask for them."""


class _Edge(NamedTuple):
    """One output of a node."""

    node: str
    position: int

    @staticmethod
    def parse(text: str) -> _Edge:
        node, colon, digits = text.rpartition(":")
        return _Edge(node, int(digits)) if colon and digits.isdecimal() and len(digits) < 10 else _Edge(text, 0)

    def __str__(self) -> str:
        return f"{self.node}:{self.position}" if self.position else self.node


def read_graphdef(
    data: bytes, is_text: bool, inputs: Sequence[str] = (), outputs: Sequence[str] = ()
) -> tuple[Graph, list[Port]]:
    """The graph, and the constants that a caller may feed instead. A node's first output has the node's name.

    `inputs` are tensors to feed, besides the placeholders that are still needed. Without `outputs`, they are
    those of the nodes that nothing reads.
    """
    protos = _by_name(parse(data, is_text).node)
    fed = _named_edges(protos, inputs, "input")
    results = _named_edges(protos, outputs, "output") or _unread_edges(protos)
    needed = _needed(protos, results, set(fed))
    _check_frozen(needed)
    graph = Graph([], {}, [], [Port(str(edge), None, None) for edge in results])
    graph.nodes = [_node(proto, fed) for proto in needed if _is_computed(proto, protos)]
    check_support(graph)

    fed += [_Edge(proto.name, 0) for proto in needed if proto.op in _PLACEHOLDERS]
    graph.inputs = [_port(protos[edge.node], edge) for edge in fed]
    graph.constants, overridable = _constants(needed, protos)
    _check_defined(graph)
    graph.nodes = sorted_nodes(graph.nodes)
    return graph, overridable


def typed_outputs(data: bytes, is_text: bool, names: Sequence[str]) -> list[Port]:
    """The outputs of a graph that `read_graphdef` has accepted, with the types that their nodes give them."""
    protos = _by_name(parse(data, is_text).node)
    return [output_port(protos[edge.node], edge.position, str(edge)) for edge in map(_Edge.parse, names)]


def _label(proto: Message) -> str:
    return str(Node(f"tf.{proto.op}", proto.name, [], []))


@contextmanager
def _blaming(proto: Message) -> Iterator[None]:
    try:
        yield
    except (ValueError, MemoryError) as error:
        raise ModelError(f"{_label(proto)}: {error}") from None


def _data_inputs(proto: Message) -> list[_Edge]:
    return [_Edge.parse(text) for text in proto.input if not text.startswith("^")]


def _nodes_read(proto: Message) -> list[str]:
    return [_Edge.parse(text.removeprefix("^")).node for text in proto.input]


def _by_name(nodes: Sequence[Message]) -> dict[str, Message]:
    protos = {}
    for proto in nodes:
        if not proto.name or not proto.op:
            raise ModelError("a node has no name or no operator: the data is damaged, or not a GraphDef")
        if ":" in proto.name or proto.name.startswith("^"):
            raise ModelError(f"{_label(proto)} has a name that is not valid")
        if proto.name in protos:
            raise ModelError(f"{quoted(proto.name)} is defined more than once")
        protos[proto.name] = proto
    for proto in nodes:
        if unknown := [name for name in _nodes_read(proto) if name not in protos]:
            raise ModelError(f"{_label(proto)} reads {quoted(unknown[0])}, which is not defined")
    return protos


def _named_edges(protos: dict[str, Message], names: Sequence[str], role: str) -> list[_Edge]:
    edges = list(dict.fromkeys(map(_Edge.parse, names)))
    if unknown := [edge.node for edge in edges if edge.node not in protos]:
        raise ModelError(f"the {role} {quoted(unknown[0])} is not a node of the graph")
    return edges


def _unread_edges(protos: dict[str, Message]) -> list[_Edge]:
    read = {name for proto in protos.values() for name in _nodes_read(proto)}
    last = [proto for name, proto in protos.items() if name not in read and proto.op not in _NEVER_OUTPUTS]
    if not (edges := [edge for proto in last for edge in _edges_of(proto)]):
        raise ModelError("no output was found: name the outputs")
    return edges


def _edges_of(proto: Message) -> list[_Edge]:
    with _blaming(proto):
        return [_Edge(proto.name, position) for position in range(output_count(proto))]


def _needed(protos: dict[str, Message], results: Sequence[_Edge], fed: set[_Edge]) -> list[Message]:
    """In the file's order."""
    reached, pending = set(), list(results)
    while pending:
        edge = pending.pop()
        if edge not in fed and edge.node not in reached:
            reached.add(edge.node)
            pending += _data_inputs(protos[edge.node])
    return [proto for name, proto in protos.items() if name in reached]


def _check_frozen(needed: Sequence[Message]) -> None:
    for proto in needed:
        if proto.op in _VARIABLES or attribute(proto, "dtype") == "resource":
            raise ModelError(
                f"the graph is not frozen, as {_label(proto)} stands for a variable: freeze it with TensorFlow's"
                " convert_variables_to_constants_v2"
            )


def _default(proto: Message, protos: dict[str, Message]) -> str | None:
    """The Const behind a PlaceholderWithDefault. With any other default it is an identity."""
    sources = _data_inputs(proto) if proto.op == "PlaceholderWithDefault" else []
    is_constant = len(sources) == 1 and not sources[0].position and protos[sources[0].node].op == "Const"
    return sources[0].node if is_constant else None


def _is_computed(proto: Message, protos: dict[str, Message]) -> bool:
    return proto.op not in (*_PLACEHOLDERS, "Const", "NoOp") and not _default(proto, protos)


def _node(proto: Message, fed: Sequence[_Edge]) -> Node:
    op = f"tf.{proto.op}"
    asked = {name for entry in OPERATORS.get(op, ()) for name in entry.attributes}
    unused = (_REDUNDANT_ATTRIBUTES - asked) | _SOURCE_ATTRIBUTES.get(proto.op, set())
    attributes = {name: attribute_value(proto.attr[name]) for name in _public_attributes(proto) if name not in unused}
    outputs = ["" if edge in fed else str(edge) for edge in _edges_of(proto)]
    return Node(op, proto.name, [str(edge) for edge in _data_inputs(proto)], outputs, attributes)


def _public_attributes(proto: Message) -> list[str]:
    """The others are TensorFlow's notes on placement and inferred shapes."""
    return sorted(name for name in proto.attr if not name.startswith("_"))


def _check_source(proto: Message) -> None:
    known = _SOURCE_ATTRIBUTES.get(proto.op)
    if known and (unknown := [name for name in _public_attributes(proto) if name not in known]):
        raise ModelError(f"the attribute {quoted(unknown[0])} is not supported")


def _port(proto: Message, edge: _Edge) -> Port:
    with _blaming(proto):
        _check_source(proto)
        if (f"tf.{proto.op}" in OPERATORS or proto.op in _SOURCE_ATTRIBUTES) and edge.position >= output_count(proto):
            raise ModelError(f"it has no output {edge.position}")
        return result_port(proto, edge.position, str(edge))


def _constants(needed: Sequence[Message], protos: dict[str, Message]) -> tuple[dict[str, Array], list[Port]]:
    reader, constants, overridable = ConstantReader(), {}, []
    for proto in (proto for proto in needed if proto.op == "Const"):
        with _blaming(proto):
            _check_source(proto)
            if "value" not in proto.attr or not proto.attr["value"].HasField("tensor"):
                raise ModelError("it has no value")
            tensor = proto.attr["value"].tensor
            if attribute(proto, "dtype") not in (None, type_name(tensor.dtype)):
                raise ModelError(f"its value is {type_name(tensor.dtype)}, which is not its dtype")
            constants[proto.name] = reader.read(tensor)
    for proto in needed:
        if (default := _default(proto, protos)) in constants:
            constants[proto.name] = constants[default]
            overridable.append(_port(proto, _Edge(proto.name, 0)))
        elif default:
            raise ModelError(f"{_label(proto)} must be the input, not its default {quoted(default)}")
    return constants, overridable


def _check_defined(graph: Graph) -> None:
    """Every node is known to exist, but not every one of its outputs."""
    defined = {*graph.constants, *(port.name for port in graph.inputs)}
    defined.update(name for node in graph.nodes for name in node.outputs)
    reads = [(str(node), name) for node in graph.nodes for name in node.inputs]
    for reader, name in [*reads, *(("an output of the graph", port.name) for port in graph.outputs)]:
        if name not in defined:
            raise ModelError(f"{reader} reads {quoted(name)}, an output that does not exist or is not supported")
