"""What the transcendental functions of both float types are made from."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from exact8 import jit
from exact8.jit import F32, F64, I32, I64, Value, select


def copy_sign(magnitude: Value, sign: Value) -> Value:
    return jit.intrinsic(f"copysign.{magnitude.type.suffix}", magnitude.type, magnitude, sign)


def any_lane(condition: Value) -> Value:
    if condition.type.lanes == 1:
        return condition
    return jit.intrinsic(f"vector.reduce.or.{condition.type.suffix}", condition.type.element, condition)


def limit(x: Value, low: float, high: float) -> Value:
    """Unlike `jit.clamp`, keeps NaN."""
    return jit.minimum(high, jit.maximum(low, x))


def polynomial(
    x: Value, coefficients: Sequence[float], multiply_add: Callable[..., Value] = lambda a, b, c: a * b + c
) -> Value:
    total = jit.constant(x.type, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = multiply_add(total, x, coefficient)
    return total


def power_of_two(biased_exponent: Value) -> Value:
    """Only the low bits count, so the exponent may still have a rounder's bits above it."""
    if biased_exponent.type.bits == 64:
        return (biased_exponent << 52).view(F64)
    return (biased_exponent << 23).view(F32)


def split_exponent(x: Value) -> tuple[Value, Value]:
    """The integer `n` and `m` from sqrt(1/2) to sqrt(2), where `x = 2^n m` is positive and normal."""
    integer, fraction_bits = (I32, 23) if x.type.bits == 32 else (I64, 52)
    bits = x.view(integer)
    n = (bits - jit.constant(x.type, math.sqrt(0.5)).view(integer)) >> fraction_bits
    return n.to(I32).to(x.type), (bits - (n << fraction_bits)).view(x.type.element)


def with_log_limits(x: Value, logarithm: Value) -> Value:
    """Fills in the logarithms of 0, infinity and NaN."""
    return select(x == 0, -math.inf, select(x < math.inf, logarithm, x))


def with_power_limits(x: Value, y: Value, magnitude: Value) -> Value:
    """`x^y` as in C, from `|x|^y`."""
    integer, all_even = (I32, 2**24) if x.type.bits == 32 else (I64, 2**53)
    bounded = jit.clamp(y, -all_even, all_even)
    whole = bounded.to(integer)
    is_integer = whole.to(x.type) == bounded
    signed = select(is_integer & ((whole & 1) == 1), copy_sign(magnitude, x), magnitude)
    is_complex = ~is_integer & (x < 0) & (x > -math.inf)
    is_one = (y == 0) | (x == 1) | ((x == -1) & (abs(y) == math.inf))
    return select(is_one, 1, select(is_complex, math.nan, signed))


def with_lost_part(x: Value, total: Value, logarithm: Value) -> Value:
    """`log(1 + x)`, from the rounded `total = 1 + x` and its logarithm."""
    corrected = logarithm + (x - (total - 1)) / total
    return select(x == 0, x, select(abs(logarithm) < math.inf, corrected, logarithm))
