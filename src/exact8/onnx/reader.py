"""Reads an ONNX model into a graph: functions inlined, constants gathered, names unique, nodes in order."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from exact8.frontend.parsed import ModelMetadata, ParsedModel
from exact8.frontend.source import ModelLike, Source, open_source
from exact8.graph.model import Graph, ModelError, Node, Port, quoted
from exact8.graph.order import sorted_nodes
from exact8.graph.result_types import TYPE_ATTRIBUTES
from exact8.numerics import Array

from . import wire
from .half_bytes import HalfBytes, reading_half_bytes
from .names import UniqueNames
from .opsets import BASE_OPSET, check_opset, domain_name, read_opsets
from .rewriting import Rewriter, needs_rewriting
from .schema import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, text
from .tensors import FOUR_BIT_TYPES, TensorReader, frozen
from .types import USE_8_BITS, element_type, read_port

MAX_NESTING = 32
"""Of function calls and subgraphs together."""
MAX_INLINED = 300_000
"""The nodes, names and attributes that inlining functions may produce."""

FIRST_IR_WITH_DEFAULTS = 4
"""Before it every initializer had to be listed as an input, so being listed meant nothing."""
NO_VERSION = 2**63 - 1
"""What ONNX Runtime reports for a model that states no version of its own."""

_FOUR_BIT_FLOAT_OPS = ("com.microsoft.MatMulBnb4", "com.microsoft.MatMulFpQ4")
_CONSTANT_TYPES = {
    "value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64,
}  # fmt: skip


def read_graph(model: ModelLike) -> Graph:
    return read_model(open_source(model)).graph


def read_model(source: Source) -> ParsedModel:
    """Large constants are views of the source's bytes. None refers to protobuf's memory."""
    if source.is_graphdef:
        raise ModelError(f"{source.label} is a TensorFlow GraphDef, not an ONNX model")
    if source.is_tflite:
        raise ModelError(f"{source.label} is a TFLite model, not an ONNX model")
    try:
        proto, cuts = wire.parse(source.data)
        if not proto.HasField("graph") or not proto.opset_import:
            raise ModelError("there is no graph or no opset: the data is truncated, or not an ONNX model")
        reader = _Reader(source, proto)
        graph = reader.graph(proto.graph, _Scope(ChainMap(), read_opsets(proto.opset_import)), cuts)
        if not graph.outputs:
            raise ModelError("the graph has no outputs")
        for port in graph.inputs:
            if port.dtype is None:
                raise ModelError(f"input {quoted(port.name)} has no type")
        overridable = _overridable(proto, graph)
        if reader.has_nodes_to_rewrite:
            Rewriter(reader, {port.name for port in overridable}).rewrite(graph)
        return ParsedModel(graph, overridable, _metadata(proto))
    except ModelError as error:
        raise ModelError(f"{source.label}: {error}") from None


def _overridable(proto: ModelProto, graph: Graph) -> list[Port]:
    if proto.ir_version < FIRST_IR_WITH_DEFAULTS:
        return []
    ports = [read_port(value, "input") for value in proto.graph.input if value.name in graph.constants]
    return [replace(port, dtype=graph.constants[port.name].dtype) for port in ports]


def _metadata(proto: ModelProto) -> ModelMetadata:
    def prose(value: str | bytes) -> str:
        return value if isinstance(value, str) else value.decode(errors="replace")

    return ModelMetadata(
        producer_name=prose(proto.producer_name),
        graph_name=prose(proto.graph.name),
        domain=prose(proto.domain),
        description=prose(proto.doc_string),
        graph_description=prose(proto.graph.doc_string),
        version=proto.model_version if proto.HasField("model_version") else NO_VERSION,
        custom_metadata_map={prose(entry.key): prose(entry.value) for entry in proto.metadata_props},
    )


@dataclass(frozen=True)
class _Scope:
    """What the words of a graph or of one call of a function mean."""

    names: ChainMap[str, str]
    """From the file's names to the unique ones."""
    opsets: Mapping[str, int]
    arguments: Mapping[str, tuple[AttributeProto, _Scope]] = field(default_factory=dict)
    """A function's attributes, each with the scope in which it was written."""
    calls: tuple[FunctionProto, ...] = ()
    prefix: str = ""
    """For the names of inlined nodes."""

    def lookup(self, name: str, reader: object) -> str:
        if name and name not in self.names:
            raise ModelError(f"{reader} reads {quoted(text(name))}, which is not defined")
        return name and self.names[name]


