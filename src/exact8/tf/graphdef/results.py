"""What a NodeDef produces. A GraphDef does not list a node's outputs: they follow from its operator."""

from __future__ import annotations

from exact8 import tf
from exact8.graph.model import ModelError, Port
from exact8.graph.registry import OPERATORS
from exact8.numerics import MAX_RANK

from ..dtypes import as_dtype, type_name
from ..schema import schema_of
from .arithmetic import COMPARISONS
from .schema import Message, attribute_value, sizes_of
from .tensors import dtype_named

MAX_OUTPUTS = 4096

_COUNT_ATTRIBUTES = {"Split": "num_split", "SplitV": "num_split", "Unpack": "num"}
_TYPE_ATTRIBUTES = ("dtype", "out_type", "Toutput", "DstT", "output_type", "output_types", "Tparams", "type")
_DEFAULT_TYPES = {
    "Dequantize": "float32", "Shape": "int32", "Size": "int32", "ArgMax": "int64", "ArgMin": "int64",
    "Range": "int32",
    **dict.fromkeys([*COMPARISONS, "LogicalAnd", "LogicalOr", "LogicalNot"], "bool"),
}  # fmt: skip


def attribute(proto: Message, name: str) -> object:
    """None if it is not there. Indexing a protobuf map would add it."""
    return attribute_value(proto.attr[name]) if name in proto.attr else None


def _range_outputs(op: str) -> range:
    """The positions of a quantized operator's minimum and maximum."""
    if op.startswith("RequantizationRange"):
        return range(2)
    return range(1, 3) if op.startswith(("Quantize", "Requantize")) and not op.endswith("Dequantize") else range(0)


def output_count(proto: Message) -> int:
    """For a supported operator."""
    count: object = 0 if proto.op == "NoOp" else _range_outputs(proto.op).stop or 1
    if proto.op in _COUNT_ATTRIBUTES:
        count = attribute(proto, _COUNT_ATTRIBUTES[proto.op])
    elif proto.op == "IdentityN":
        count = sum(not name.startswith("^") for name in proto.input)
    if not isinstance(count, int) or not 0 <= count <= MAX_OUTPUTS:
        raise ModelError(f"it must state a number of outputs up to {MAX_OUTPUTS}")
    return count


def result_port(proto: Message, index: int, name: str) -> Port:
    """For an output that the caller feeds."""
    return Port(name, dtype_named(_result_type(proto, index)), _result_shape(proto, index))


def output_port(proto: Message, index: int, name: str) -> Port:
    """For an output of the graph. It may leave its type unstated, since only a feed is held to one."""
    try:
        return Port(name, dtype_named(_result_type(proto, index)), None)
    except ModelError:
        return Port(name, None, None)


def _result_type(proto: Message, index: int) -> object:
    if index in _range_outputs(proto.op):
        return "float32"
    names = ("Tidx",) if proto.op == "Range" else _TYPE_ATTRIBUTES  # Elsewhere, Tidx is the type of an axis.
    stated = [
        *(attribute(proto, name) or _default_type(proto.op, name) for name in names),
        _DEFAULT_TYPES.get(proto.op),
    ]
    for found in filter(None, [*stated, attribute(proto, "T")]):
        if not isinstance(found, tuple):
            return found
        if index < len(found):
            return found[index]
    raise ModelError(f"it does not state the type of its output {index}")


def _default_type(op: str, name: str) -> str | None:
    """Of a quantized operator's attribute, which a file may leave out."""
    function = getattr(tf, op, None) if f"tf.{op}" in OPERATORS else None
    parameter = schema_of(function).attributes.get(name) if function else None
    if parameter is None or parameter.default is None or parameter.default is parameter.empty:
        return None
    return type_name(as_dtype(name, parameter.default))


def _result_shape(proto: Message, index: int) -> tuple[int | None, ...] | None:
    if proto.op.startswith("Placeholder") and "shape" in proto.attr:
        shapes = [proto.attr["shape"].shape]
    else:
        shapes = proto.attr["_output_shapes"].list.shape if "_output_shapes" in proto.attr else []
    if index >= len(shapes) or (sizes := sizes_of(shapes[index])) is None:
        return None
    if len(sizes) > MAX_RANK:
        raise ModelError(f"it has {len(sizes)} axes, and the limit is {MAX_RANK}")
    return tuple(size if size >= 0 else None for size in sizes)
