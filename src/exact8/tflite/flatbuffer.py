"""Reads a .tflite file through the schema's binding, which trusts every offset and length. Nothing here does."""

from __future__ import annotations

import functools
import math
import re
import struct
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from exact8.extras import optional_module
from exact8.frontend.source import Contents
from exact8.graph.model import ModelError, quoted
from exact8.numerics import MAX_RANK, Array

from .model import Declaration, Model, Operation, Signature, Subgraph

_VERSION = 3
_SUPPORTED_TYPES = ("bool", "float16", "float32", "int8", "int16", "int32", "int64", "uint8")
_BINDING_ERRORS = (struct.error, ArithmeticError, LookupError, TypeError, ValueError, RecursionError, AssertionError)
_NOT_A_FIELD = re.compile(r"_.*|Init|GetRootAs.*|.*(BufferHasIdentifier|Length|IsNone)")
_MAX_CUSTOM_OPTIONS = 4096
_Item = TypeVar("_Item")


def parse(data: Contents) -> Model:
    """Constants are views of the data."""
    schema = optional_module("tflite", "tflite", "tflite", "a .tflite model")
    try:
        return _Parser(schema, data).model()
    except ModelError:
        raise
    except _BINDING_ERRORS:
        raise ModelError("it is damaged or cut short: an offset or a length leads outside the file") from None