class _Reader:
    def __init__(self, source: Source, model: ModelProto) -> None:
        self._tensors = TensorReader(source)
        self._functions = {
            (domain_name(function.domain), function.name, function.overload): function for function in model.functions
        }
        if len(self._functions) < len(model.functions):
            raise ModelError("two functions have the same name")
        self.value_names, self.node_names = UniqueNames(), UniqueNames()
        self._values: dict[int, tuple[object, Any]] = {}
        self._half_bytes: dict[str, HalfBytes] = {}
        self._depth = self._open_calls = self._inlined = 0
        self._value_infos: list[tuple[Iterable[ValueInfoProto], _Scope]] = []
        self.has_nodes_to_rewrite = False

    def graph(self, proto: GraphProto, outer: _Scope, cuts: Sequence[memoryview | None] = ()) -> Graph:
        """The main graph claims its names before any other does, so it keeps them."""
        scope = replace(outer, names=outer.names.new_child())
        self._count(1 + len(proto.input) + len(proto.output) + len(proto.initializer) + len(proto.sparse_initializer))
        self._count(len(proto.value_info))
        constants = self._initializers(proto, cuts)
        inputs = [read_port(value, "input") for value in proto.input]
        _check_distinct(port.name for port in inputs)
        inputs = [port for port in inputs if port.name not in constants]
        for name in _check_distinct([*constants, *(port.name for port in inputs), *_outputs(proto.node)]):
            scope.names[name] = self.value_names.claim(name)

        for tensor in proto.initializer:
            if tensor.data_type in FOUR_BIT_TYPES:
                described = HalfBytes(tuple(tensor.dims), tensor.data_type == TensorProto.INT4)
                self._half_bytes[scope.names[text(tensor.name)]] = described

        def renamed(ports: list[Port]) -> list[Port]:
            return [replace(port, name=scope.lookup(port.name, "an output of the graph")) for port in ports]

        outputs = [read_port(value, "output") for value in proto.output]
        constants = {scope.names[name]: array for name, array in constants.items()}
        graph = Graph([], constants, renamed(inputs), renamed(outputs))
        if packed := [port.name for port in graph.outputs if port.name in self._half_bytes]:
            raise ModelError(f"output {quoted(packed[0])} has 4 bits, and such a tensor can only be dequantized")
        self._add_nodes(proto.node, scope, graph)
        graph.nodes = sorted_nodes(graph.nodes)
        self._value_infos.append((proto.value_info, scope))
        return graph

    def declarations(self) -> Iterator[Port]:
        """What the file says of its intermediate tensors. It is only a hint, so a bad entry is no error."""
        for values, scope in self._value_infos:
            for value in values:
                with suppress(ModelError):
                    port = read_port(value, "value")
                    yield replace(port, name=scope.lookup(port.name, "a declaration"))

    def inlined(self, function: FunctionProto, call: Node) -> Graph:
        """The nodes and constants of a function that is not the file's own, and has all its attributes as defaults."""
        body = Graph([], {}, [], [])
        self._inline(function, call, {}, _Scope(ChainMap(), {}), body)
        return body

    def _initializers(self, proto: GraphProto, cuts: Sequence[memoryview | None]) -> dict[str, Array]:
        dense = [(text(tensor.name), tensor) for tensor in proto.initializer]
        sparse = [(text(tensor.values.name), tensor) for tensor in proto.sparse_initializer]
        if "" in _check_distinct([name for name, _ in dense] + [name for name, _ in sparse]):
            raise ModelError("an initializer has no name")
        arrays = {
            name: self._once(self._tensors.initializer, tensor, f"tensor {quoted(name)}", cuts[index] if cuts else None)
            for index, (name, tensor) in enumerate(dense)
        }
        return arrays | {
            name: self._once(self._tensors.sparse, each, f"tensor {quoted(name)}") for name, each in sparse
        }

    def _add_nodes(self, protos: Iterable[NodeProto], scope: _Scope, graph: Graph) -> None:
        if self._depth > MAX_NESTING:
            raise ModelError(f"functions and subgraphs are nested deeper than the limit of {MAX_NESTING}")
        self._depth += 1
        for proto in protos:
            self._add_node(proto, scope, graph)
        self._depth -= 1

    def _add_node(self, proto: NodeProto, scope: _Scope, graph: Graph) -> None:
        self._count(1 + len(proto.input) + len(proto.output) + len(proto.attribute))
        domain, op_type = domain_name(proto.domain), text(proto.op_type)
        label = text(proto.name) or next(filter(None, proto.output), op_type or "node")
        node = Node(f"{domain}.{op_type}" if domain else op_type, self.node_names.claim(scope.prefix + label), [], [])
        node.inputs = [scope.lookup(name, node) for name in proto.input]
        node.outputs = [scope.lookup(name, node) for name in proto.output]
        attributes = _bound_attributes(proto, scope, node)
        if function := self._functions.get((domain, op_type, proto.overload)):
            self._inline(function, node, attributes, scope, graph)
            return

        if node.op.startswith("tf."):
            raise ModelError(f"{node} is not supported: TensorFlow's operators are read only from a GraphDef")
        if node.op.startswith(("exact8.", "tflite.")):
            raise ModelError(f"{node} is not supported: the operators of that domain are the engine's own")
        if node.op in _FOUR_BIT_FLOAT_OPS:
            raise ModelError(f"{node} is for 4-bit floats, which are not supported: {USE_8_BITS}")
        if domain == "com.microsoft.nchwc":
            raise ModelError(
                f"{node} has weights laid out for the CPU that optimised it, which the file does not name: use the"
                " original model, or save it with ORT_ENABLE_EXTENDED (opt_level=2)"
            )
        if domain:  # ONNX Runtime's optimiser does not always import its own domain.
            node.opset = scope.opsets.get(domain, 1)
        elif "" in scope.opsets:
            node.opset = scope.opsets[""]
            check_opset(op_type, node.opset, node)
        else:
            raise ModelError(f"{node} has no opset: the model does not import ONNX's own domain")
        for name, (attribute, home) in attributes.items():
            if attribute.type == AttributeProto.GRAPH:
                node.attributes[name] = self.graph(attribute.g, home)
            else:
                node.attributes[name] = self._once(self._attribute, attribute, f"attribute {quoted(name)} of {node}")
        for name in () if domain else TYPE_ATTRIBUTES:
            if isinstance(code := node.attributes.get(name), int) and (code or name == "to"):
                element_type(code, f"the result of {node}")
        if node.op == "Constant":
            value = self._constant(node)
            graph.constants[node.outputs[0]] = value
            return
        if self._half_bytes and any(name in self._half_bytes for name in node.inputs):
            graph.nodes += reading_half_bytes(node, self._half_bytes, self.value_names)
            return
        if needs_rewriting(node):
            self.has_nodes_to_rewrite = True
        elif not domain:
            node.opset = max(node.opset, BASE_OPSET)
        graph.nodes.append(node)

    def _inline(
        self,
        function: FunctionProto,
        call: Node,
        arguments: Mapping[str, tuple[AttributeProto, _Scope]],
        caller: _Scope,
        graph: Graph,
    ) -> None:
        if any(function is active for active in caller.calls):
            raise ModelError(f"{call} calls its function recursively")
        if len(call.inputs) > len(function.input) or len(call.outputs) > len(function.output):
            raise ModelError(f"{call} has more inputs or outputs than its function")
        self._open_calls += 1
        self._count(1 + len(function.input) + len(function.attribute_proto) + len(function.opset_import))
        opsets = {**caller.opsets, **read_opsets(function.opset_import)}
        # Only the end of the caller's name, or deep calls would multiply the length of every name.
        prefix = call.name[-100:] + "/"
        blank = _Scope(ChainMap(), opsets, {}, (*caller.calls, function), prefix)
        defaults = {text(attribute.name): (attribute, blank) for attribute in function.attribute_proto}
        scope = replace(blank, names=ChainMap(), arguments={**defaults, **arguments})

        results = [(own, outer) for own, outer in zip(function.output, call.outputs, strict=False) if outer]
        wanted = dict(results)
        for index, name in enumerate(_check_distinct([*map(text, function.input), *_outputs(function.node)])):
            if index < len(function.input):
                scope.names[name] = call.inputs[index] if index < len(call.inputs) else ""
            else:
                scope.names[name] = wanted.get(name) or self.value_names.claim(prefix + name)
        self._add_nodes(function.node, scope, graph)
        for own, outer in results:
            if not (value := scope.lookup(own, f"an output of {call}")):
                raise ModelError(f"{call} returns an input that it was not given")
            if value != outer or own in function.input:
                name = self.node_names.claim(prefix + own)
                opset = max(opsets.get("", BASE_OPSET), BASE_OPSET)
                graph.nodes.append(Node("Identity", name, [value], [outer], opset=opset))
        self._open_calls -= 1

    def _count(self, items: int) -> None:
        if self._open_calls:
            self._inlined += items
            if self._inlined > MAX_INLINED:
                raise ModelError(f"its functions expand past the limit of {MAX_INLINED:,} nodes, names and attributes")

    def _once(self, convert: Callable[..., Any], value: object, *details: object) -> Any:
        """All calls of a function share its data. The entry keeps `value` alive, and so its id unique."""
        if not self._open_calls:
            return convert(value, *details)
        if id(value) not in self._values:
            self._values[id(value)] = value, convert(value, *details)
        return self._values[id(value)][1]

    def _attribute(self, attribute: AttributeProto, subject: str) -> Any:
        match attribute.type:
            case AttributeProto.INT:
                return attribute.i
            case AttributeProto.FLOAT:
                return attribute.f
            case AttributeProto.STRING:
                return text(attribute.s)
            case AttributeProto.INTS:
                return tuple(attribute.ints)
            case AttributeProto.FLOATS:
                return tuple(attribute.floats)
            case AttributeProto.STRINGS:
                return tuple(map(text, attribute.strings))
            case AttributeProto.TENSOR:
                return self._tensors.dense(attribute.t, subject)
            case AttributeProto.SPARSE_TENSOR:
                return self._tensors.sparse(attribute.sparse_tensor, subject)
        kind = AttributeProto.AttributeType.Name(attribute.type).lower()
        raise ModelError(f"{subject} is of the kind {kind}, which is not supported")

    def _constant(self, node: Node) -> Array:
        if node.inputs or len(node.outputs) != 1 or not node.outputs[0] or len(node.attributes) != 1:
            raise ModelError(f"{node} must have no input, one output and one attribute")
        ((name, value),) = node.attributes.items()
        if name in ("value", "sparse_value") and isinstance(value, np.ndarray):
            return value
        if name in _CONSTANT_TYPES and isinstance(value, tuple) == name.endswith("s"):
            first = value[:1] if isinstance(value, tuple) else (value,)
            if all(isinstance(item, float if "float" in name else int) for item in first):
                self._count(np.size(value))
                return frozen(np.array(value, _CONSTANT_TYPES[name]))
        raise ModelError(f"{node} has an attribute {quoted(name)} that is not a supported tensor or number")


def _bound_attributes(proto: NodeProto, scope: _Scope, node: Node) -> dict[str, tuple[AttributeProto, _Scope]]:
    """A reference to an attribute that the function's caller left out is dropped."""
    bound = {}
    for attribute in proto.attribute:
        name = text(attribute.name)
        if name in bound:
            raise ModelError(f"{node} has the attribute {quoted(name)} twice")
        if not attribute.ref_attr_name:
            bound[name] = attribute, scope
        elif not scope.calls:
            raise ModelError(f"attribute {quoted(name)} of {node} is a reference, but is not in a function")
        elif attribute.ref_attr_name in scope.arguments:
            bound[name] = scope.arguments[attribute.ref_attr_name]
    return bound


def _outputs(nodes: Iterable[NodeProto]) -> list[str]:
    return [text(name) for node in nodes for name in node.output if name]


def _check_distinct(names: Iterable[str]) -> list[str]:
    counts = Counter(names)
    for name, count in counts.items():
        if count > 1:
            raise ModelError(f"{quoted(name)} is defined more than once")
    return list(counts)
