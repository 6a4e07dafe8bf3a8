"""What a .tflite file holds, as plain data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from exact8.graph.model import quoted
from exact8.numerics import Array, DType, Shape

CODES = (np.dtype(np.int8), np.dtype(np.uint8))


@dataclass(frozen=True, eq=False)
class Declaration:
    """Of a tensor."""

    index: int
    name: str
    type_name: str
    dtype: DType
    """Void, for a type that is not supported."""
    shape: Shape
    signature: Shape
    """The shape, with -1 where it is open."""
    scales: Array
    zero_points: Array
    axis: int
    """That along which several scales lie."""
    value: Array | None
    is_variable: bool

    @property
    def scale(self) -> np.float32:
        self._check_quantization(1)
        return np.float32(self.scales[0])

    @property
    def zero_point(self) -> int:
        self._check_quantization(1)
        return int(self.zero_points[0])

    @property
    def limits(self) -> tuple[int, int]:
        limits = np.iinfo(self.dtype)
        return int(limits.min), int(limits.max)

    def along(self, axis: int) -> tuple[Array, Array]:
        """Its scales and zero points: one of each, or one for each place along this axis."""
        self._check_quantization(self.shape[axis] if self.scales.size > 1 and self.axis == axis else 1)
        return self.scales, self.zero_points

    def _check_quantization(self, count: int) -> None:
        subject = f"tensor {quoted(self.name)}"
        if self.dtype.kind not in "iu" or self.scales.size != count:
            raise ValueError(f"{subject} is {self.type_name} with {self.scales.size} scale(s), and needs {count}")
        if not ((self.scales > 0) & (self.scales < np.inf)).all():
            raise ValueError(f"{subject} has a scale that is not positive and finite")
        if not ((self.limits[0] <= self.zero_points) & (self.zero_points <= self.limits[1])).all():
            raise ValueError(f"{subject} has a zero point that is no {self.type_name}")


@dataclass(frozen=True, eq=False)
class Operation:
    code: str
    """The name of a builtin operator, such as "CONV_2D", or that of a custom one."""
    operands: tuple[Declaration | None, ...]
    results: tuple[Declaration, ...]
    intermediates: tuple[Declaration, ...]
    options: Mapping[str, Any]
    """By the schema's names."""
    is_micro: bool = False
    """Whether to compute as TFLite Micro does."""

    def input(self, position: int = 0) -> Declaration:
        if position >= len(self.operands) or (found := self.operands[position]) is None:
            raise ValueError(f"its input {position} is missing")
        return found

    @property
    def output(self) -> Declaration:
        return self.results[0]

    def option(self, name: str, default: Any = 0) -> Any:
        return self.options.get(name, default)


class Subgraph(NamedTuple):
    tensors: list[Declaration]
    inputs: list[Declaration]
    outputs: list[Declaration]
    operations: list[Operation]


class Signature(NamedTuple):
    subgraph: int
    inputs: dict[str, Declaration]
    outputs: dict[str, Declaration]


class Model(NamedTuple):
    subgraphs: list[Subgraph]
    signatures: dict[str, Signature]
    description: str
