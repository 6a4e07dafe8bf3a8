"""Evaluates a few calls again for each new shape, so that a NumPy operator among them need not pin any size."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from exact8.numerics import Array, DType, Shape
from exact8.plan.memory import SizeTable

from ..calls import Call
from ..tracing import size_arithmetic
from ..tracing.tensor import Tensor
from ..tracing.trace import ModelResources


class CallResult(NamedTuple):
    call: int
    position: int


class _FromSizes(NamedTuple):
    table: SizeTable
    """Its sizes are positions among the replay's."""
    dtype: DType
    shape: Shape


ReplayOperand: TypeAlias = Array | CallResult | _FromSizes | None


@dataclass(eq=False)
class Replay:
    """A function from sizes to the first result of the last call."""

    resources: ModelResources
    calls: list[tuple[Call, list[ReplayOperand]]] = field(default_factory=list)

    def __call__(self, *sizes: int) -> Array:
        results: list[list[Array]] = []

        def value(operand: ReplayOperand) -> Array | None:
            if isinstance(operand, _FromSizes):
                function, positions = operand.table
                return np.array(function(*[sizes[at] for at in positions]), operand.dtype).reshape(operand.shape)
            return results[operand.call][operand.position] if isinstance(operand, CallResult) else operand

        for call, operands in self.calls:
            results.append(call.evaluate(self.resources, list(map(value, operands))))
        return results[-1][0]


def operand_for(x: Tensor, sizes: list[int]) -> ReplayOperand:
    """For a tensor that has `elements`. The open sizes that it needs are appended."""
    if x.sizes is None:
        return x.value
    function, needed = size_arithmetic.table_of(x.sizes)
    sizes += needed
    return _FromSizes(SizeTable(function, tuple(range(len(sizes) - len(needed), len(sizes)))), x.dtype, x.sizes.shape)
