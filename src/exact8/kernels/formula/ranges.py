"""The range of a formula's float32 results, found as they are stored. It includes 0 and leaves out NaN."""

from __future__ import annotations

from exact8 import jit
from exact8.isa import Isa
from exact8.jit import F32, U8, U32, Pointer, Type, Value, Var, while_
from exact8.runtime import Ref

from ..view import View
from .terms import Term, operation

_ENDS = (jit.minimum, jit.maximum)


def tracking_range(formula: Term, ends: Ref) -> Term:
    """`ends` are two float32, the lowest and the highest, which must be 0 before any of it is evaluated."""
    return formula.apply("track_range", Term("table", U8, (), View(ends, U8.dtype, (), ())))


def tracked_in(formula: Term) -> Ref | None:
    view = formula.inputs[1].view if formula.operation == "track_range" else None
    return view.ref if view else None


@operation
def track_range(_isa: Isa, _: Type, x: Value, _ends: Pointer) -> Value:
    """Only as a formula's last operation, which `Evaluate` looks for."""
    return x


class Extremes:
    """In a kernel, the range of what one call has seen."""

    def __init__(self, lanes: int) -> None:
        self._lanes, self._ends = lanes, [Var(jit.constant(F32.x(lanes), 0)) for _ in _ENDS]

    def include(self, values: Value) -> None:
        lanes = values.type.lanes
        parts = (
            values.split(self._lanes) if lanes > self._lanes else [jit.concatenate([values] * (self._lanes // lanes))]
        )
        for end, choose in zip(self._ends, _ENDS, strict=True):
            for part in parts:
                end.set(choose(part, end))

    def widen(self, shared: Pointer) -> None:
        """Other threads do the same. Numbers of one sign have bits that rise with their magnitude."""
        for index, (end, choose) in enumerate(zip(self._ends, _ENDS, strict=True)):
            word, bits = shared.view(U32) + index, jit.fold(end.get(), choose).view(U32)
            seen = Var(word.load_acquire())
            for _ in while_(lambda: seen < bits):
                word.compare_and_swap(seen, bits)
                seen.set(word.load_acquire())
