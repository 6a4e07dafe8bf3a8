"""How a session describes its inputs and outputs, in ONNX Runtime's terms."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from exact8.numerics import DType
from exact8.pickling import public

from .model import Port


@public
@dataclass(frozen=True)
class NodeArg:
    """An input or output as the model declares it. An unknown rank gives an empty shape."""

    name: str
    type: str
    shape: list[int | str | None]


def described(ports: Iterable[Port]) -> list[NodeArg]:
    return [NodeArg(port.name, type_name(port.dtype), list(port.shape or ())) for port in ports]


def type_name(dtype: DType | None) -> str:
    """As ONNX writes it: "tensor(float)"."""
    name = "undefined" if dtype is None else dtype.name
    return f"tensor({ {'float32': 'float', 'float64': 'double'}.get(name, name) })"
