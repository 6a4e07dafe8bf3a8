"""Parses a model without copying its weights, by cutting them out of the bytes that protobuf sees."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from exact8.frontend.source import Contents
from exact8.graph.model import ModelError

from .schema import GraphProto, ModelProto, TensorProto

MIN_VIEW_BYTES = 1024
"""A smaller initializer is left to protobuf."""

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_DAMAGED = "the data is truncated, damaged, or not an ONNX model"


def parse(data: Contents) -> tuple[ModelProto, list[memoryview | None]]:
    """The model, and for each initializer of its main graph the `raw_data` that was cut out of it, if any."""
    cuts: list[memoryview | None] = []

    def cut_raw_data(raw: memoryview) -> None:
        cuts[-1] = raw  # The last one counts, as in protobuf.

    def edit_tensor(tensor: memoryview) -> bytes:
        cuts.append(None)
        if len(tensor) < MIN_VIEW_BYTES:
            return bytes(tensor)
        return _edited(tensor, TensorProto.RAW_DATA_FIELD_NUMBER, cut_raw_data)

    def edit_graph(graph: memoryview) -> bytes:
        return _edited(graph, GraphProto.INITIALIZER_FIELD_NUMBER, edit_tensor)

    try:
        return ModelProto.FromString(_edited(memoryview(data), ModelProto.GRAPH_FIELD_NUMBER, edit_graph)), cuts
    except (IndexError, DecodeError):
        raise ModelError(_DAMAGED) from None
    except UnicodeDecodeError:
        raise ModelError("a name is not valid UTF-8") from None


def _edited(message: memoryview, number: int, edit: Callable[[memoryview], bytes | None]) -> bytes:
    """The message with the payload of each such field replaced, or the field dropped where `edit` gives None."""
    tag = number << 3 | _DELIMITED
    parts: list[bytes | memoryview] = []
    copied = 0
    for start, payload, end in _occurrences(message, tag):
        parts.append(message[copied:start])
        copied = end
        if (replacement := edit(message[payload:end])) is not None:
            parts += [_encoded(tag), _encoded(len(replacement)), replacement]
    return b"".join([*parts, message[copied:]])


def _occurrences(message: memoryview, wanted: int) -> Iterator[tuple[int, int, int]]:
    """Where each field with this tag starts, where its payload does, and where it ends."""
    end = 0
    while end < len(message):
        start = end
        tag, payload = _varint(message, start)
        kind = tag & 7
        if kind == _DELIMITED:
            length, payload = _varint(message, payload)
            end = payload + length
        elif kind == _VARINT:
            end = _varint(message, payload)[1]
        elif kind in (_FIXED32, _FIXED64):
            end = payload + (4 if kind == _FIXED32 else 8)
        else:
            raise ModelError(_DAMAGED)
        if end > len(message) or not 0 < tag >> 3 < 2**29:
            raise ModelError(_DAMAGED)
        if tag == wanted:
            yield start, payload, end


def _varint(message: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte = message[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise ModelError(_DAMAGED)


def _encoded(value: int) -> bytes:
    digits = bytearray()
    while value >= 0x80:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*digits, value])
