"""Parses a GraphDef with TensorBoard's copy of the schema, which needs no TensorFlow."""

from __future__ import annotations

import importlib
from typing import Any, TypeAlias

from google.protobuf import text_format  # type: ignore[import-untyped, unused-ignore]
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from exact8.graph.model import ModelError, quoted

Message: TypeAlias = Any

MAX_TEXT_BYTES = 2**28
"""Text is parsed in Python, which is slow."""

_FLOAT_NAMES = {"float": "float32", "double": "float64", "half": "float16"}


def _module(name: str) -> Any:
    try:
        return importlib.import_module(f"tensorboard.compat.proto.{name}")
    except ImportError:
        raise ModelError("reading a TensorFlow GraphDef needs exact8's `tf` extra: pip install tensorboard") from None


def parse(data: bytes, is_text: bool) -> Message:
    graph = _module("graph_pb2").GraphDef()
    if is_text and len(data) > MAX_TEXT_BYTES:
        raise ModelError(f"a GraphDef in text holds at most {MAX_TEXT_BYTES >> 20} MiB: write it with as_text=False")
    try:
        if is_text:
            text_format.Parse(data.decode("utf-8-sig"), graph)
        else:
            graph.ParseFromString(data)
    except text_format.ParseError as error:
        raise ModelError(f"the text is truncated, or not a valid GraphDef: {quoted(str(error), 240)}") from None
    except (DecodeError, ValueError, RecursionError):
        raise ModelError("the data is truncated, damaged, or not a GraphDef") from None
    return graph


def type_name(code: int) -> str:
    """As in TensorFlow's Python interface: "float32", "quint8"."""
    value = _module("types_pb2").DataType.DESCRIPTOR.values_by_number.get(code)
    name = value.name.removeprefix("DT_").lower() if value else f"number {code}"
    return _FLOAT_NAMES.get(name, name)


def sizes_of(shape: Message) -> tuple[int, ...] | None:
    """None for an unknown rank. An unknown size is negative."""
    return None if shape.unknown_rank else tuple(axis.size for axis in shape.dim)


def attribute_value(attribute: Message) -> Any:
    """As a graph holds it. None stands for the kinds that no operator takes, such as functions."""
    kind = attribute.WhichOneof("value")
    if kind == "list":
        return tuple(_item(field.name, item) for field, items in attribute.list.ListFields() for item in items)
    return kind and _item(kind, getattr(attribute, kind))


def _item(kind: str, value: Any) -> int | float | str | None:
    match kind:
        case "i" | "b":
            return int(value)
        case "f":
            return float(value)
        case "s":
            return str(value, errors="replace")
        case "type":
            return type_name(value)
    return None
