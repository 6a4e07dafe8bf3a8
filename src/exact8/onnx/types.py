"""ONNX's element types, shapes and ports, and what to tell the owner of a model that has an unsupported one."""

from __future__ import annotations

import math
from collections.abc import Sequence

from exact8.graph.model import ModelError, Port, quoted
from exact8.graph.operators.dtypes import DTYPES
from exact8.numerics import MAX_ELEMENTS, MAX_RANK, DType

from .schema import TensorProto, ValueInfoProto, text

USE_8_BITS = "use the model's int8 or float32 file, or make an int8 one from float32 with exact8.quantize_model"


def element_type(code: int, subject: str) -> DType:
    if code in DTYPES:
        return DTYPES[code]
    name = next((name.lower() for name, value in TensorProto.DataType.items() if value == code), f"number {code}")
    if name.endswith("int4"):
        raise ModelError(f"{subject} has type {name}, which is supported only for a graph's dense initializers")
    if "float" in name or "int" in name:
        raise ModelError(f"{subject} has type {name}, and {name} models are not supported: {USE_8_BITS}")
    if name == "string":
        raise ModelError(f"{subject} has type string, which is not supported: handle text outside the model")
    raise ModelError(f"{subject} has type {name}, which is not supported")


def check_shape(shape: Sequence[int | str | None], subject: str) -> None:
    if len(shape) > MAX_RANK:
        raise ModelError(f"{subject} has {len(shape)} axes, and the limit is {MAX_RANK}")
    sizes = [size for size in shape if isinstance(size, int)]
    if any(size < 0 for size in sizes):
        raise ModelError(f"{subject} has a negative size in its shape {sizes}")
    if math.prod(size or 1 for size in sizes) > MAX_ELEMENTS:
        raise ModelError(f"{subject} is too large: its sizes {sizes} pass the limit of {MAX_ELEMENTS:,} elements")


def read_port(value: ValueInfoProto, role: str) -> Port:
    name = text(value.name)
    subject = f"{role} {quoted(name)}"
    if not name:
        raise ModelError(f"an {role} has no name")
    if (kind := value.type.WhichOneof("value")) not in (None, "tensor_type"):
        raise ModelError(
            f"{subject} is of {str(kind).removesuffix('_type')} type, and only tensors are supported: export the"
            " model with tensors in and out (in skl2onnx, with options={'zipmap': False}), and with no loop that"
            " appends to a list"
        )
    tensor = value.type.tensor_type
    dtype = element_type(tensor.elem_type, subject) if tensor.elem_type else None
    if not tensor.HasField("shape"):
        return Port(name, dtype, None)
    shape = tuple(
        size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else text(size.dim_param) or None
        for size in tensor.shape.dim
    )
    check_shape(shape, subject)
    return Port(name, dtype, shape)
