"""The logistic function and tanh on int16, as TFLite Micro's LSTM interpolates them."""

from __future__ import annotations

import math

import numpy as np

from exact8.numerics import Array

_OFFSETS = (
    "00001000100010111101111001011111011101011101111001100010000000111010000000000000001000"
    "10000001000000100100000000100010000000000000000001000000000000000000000000000000000000"
    "000000000000000000000000000000000000000000000000000000000000000000000000000000000001"
)
"""Its knots were tuned to lessen the error between them. A digit is one's distance from the curve."""
_KNOTS = np.array([round(65536 / (1 + math.exp(-at / 24))) + int(digit) for at, digit in enumerate(_OFFSETS)])


def _between_knots(x: Array, bits: int, beyond: int) -> Array:
    knot, part = np.minimum(np.abs(x) >> bits, 254), np.abs(x) & (1 << bits) - 1
    return np.where(np.abs(x) >> bits > 254, beyond, (_KNOTS[knot] << bits) + part * (_KNOTS[knot + 1] - _KNOTS[knot]))


def logistic(x: Array) -> Array:
    """From 3 whole bits to none."""
    upper = _between_knots(3 * x, 9, 0x7FFF << 10)
    return np.asarray((np.where(x >= 0, upper, (1 << 25) - upper - 1) + (1 << 9)) >> 10)


def tanh(x: Array, whole: int) -> Array:
    x = 3 * x << whole - 3 if whole >= 3 else (3 * x + (1 << 2 - whole)) >> 3 - whole
    upper = _between_knots(x, 8, 0xFFFF << 8) - (1 << 23)
    return np.asarray((np.where(x >= 0, upper, -upper - 1) + (1 << 7)) >> 8)
