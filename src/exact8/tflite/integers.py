"""The fixed-point functions that the reference kernels are built on, in NumPy, for making tables.

A number is an int64 array that holds `bits` bits, of which one is the sign and `whole` come before the point. The
approximations are gemmlowp's, since every rounding shows in the results.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from exact8.numerics import Array

_MAX_LEFT_SHIFT = 30


class Multiplier(NamedTuple):
    """A real number as `fraction * 2^(exponent - 31)`. Each is an int64 array."""

    fraction: Array
    exponent: Array

    @staticmethod
    def of(real: Any) -> Multiplier:
        mantissa, exponent = np.frexp(np.asarray(real, np.float64))
        fraction = half_away(mantissa * 2.0**31)
        if not np.isfinite(real).all() or (exponent > _MAX_LEFT_SHIFT + 1).any():
            raise ValueError("the ratio of its scales is too large")
        exponent = exponent.astype(np.int64) + (fraction == 1 << 31)
        fraction, is_lost = np.where(fraction == 1 << 31, 1 << 30, fraction), exponent < -31
        return Multiplier(np.where(is_lost, 0, fraction), np.where(is_lost, 0, exponent))

    def shifted(self, places: Any) -> Multiplier:
        return self._replace(exponent=self.exponent + places)

    def times(self, x: Any) -> Array:
        """With two roundings. A shift to the left wraps, as it does in C."""
        widened = np.asarray(x << np.maximum(self.exponent, 0)).astype(np.int32).astype(np.int64)
        return halved(product(widened, self.fraction), np.maximum(-self.exponent, 0))


def half_away(reals: Any) -> Array:
    """Rounded to int64. NaN gives 0, and what is past 2^62 stops there."""
    values = np.clip(np.nan_to_num(np.asarray(reals, np.float64)), -(2.0**62), 2.0**62)
    whole = np.trunc(values)
    return np.asarray(whole + np.sign(values) * (np.abs(values - whole) >= 0.5)).astype(np.int64)


def product(a: Any, b: Any, bits: int = 32) -> Array:
    return saturated((a * b + (1 << bits - 2)) >> bits - 1, bits)


def halved(x: Any, times: Any) -> Array:
    """Rounded half away from zero."""
    return np.asarray(np.sign(x) * ((np.abs(x) + ((1 << np.asarray(times, np.int64)) >> 1)) >> times))


def saturated(x: Any, bits: int) -> Array:
    return np.asarray(np.clip(x, -(1 << bits - 1), (1 << bits - 1) - 1))


def _constant(real: float, whole: int, bits: int) -> Array:
    return halved(round(real * 2 ** (31 - whole)), 32 - bits)


def exp_of_negative(x: Array, whole: int, bits: int = 32) -> Array:
    """A Taylor series about -1/8 for the last quarter, and a factor for each higher bit."""
    point = bits - 1 - whole
    rest = (x & (1 << point - 2) - 1) - (1 << point - 2)
    u = (rest << whole) + (1 << bits - 4)
    square = product(u, u, bits)
    higher = halved(product(square, square, bits), 2) + product(square, u, bits)
    series = u + halved(product(higher, _constant(1 / 3, 0, bits), bits) + square, 1)
    centre = _constant(math.exp(-1 / 8), 0, bits)
    result = saturated(centre + product(centre, series, bits), bits)
    for power in range(-2, min(whole, 5)):
        factor = _constant(math.exp(-(2.0**power)), 0, bits)
        result = np.where((rest - x) & 1 << point + power, product(result, factor, bits), result)
    return np.where(x == 0, (1 << bits - 1) - 1, np.where(x < -32 << point, 0, result))


def _twice_reciprocal(x: Array, bits: int) -> Array:
    """`2 / (1 + x)`, with 2 whole bits, by three steps of Newton's method."""
    half = (x + (1 << bits - 1)) >> 1
    guess = _constant(48 / 17, 2, bits) + product(half, _constant(-32 / 17, 2, bits), bits)
    for _ in range(3):
        guess = guess + saturated(product(guess, (1 << bits - 3) - product(half, guess, bits), bits) << 2, bits)
    return np.asarray(guess)


def reciprocal(x: Array) -> Multiplier:
    """Of positive int32."""
    bits = np.frexp(x)[1].astype(np.int64)
    return Multiplier(saturated(_twice_reciprocal((x << 32 - bits) - (1 << 31), 32) << 1, 32), 1 - bits)


def logistic(x: Array, whole: int, bits: int) -> Array:
    upper = saturated(_twice_reciprocal(exp_of_negative(-np.abs(x), whole, bits), bits) << 1, bits)
    return np.where(x > 0, upper, np.where(x < 0, (1 << bits - 1) - 1 - upper, 1 << bits - 2))


def tanh(x: Array, whole: int, bits: int) -> Array:
    doubled = _twice_reciprocal(exp_of_negative(-np.abs(x), whole + 1, bits), bits)
    return np.asarray(np.sign(x) * saturated((doubled - (1 << bits - 3)) << 2, bits))


def inverse_root(x: Array) -> Multiplier:
    """`1 / sqrt(x)` for int32, by five steps of Newton's method. It is nearly 1 where `x` is under 2."""
    given, x = x, np.maximum(x, 2)
    pairs = (31 - np.frexp(x)[1].astype(np.int64)) // 2 - 1
    half = halved(np.where(pairs < 0, x >> 2, x << 2 * np.maximum(pairs, 0)) >> 1, 1)
    guess: Array = np.full_like(half, 1 << 28)
    for _ in range(5):
        cube = saturated(product(product(guess, guess), guess) << 6, 32)
        guess = saturated((product(3 << 27, guess) - product(half, cube)) << 3, 32)
    fraction = product(guess, _constant(math.sqrt(0.5), 0, 32)) << np.maximum(pairs - 11, 0)
    return Multiplier(np.where(given < 2, (1 << 31) - 1, fraction), np.where(given < 2, 0, np.minimum(pairs - 11, 0)))
