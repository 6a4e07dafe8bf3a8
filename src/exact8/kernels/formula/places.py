"""In a kernel, where the lanes of a formula's operand or result are."""

from __future__ import annotations

import math
from typing import NamedTuple

from exact8 import jit
from exact8.jit import F16, I64, U16, Pointer, Type, Value


class Place(NamedTuple):
    address: Pointer
    step: Value | None = None
    """The bytes between lanes, if they do not adjoin."""
    second_pair: Value | None = None
    """For four lanes that are two pairs, which may overlap: the lane at which the second starts."""
    mask: Value | None = None
    """For lanes that adjoin: those that exist."""

    def load(self, type: Type, lanes: int) -> Value:
        # float16 moves as integers: LLVM calls a library for floats that the CPU lacks.
        moved = U16 if type == F16 else type
        if self.mask is not None:
            return self.address.view(moved).load_where(self.mask).view(type)
        return jit.concatenate([address.load(count) for address, count in self._pieces(moved, lanes)]).view(type)

    def store(self, value: Value) -> None:
        value = with_one_nan(value)
        if self.mask is not None:
            self.address.view(value.type.element).store_where(self.mask, value)
            return
        pieces = self._pieces(value.type.element, value.type.lanes)
        for (address, _), part in zip(pieces, value.split(value.type.lanes // len(pieces)), strict=True):
            address.store(part)

    def addresses(self, lanes: int) -> Value:
        positions = jit.constant(I64.x(lanes), range(lanes) if lanes > 1 else 0)
        if self.second_pair is not None:
            positions = jit.select(positions < 2, positions, positions + (self.second_pair - 2).splat(lanes))
        return self.address.as_integer().splat(lanes) + positions * (I64.size if self.step is None else self.step)

    def _pieces(self, type: Type, lanes: int) -> list[tuple[Pointer, int]]:
        """The address and the number of each run of adjoining lanes."""
        step, second = type.size if self.step is None else self.step, self.second_pair
        runs: list[tuple[Value | int, int]] = [(0, lanes)] if second is None else [(0, 2), (second, 2)]
        if self.step is not None:
            runs = [(first + lane, 1) for first, count in runs for lane in range(count)]
        return [((self.address + first * step).view(type), count) for first, count in runs]


def with_one_nan(value: Value) -> Value:
    """CPUs differ in the NaN that an operation produces. float16 comes back as its bits."""
    if value.type.element == F16:
        bits = value.view(U16)
        return jit.select((bits & 0x7FFF) > 0x7C00, 0x7E00, bits)
    return jit.select(value != value, math.nan, value) if value.type.is_float else value
