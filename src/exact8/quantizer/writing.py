"""Turns a graph into a standard ONNX model."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from exact8.frontend.parsed import ModelMetadata
from exact8.frontend.source import MAX_MODEL_BYTES
from exact8.graph.model import Graph, ModelError, Node, Port
from exact8.onnx.reader import FIRST_IR_WITH_DEFAULTS, NO_VERSION

from .editing import nested_graphs, opsets_of, standard_opset

_STRUCTURE_BYTES = 1 << 24


def to_proto(graph: Graph, metadata: ModelMetadata | None = None) -> onnx.ModelProto:
    size = sum(value.nbytes for each in nested_graphs(graph) for value in each.constants.values())
    if size > MAX_MODEL_BYTES - _STRUCTURE_BYTES:
        raise ModelError("the result would be larger than 2 GiB, the limit of a single ONNX file")
    versions = dict(sorted(opsets_of(graph))) | {"": standard_opset(graph)}
    opsets = [helper.make_opsetid(domain, version) for domain, version in versions.items()]
    ir_version = max(helper.find_min_ir_version_for(opsets, ignore_unknown=True), FIRST_IR_WITH_DEFAULTS)
    model = onnx.ModelProto(ir_version=ir_version, opset_import=opsets, producer_name="exact8")
    _fill(model.graph, graph)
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


def _fill(proto: onnx.GraphProto, graph: Graph) -> None:
    proto.name = "graph"
    proto.node.extend(map(_node, graph.nodes))
    proto.input.extend(map(_port, graph.inputs))
    proto.output.extend(map(_port, graph.outputs))
    proto.initializer.extend(numpy_helper.from_array(value, name) for name, value in graph.constants.items())


def _port(port: Port) -> onnx.ValueInfoProto:
    if port.dtype is None:
        return onnx.ValueInfoProto(name=port.name)
    return helper.make_tensor_value_info(port.name, helper.np_dtype_to_tensor_dtype(port.dtype), port.shape)


def _node(node: Node) -> onnx.NodeProto:
    domain, _, op = node.op.rpartition(".")
    proto = helper.make_node(op, node.inputs, node.outputs, node.name, domain=domain or None)
    proto.attribute.extend(_attribute(name, value) for name, value in node.attributes.items())
    return proto


def _attribute(name: str, value: Any) -> onnx.AttributeProto:
    if isinstance(value, Graph):
        attribute = onnx.AttributeProto(name=name, type=onnx.AttributeProto.GRAPH)
        _fill(attribute.g, value)
        return attribute
    if isinstance(value, np.ndarray):
        return helper.make_attribute(name, numpy_helper.from_array(value))
    return helper.make_attribute(name, value, attr_type=onnx.AttributeProto.INTS if value == () else None)