class _Parser:
    def __init__(self, schema: Any, data: Contents) -> None:
        self._schema, self._data, self._root = schema, data, schema.Model.GetRootAs(data)
        self._allowance = 4 * len(data)

    def model(self) -> Model:
        root = self._root
        if root.Version() != _VERSION:
            raise ModelError(f"its schema has version {root.Version()}, and only {_VERSION} is supported")
        self._codes = [self._code(each) for each in self._items(root, "OperatorCodes")]
        if not (subgraphs := [self._subgraph(each) for each in self._items(root, "Subgraphs")]):
            raise ModelError("it has no subgraph")
        signatures = dict(self._signature(each, subgraphs) for each in self._items(root, "SignatureDefs"))
        return Model(subgraphs, signatures, self._text(root.Description()))

    def _spend(self, size: int) -> None:
        """Tables may point at the same bytes, so that a small file could take any time to read."""
        self._allowance -= size
        if self._allowance < 0:
            raise ModelError("it is damaged: its tables describe more than it holds")

    def _items(self, table: Any, field: str) -> Iterator[Any]:
        self._spend(16 * (count := getattr(table, f"{field}Length")()))
        return map(getattr(table, field), range(count))

    def _numbers(self, table: Any, field: str) -> Array:
        found = getattr(table, f"{field}AsNumpy")() if table else 0
        numbers = found if isinstance(found, np.ndarray) else np.zeros(0, np.int32)
        self._spend(numbers.nbytes)
        return numbers.copy()

    def _text(self, data: bytes | None) -> str:
        self._spend(len(data or b""))
        return (data or b"").decode(errors="replace")

    def _code(self, table: Any) -> str:
        name = _names(self._schema.BuiltinOperator).get(number := table.BuiltinCode(), f"number {number}")
        return f"custom {self._text(table.CustomCode())}" if name == "CUSTOM" else name

    def _subgraph(self, table: Any) -> Subgraph:
        tensors = [self._tensor(index, each) for index, each in enumerate(self._items(table, "Tensors"))]
        inputs, outputs = (self._picked(tensors, table, field) for field in ("Inputs", "Outputs"))
        return Subgraph(
            tensors, inputs, outputs, [self._operation(x, tensors) for x in self._items(table, "Operators")]
        )

    def _picked(self, tensors: list[Declaration], table: Any, field: str) -> list[Declaration]:
        return [_at(tensors, index, "tensor") for index in self._numbers(table, field).tolist()]

    def _tensor(self, index: int, table: Any) -> Declaration:
        name, shape = self._text(table.Name()), tuple(self._numbers(table, "Shape").tolist())
        signature, quantization = tuple(self._numbers(table, "ShapeSignature").tolist()), table.Quantization()
        if len(shape) > MAX_RANK or min(shape, default=0) < 0:
            raise ModelError(f"tensor {quoted(name)} has a negative size, or more than {MAX_RANK} axes")
        kind = _names(self._schema.TensorType).get(table.Type(), f"number {table.Type()}").lower()
        kind = f"sparse {kind}" if table.Sparsity() else kind
        kind = f"{kind} in blocks" if quantization and quantization.DetailsType() else kind
        dtype = np.dtype(kind if kind in _SUPPORTED_TYPES else np.void)
        scales, zero_points = self._numbers(quantization, "Scale"), self._numbers(quantization, "ZeroPoint")
        if not zero_points.size:  # The scales mean nothing without them.
            scales = scales[:0]
        if zero_points.size not in (scales.size, 1) and scales.size:
            raise ModelError(f"tensor {quoted(name)} has {scales.size} scales and {zero_points.size} zero points")
        value = self._buffer(table.Buffer()) if dtype.itemsize else None
        if value is not None:
            if value.size != (wanted := math.prod(shape) * dtype.itemsize):
                raise ModelError(f"tensor {quoted(name)} has {value.size:,} bytes, where its shape needs {wanted:,}")
            value = (value != 0 if kind == "bool" else np.require(value.view(dtype), requirements="A")).reshape(shape)
        return Declaration(
            index, name, kind, dtype, shape, signature if len(signature) == len(shape) else shape,
            scales.astype(np.float32), np.resize(zero_points, scales.size).astype(np.int64),
            quantization.QuantizedDimension() if quantization else 0, value, bool(table.IsVariable()),
        )  # fmt: skip

    def _buffer(self, index: int) -> Array | None:
        if not index:
            return None
        table = self._root.Buffers(_at(range(self._root.BuffersLength()), index, "buffer"))
        if table.Offset() > 1:  # It is stored after the flatbuffer.
            return np.frombuffer(self._data, np.uint8, table.Size(), table.Offset()) if table.Size() else None
        return np.asarray(table.DataAsNumpy()) if table.DataLength() else None

    def _operation(self, table: Any, tensors: list[Declaration]) -> Operation:
        code = _at(self._codes, table.OpcodeIndex(), "operator code")
        operands = [None if at == -1 else _at(tensors, at, "tensor") for at in self._numbers(table, "Inputs").tolist()]
        results, intermediates = (self._picked(tensors, table, field) for field in ("Outputs", "Intermediates"))
        options = self._custom_options(table) if code == "custom TFLite_Detection_PostProcess" else self._options(table)
        return Operation(code, tuple(operands), tuple(results), tuple(intermediates), options)

    def _options(self, operator: Any) -> dict[str, Any]:
        name = _names(self._schema.BuiltinOptions).get(operator.BuiltinOptionsType(), "")
        if not (kind := getattr(self._schema, name, None)) or not (place := operator.BuiltinOptions()):
            return {}
        (table := kind()).Init(place.Bytes, place.Pos)
        return {
            key: tuple(self._numbers(table, field).tolist()) if is_vector else getattr(table, field)()
            for key, field, is_vector in _fields(kind)
        }

    def _custom_options(self, operator: Any) -> dict[str, Any]:
        """A FlexBuffer map, of which only the numbers are read."""
        flexbuffers = optional_module("flatbuffers.flexbuffers", "tflite", "tflite", "a .tflite model")
        if not 0 < len(data := self._numbers(operator, "CustomOptions").tobytes()) <= _MAX_CUSTOM_OPTIONS:
            return {}
        entries = flexbuffers.GetRoot(data).AsMap
        self._spend(len(entries) * len(data))
        found = {entries.Keys[at].AsKey: entries.Values[at] for at in range(len(entries))}
        return {key: each.Value for key, each in found.items() if each.IsNumeric or each.IsBool}

    def _signature(self, table: Any, subgraphs: list[Subgraph]) -> tuple[str, Signature]:
        tensors = _at(subgraphs, table.SubgraphIndex(), "subgraph").tensors
        inputs, outputs = (
            {self._text(each.Name()): _at(tensors, each.TensorIndex(), "tensor") for each in self._items(table, field)}
            for field in ("Inputs", "Outputs")
        )
        return self._text(table.SignatureKey()), Signature(table.SubgraphIndex(), inputs, outputs)


def _at(items: Sequence[_Item], index: int, kind: str) -> _Item:
    if not 0 <= index < len(items):
        raise ModelError(f"it refers to {kind} {index}, and has {len(items)}")
    return items[index]


@functools.cache
def _names(enumeration: type) -> dict[int, str]:
    return {number: name for name, number in vars(enumeration).items() if not name.startswith("_")}


@functools.cache
def _fields(kind: type) -> list[tuple[str, str, bool]]:
    """Each one's name in the schema and in the binding, and whether it is a vector."""
    names = [name for name in vars(kind) if not _NOT_A_FIELD.fullmatch(name) and not name.endswith("AsNumpy")]
    scalar_or_numbers = [
        name for name in names if hasattr(kind, f"{name}AsNumpy") or not hasattr(kind, f"{name}Length")
    ]
    return [
        (re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower(), name, hasattr(kind, f"{name}AsNumpy"))
        for name in scalar_or_numbers
    ]
