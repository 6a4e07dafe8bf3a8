"""Arithmetic on int32 with 31-bit multipliers, and tables of any width. Importing this module registers it."""

from __future__ import annotations

from exact8 import jit
from exact8.isa import Isa
from exact8.jit import BOOL, I32, I64, Pointer, Type, Value

from .terms import operation


@operation
def high_product(_isa: Isa, _: Type, a: Value, b: Value) -> Value:
    """`a * b / 2^31`, rounded half up. They are not both the lowest int32."""
    lanes = a.type.lanes
    if lanes % 2:
        return ((a.to(I64) * b.to(I64) + (1 << 30)) >> 31).to(I32)

    def products(x: Value, y: Value) -> Value:
        """Of the even lanes, which x86 multiplies where they lie."""
        return ((x.view(I64) << 32) >> 32) * ((y.view(I64) << 32) >> 32) + (1 << 30)

    odd_lanes = [lane | 1 for lane in range(lanes)]
    even, odd = products(a, b), products(jit.shuffle(a, a, odd_lanes), jit.shuffle(b, b, odd_lanes))
    picked = [lane + lanes * (lane % 2) for lane in range(lanes)]
    return jit.shuffle((even.view(jit.U64) >> 31).view(I32), (odd << 1).view(I32), picked)


@operation
def rescale_half_up(isa: Isa, type: Type, x: Value, multiplier: Value, shift: Value, addend: Value) -> Value:
    """The high product over `2^(shift + 1)`, rounded half up, plus a zero point. `addend` is twice that, plus 1."""
    return ((high_product(isa, type, x, multiplier) >> shift) + addend) >> 1


@operation
def rescale_half_away(isa: Isa, type: Type, x: Value, multiplier: Value, shift: Value, addend: Value) -> Value:
    """As `rescale_half_up`, but the second rounding takes a half away from zero."""
    high = high_product(isa, type, x, multiplier)
    return (((high + (high >> 31)) >> shift) + addend) >> 1


@operation
def leading_zeros(_isa: Isa, _: Type, x: Value) -> Value:
    return jit.intrinsic(f"ctlz.{x.type.suffix}", x.type, x, jit.constant(BOOL, 0))


@operation
def look_up_wide(_isa: Isa, type: Type, index: Value, table: Pointer) -> Value:
    """The table has an entry of the result's type for every value of the index, which is unsigned."""
    entries = [table.view(type)[each.to(I64)] for each in (index.split(1) if index.type.lanes > 1 else [index])]
    return jit.concatenate(entries)
