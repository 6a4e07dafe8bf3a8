"""Registers an operator with the types that it takes.

It is a function as `graph.registry` describes, whose one attribute is the file's `Operation`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from exact8.graph.model import quoted
from exact8.graph.registry import Definition, operator

from ..model import Operation

DOMAIN = "tflite."
FLOAT, QUANTIZED, INDICES = ("float32",), ("int8", "uint8"), ("int32", "int64")
REAL = (*FLOAT, *QUANTIZED)
NUMBERS = (*REAL, *INDICES)
ANY = (*NUMBERS, "int16", "bool")


class _Support(NamedTuple):
    types: Collection[str]
    position: int
    lacks: Callable[[Operation], str | None] | None


SUPPORT: dict[str, _Support] = {}


def builtin(
    *codes: str, types: Collection[str], position: int = 0, lacks: Callable[[Operation], str | None] | None = None,
    **traits: Any,
) -> Callable[[Definition], Definition]:  # fmt: skip
    """`types` are those of the input at `position`. `lacks` names whatever else of an operation is unsupported."""

    def register(function: Definition) -> Definition:
        @functools.wraps(function)
        def checked(*inputs: Any, operation: Operation) -> list[Any]:
            found = function(*inputs, operation=operation)
            results = list(found) if isinstance(found, list | tuple) else [found]
            if len(results) < len(operation.results):
                raise ValueError(f"it has {len(operation.results)} outputs, and gives {len(results)}")
            for result, declared in zip(results, operation.results, strict=False):
                if result.dtype != declared.dtype:
                    raise TypeError(f"it gives {result.dtype}, and {quoted(declared.name)} is {declared.type_name}")
            return results

        operator(*(DOMAIN + code for code in codes), **traits)(checked)
        SUPPORT.update(dict.fromkeys(codes, _Support(types, position, lacks)))
        return function

    return register


def missing_support(operation: Operation) -> str | None:
    code = operation.code
    if code == "custom edgetpu-custom-op":
        return "it is compiled for an Edge TPU: use the file from before that compiler"
    if code.startswith("custom Flex"):
        return f"the Flex operator {quoted(code.removeprefix('custom '))} needs TensorFlow: convert with builtins only"
    if code not in SUPPORT:
        return f"the operator {quoted(code)} is not supported"
    types, position, lacks = SUPPORT[code]
    for at, tensor in enumerate((*operation.operands, *operation.results)):
        is_half = tensor and tensor.type_name == "float16" and (tensor.value is None or code != "DEQUANTIZE")
        if tensor and (not tensor.dtype.itemsize or is_half or (at == position and tensor.type_name not in types)):
            return f"{code} is not supported for {tensor.type_name}"
    return f"{code} is not supported {feature}" if lacks and (feature := lacks(operation)) else None
