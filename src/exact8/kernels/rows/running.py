"""Running sums and products along one axis. The elements are taken in order."""

from __future__ import annotations

from dataclasses import dataclass

from exact8 import jit
from exact8.jit import I64, Pointer, Value, Var, loop

from ..formula.places import with_one_nan
from .along_axis import AxisKernel
from .reduction import Reduction


@dataclass(frozen=True)
class Accumulate(AxisKernel):
    reduction: Reduction
    exclusive: bool
    """Whether each result leaves out its own element."""
    reverse: bool

    def __str__(self) -> str:
        return f"running {self.reduction.name.lower()}"

    def along_row(self, values: Pointer, length: Value, out: Pointer) -> None:
        self.along_columns(values, length, jit.constant(I64, 1), 1, out)

    def along_columns(self, values: Pointer, length: Value, pitch: Value, lanes: int, out: Pointer) -> None:
        total = Var(jit.constant(self.element.x(lanes), self.reduction.identity(self.element)))
        for distance in loop(0, length):
            at, before = (length - 1 - distance if self.reverse else distance) * pitch, total.get()
            own = (values + at).load(lanes)
            # Adding the first to 0 would lose the sign of -0.
            total.set(jit.select(distance == 0, own, self.reduction.combine(self.isa, before, own)))
            (out + at).store(with_one_nan(before if self.exclusive else total.get()))
