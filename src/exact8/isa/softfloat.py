"""Fused multiply-add and float16 from basic operations.

On a CPU without these instructions LLVM would call a library, which may be absent or round twice.
"""

from __future__ import annotations

from exact8.jit import F32, F64, I32, I64, U16, U32, Value, minimum, select

_HALF_SHIFT = 13  # float32 has this many more fraction bits than float16
_EXPONENT_GAP = 127 - 15
_HALF_INFINITY = 0x7C00
_HALF_NAN = 0x7E00


def fma(a: Value, b: Value, c: Value) -> Value:
    """The product is exact in float64. Rounding the sum to odd keeps the second rounding from erring."""
    product, addend = a.to(F64) * b.to(F64), c.to(F64)
    total = product + addend
    addend_part = total - product
    error = (product - (total - addend_part)) + (addend - addend_part)
    bits = total.view(I64)
    overshot = (error.view(I64) ^ bits) >> 63  # -1 where the true sum is nearer to zero
    return select(abs(error) > 0, (bits + overshot) | 1, bits).view(F64).to(F32)


def widen_half(bits: Value) -> Value:
    wide = bits.to(U32)
    magnitude = wide & 0x7FFF
    normal = (magnitude << _HALF_SHIFT) + (_EXPONENT_GAP << 23)
    subnormal = (magnitude.to(I32).to(F32) * 2.0**-24).view(U32)
    finite = select(magnitude < 0x400, subnormal, normal)
    unsigned = select(magnitude >= _HALF_INFINITY, normal | 0x7F800000, finite)
    return (unsigned | ((wide & 0x8000) << 16)).view(F32)


def narrow_half(value: Value) -> Value:
    magnitude = abs(value)
    bits = magnitude.view(I32)
    # Adding 0.5 leaves the nearest multiple of 2^-24, the subnormals' step, in the low bits.
    subnormal = (magnitude + 0.5).view(I32) - 0x3F000000
    to_even = 0xFFF + ((bits >> _HALF_SHIFT) & 1)
    normal = minimum((bits - (_EXPONENT_GAP << 23) + to_even) >> _HALF_SHIFT, _HALF_INFINITY)
    unsigned = select(magnitude != magnitude, _HALF_NAN, select(magnitude < 2.0**-14, subnormal, normal))
    return (unsigned | ((value.view(I32) >> 16) & 0x8000)).to(U16)
