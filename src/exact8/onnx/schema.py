"""ONNX's protobuf classes, without the rest of its package, which is many times slower to import."""

from __future__ import annotations

import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from exact8.graph.model import ModelError, quoted

__all__ = [
    "AttributeProto", "FunctionProto", "GraphProto", "ModelProto", "NodeProto",
    "SparseTensorProto", "TensorProto", "ValueInfoProto", "text",
]  # fmt: skip


def _generated_module() -> Any:
    """Protobuf accepts the same schema twice, so the package can still be imported afterwards."""
    package = None if "onnx" in sys.modules else importlib.util.find_spec("onnx")
    if package and package.origin and (file := Path(package.origin).with_name("onnx_ml_pb2.py")).is_file():
        spec = importlib.util.spec_from_file_location("onnx.onnx_ml_pb2", file)
        if spec and spec.loader:
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            return module
    return importlib.import_module("onnx")


if TYPE_CHECKING:
    from onnx import (
        AttributeProto,
        FunctionProto,
        GraphProto,
        ModelProto,
        NodeProto,
        SparseTensorProto,
        TensorProto,
        ValueInfoProto,
    )
else:
    _module = _generated_module()
    globals().update({name: getattr(_module, name) for name in __all__ if name.endswith("Proto")})


def text(value: str | bytes) -> str:
    """A name or string attribute. Protobuf hands over bytes in place of a string that is not UTF-8."""
    if isinstance(value, str):
        return value
    try:
        return value.decode()
    except UnicodeDecodeError:
        raise ModelError(f"the text {quoted(value.decode(errors='replace'))} is not valid UTF-8") from None
