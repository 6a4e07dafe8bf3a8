"""Sums, products, minima and maxima along one axis.

Along contiguous elements, element i goes to virtual lane i % 16, and the lanes are folded in a fixed
tree. The order is the same for any vector width, and trailing zeros change no sum. Along any other axis
the elements are taken in order.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum

from exact8 import jit
from exact8.isa import Isa
from exact8.jit import I32, Pointer, Type, Value, Var, loop, strips, when

from ..formula import operations  # noqa: F401  Registers minimum and maximum.
from ..formula.terms import OPERATIONS
from .along_axis import AxisKernel

VIRTUAL_LANES = 16


class Reduction(Enum):
    """The value names the operation that combines two elements."""

    SUM = "add"
    PRODUCT = "multiply"
    MIN = "minimum"
    MAX = "maximum"

    def accumulator(self, element: Type) -> Type:
        return I32 if self is Reduction.SUM and element.bits < 32 else element

    def identity(self, element: Type) -> float:
        low, high = (-math.inf, math.inf) if element.is_float else element.limits
        return {Reduction.SUM: 0, Reduction.PRODUCT: 1, Reduction.MIN: high, Reduction.MAX: low}[self]

    def start(self, element: Type, lanes: int) -> Value:
        return jit.constant(self.accumulator(element).x(lanes), self.identity(element))

    def combine(self, isa: Isa, total: Value, values: Value) -> Value:
        return OPERATIONS[self.value](isa, total.type.element, total, values.to(total.type.element))


@dataclass(frozen=True)
class Reduce(AxisKernel):
    reduction: Reduction

    def __str__(self) -> str:
        return f"reduce {self.reduction.name.lower()}"

    @property
    def result(self) -> Type:
        return self.reduction.accumulator(self.element)

    def along_row(self, values: Pointer, length: Value, out: Pointer) -> None:
        total, whole = Var(self.reduction.start(self.element, VIRTUAL_LANES)), length & -VIRTUAL_LANES
        for index in loop(0, whole, VIRTUAL_LANES):
            total.set(self.reduction.combine(self.isa, total, (values + index).load(VIRTUAL_LANES)))
        with when(whole < length):
            rest = load_tail(self.isa, values + whole, length - whole, self.reduction.identity(self.element))
            total.set(self.reduction.combine(self.isa, total, rest))
        out.store(jit.fold(total.get(), lambda a, b: self.reduction.combine(self.isa, a, b)))

    def along_columns(self, values: Pointer, length: Value, pitch: Value, lanes: int, out: Pointer) -> None:
        total = Var(self.reduction.start(self.element, lanes))
        for index in loop(0, length):
            total.set(self.reduction.combine(self.isa, total, (values + index * pitch).load(lanes)))
        out.store(total)


def load_tail(isa: Isa, source: Pointer, count: Value, fill: float) -> Value:
    """Fewer elements than `VIRTUAL_LANES`, followed by `fill`."""
    if isa.has_masks:
        present = jit.first_lanes(count, VIRTUAL_LANES)
        return jit.select(present, source.load_where(present), fill)
    lanes = jit.stack(source.element, VIRTUAL_LANES)
    lanes.store(jit.constant(source.element.x(VIRTUAL_LANES), fill))
    for index, width in strips(0, count, (4, 1)):
        (lanes + index).store((source + index).load(width))
    return lanes.load(VIRTUAL_LANES)
