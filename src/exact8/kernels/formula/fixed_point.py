"""Arithmetic on int32 with 31-bit multipliers, and tables of any width. Importing this module registers it."""

from __future__ import annotations

from exact8 import jit
from exact8.isa import Isa
from exact8.jit import BOOL, I32, I64, Pointer, Type, Value

from .terms import operation


def _rounded_products(a: Value, b: Value, shift: int) -> Value:
    """`(a * b + 2^30) >> shift`, for a shift of 31 or 32."""
    lanes = a.type.lanes
    if lanes % 2:
        return ((a.to(I64) * b.to(I64) + (1 << 30)) >> shift).to(I32)

    def products(x: Value, y: Value) -> Value:
        """Of the even lanes, which x86 multiplies where they lie."""
        return ((x.view(I64) << 32) >> 32) * ((y.view(I64) << 32) >> 32) + (1 << 30)

    odd_lanes = [lane | 1 for lane in range(lanes)]
    even, odd = products(a, b), products(jit.shuffle(a, a, odd_lanes), jit.shuffle(b, b, odd_lanes))
    if shift == 32:
        return jit.shuffle(even.view(I32), odd.view(I32), [(lane | 1) + lanes * (lane % 2) for lane in range(lanes)])
    picked = [lane + lanes * (lane % 2) for lane in range(lanes)]
    return jit.shuffle((even.view(jit.U64) >> 31).view(I32), (odd << 1).view(I32), picked)


@operation
def high_product(_isa: Isa, _: Type, a: Value, b: Value) -> Value:
    """`a * b / 2^31`, rounded half up. They are not both the lowest int32."""
    return _rounded_products(a, b, 31)


@operation
def rescale_half_up(_isa: Isa, _: Type, x: Value, multiplier: Value, shift: Value, addend: Value) -> Value:
    """The high product over `2^(shift + 1)`, rounded half up, plus a zero point. The shift is at least 1.

    `addend` is the zero point and a half, times `2^shift`.
    """
    return (_rounded_products(x, multiplier, 32) + addend) >> shift


@operation
def rescale_half_away(isa: Isa, type: Type, x: Value, multiplier: Value, shift: Value, addend: Value) -> Value:
    """The same with any shift, and a half rounded away from zero. `addend` is twice the zero point, plus 1."""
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
