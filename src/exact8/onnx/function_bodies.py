"""ONNX's own definitions of its operators in terms of others.

Its C++ builds a body on trust, so a node is checked against the schema first.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx import defs, helper

from exact8.graph.model import Graph, ModelError, Node, Port, quoted
from exact8.graph.value_types import ValueTypes

_ONNX_ERRORS = (
    onnx.checker.ValidationError, onnx.shape_inference.InferenceError, defs.SchemaError,
    RuntimeError, ValueError, TypeError, LookupError, ArithmeticError, MemoryError,
)  # fmt: skip


def function_for(node: Node, opset: int, types: ValueTypes) -> onnx.FunctionProto | None:
    """The body for this node, with the node's attributes as its defaults. None if ONNX has none."""
    try:
        schema = defs.get_schema(node.op, opset)
    except (defs.SchemaError, TypeError):
        return None
    if not has_body(schema):
        return None
    call, inputs = _checked_call(node, schema), [types[name] for name in node.inputs]
    try:
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset}
        onnx.checker.check_node(call, context)
        if all(port.dtype is not None for port in inputs if port.name):
            onnx.shape_inference.infer_node_outputs(schema, call, {port.name: _type(port) for port in inputs})
        function: onnx.FunctionProto = onnx.FunctionProto.FromString(_body(schema, opset, call, inputs))
    except _ONNX_ERRORS as error:
        raise ModelError(f"{node} is not valid: {quoted(str(error).strip().partition(chr(10))[0], 400)}") from None
    if not function.node:
        raise ModelError(
            f"{node} cannot be expanded: an attribute is not valid, or the file leaves open the type or shape of an"
            " input. If it does, declare them with onnx.shape_inference.infer_shapes(model)"
        )
    # ONNX gives a body anew for each opset that changes a node of it. So it holds in the model's, and one opset serves.
    own = max([opset, *(entry.version for entry in function.opset_import if not entry.domain)])
    del function.opset_import[:], function.attribute_proto[:]
    function.opset_import.add(version=own)
    function.attribute_proto.extend(call.attribute)
    return function


def has_body(schema: Any) -> bool:
    """For tensors. SequenceMap's is a loop that carries sequences."""
    takes_graph = any(each.type == defs.OpSchema.AttrType.GRAPH for each in schema.attributes.values())
    return bool(schema.has_function or schema.has_context_dependent_function) and not takes_graph


def _checked_call(node: Node, schema: Any) -> onnx.NodeProto:
    """With every attribute that has a default."""
    call = helper.make_node(node.op, node.inputs, node.outputs)
    for name, value in node.attributes.items():
        if name not in schema.attributes or isinstance(value, Graph):
            raise ModelError(f"{node}: the attribute {quoted(name)} is not supported")
        if isinstance(value, np.ndarray):
            attribute = helper.make_attribute(name, onnx.numpy_helper.from_array(value))
        else:
            attribute = helper.make_attribute(name, value, attr_type=onnx.AttributeProto.INTS if value == () else None)
        if attribute.type != int(schema.attributes[name].type):
            raise ModelError(f"{node}: the attribute {name} has the wrong type")
        call.attribute.append(attribute)
    defaults = (each.default_value for name, each in schema.attributes.items() if name not in node.attributes)
    call.attribute.extend(default for default in defaults if default.type)
    return call


def _body(schema: Any, opset: int, call: onnx.NodeProto, inputs: list[Port]) -> bytes:
    fixed = schema.function_opset_versions
    versions = [*fixed, *schema.context_dependent_function_opset_versions]
    version = max((each for each in versions if each <= opset), default=min(versions))
    if version in fixed:
        return bytes(schema.get_function_with_opset_version(version))
    types = [_type(port).SerializeToString() for port in inputs]
    return bytes(schema.get_context_dependent_function_with_opset_version(version, call.SerializeToString(), types))


def _type(port: Port) -> onnx.TypeProto:
    if port.dtype is None:
        return onnx.TypeProto()
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(port.dtype), port.shape)
