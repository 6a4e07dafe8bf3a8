"""Turns a graph into a standard ONNX model."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from exact8.frontend.parsed import ModelMetadata
from exact8.frontend.source import MAX_MODEL_BYTES
from exact8.graph.model import Graph, Node, Port
from exact8.numerics import Array
from exact8.onnx.reader import FIRST_IR_WITH_DEFAULTS, NO_VERSION

from .editing import nested_graphs, opsets_of, standard_opset
from .files import replacing

PRODUCER = "exact8"

_MAX_INLINE_BYTES = MAX_MODEL_BYTES - (1 << 26)
"""Of all constants together. The rest of a file's 2 GiB is for its nodes."""
_LEAST_EXTERNAL_BYTES = 1024
_ALIGNMENT = 1 << 16
"""Of large tensors, so that any system can map them."""

_TensorWriter: TypeAlias = Callable[[Array, str], onnx.TensorProto]


def write_model(graph: Graph, path: Path, metadata: ModelMetadata | None = None) -> None:
    """Past 2 GiB the large constants go to `data_path(path)`, one at a time, so they may be mapped from a file."""
    size = sum(value.nbytes for each in nested_graphs(graph) for value in each.constants.values())
    with replacing(path) as file, ExitStack() as stack:
        tensor: _TensorWriter = numpy_helper.from_array
        if size > _MAX_INLINE_BYTES:
            tensor = _external(stack.enter_context(replacing(data_path(path))), data_path(path).name)
        file.write(to_proto(graph, metadata, tensor).SerializeToString())


def data_path(model: Path) -> Path:
    return model.with_name(f"{model.name}.data")


def is_written_here(model: Path) -> bool:
    """The producer's name is the second field of a file, after two bytes."""
    if not model.is_file():
        return False
    field = onnx.ModelProto(producer_name=PRODUCER).SerializeToString()
    with model.open("rb") as file:
        return bool(file.read(2 + len(field))[2:] == field)


def _external(file: BinaryIO, location: str) -> _TensorWriter:
    def tensor(value: Array, name: str) -> onnx.TensorProto:
        if value.nbytes < _LEAST_EXTERNAL_BYTES:
            return numpy_helper.from_array(value, name)
        file.write(bytes(-file.tell() % (_ALIGNMENT if value.nbytes >= 16 * _ALIGNMENT else 64)))
        proto = onnx.TensorProto(name=name, dims=value.shape, data_type=helper.np_dtype_to_tensor_dtype(value.dtype))
        proto.data_location = onnx.TensorProto.EXTERNAL
        for key, entry in {"location": location, "offset": file.tell(), "length": value.nbytes}.items():
            proto.external_data.add(key=key, value=str(entry))
        file.write(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        return proto

    return tensor


def to_proto(
    graph: Graph, metadata: ModelMetadata | None = None, tensor: _TensorWriter = numpy_helper.from_array
) -> onnx.ModelProto:
    versions = dict(sorted(opsets_of(graph))) | {"": standard_opset(graph)}
    opsets = [helper.make_opsetid(domain, version) for domain, version in versions.items()]
    ir_version = max(helper.find_min_ir_version_for(opsets, ignore_unknown=True), FIRST_IR_WITH_DEFAULTS)
    model = onnx.ModelProto(ir_version=ir_version, opset_import=opsets, producer_name=PRODUCER)
    _fill(model.graph, graph, tensor)
    if metadata:
        model.graph.name, model.graph.doc_string = metadata.graph_name or model.graph.name, metadata.graph_description
        model.domain, model.doc_string = metadata.domain, metadata.description
        helper.set_model_props(model, metadata.custom_metadata_map)
        if metadata.version != NO_VERSION:
            model.model_version = metadata.version
    if any(port.dtype is None or port.shape is None for port in graph.outputs):
        # The checker wants every output's type and rank.
        for output, inferred in zip(
            model.graph.output, onnx.shape_inference.infer_shapes(model).graph.output, strict=True
        ):
            output.CopyFrom(inferred)
    return model


def _fill(proto: onnx.GraphProto, graph: Graph, tensor: _TensorWriter) -> None:
    proto.name = "graph"
    proto.node.extend(_node(part, tensor) for node in graph.nodes for part in _in_standard_operators(node))
    proto.input.extend(map(_port, graph.inputs))
    proto.output.extend(map(_port, graph.outputs))
    proto.initializer.extend(tensor(value, name) for name, value in graph.constants.items())


def _in_standard_operators(node: Node) -> list[Node]:
    """The reader has its own form for a sequence whose length depends on a run."""
    if node.op not in ("exact8.SplitPart", "exact8.SplitCount"):
        return [node]
    (whole, *position, split), parts = node.inputs, f"{node.outputs[0]} of a sequence"
    return [
        Node(
            "SplitToSequence",
            f"{node.name} of a sequence",
            [whole, split] if split else [whole],
            [parts],
            node.attributes,
        ),
        Node("SequenceAt" if position else "SequenceLength", node.name, [parts, *position], node.outputs),
    ]


def _port(port: Port) -> onnx.ValueInfoProto:
    if port.dtype is None:
        return onnx.ValueInfoProto(name=port.name)
    return helper.make_tensor_value_info(port.name, helper.np_dtype_to_tensor_dtype(port.dtype), port.shape)


def _node(node: Node, tensor: _TensorWriter) -> onnx.NodeProto:
    domain, _, op = node.op.rpartition(".")
    proto = helper.make_node(op, node.inputs, node.outputs, node.name, domain=domain or None)
    proto.attribute.extend(_attribute(name, value, tensor) for name, value in node.attributes.items())
    return proto


def _attribute(name: str, value: Any, tensor: _TensorWriter) -> onnx.AttributeProto:
    if isinstance(value, Graph):
        attribute = onnx.AttributeProto(name=name, type=onnx.AttributeProto.GRAPH)
        _fill(attribute.g, value, tensor)
        return attribute
    if isinstance(value, np.ndarray):
        return helper.make_attribute(name, numpy_helper.from_array(value))
    return helper.make_attribute(name, value, attr_type=onnx.AttributeProto.INTS if value == () else None)
