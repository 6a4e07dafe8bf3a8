"""Points on the unit circle, for constants. NumPy's sine and cosine differ between CPUs; its arithmetic does not."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from exact8.numerics import Array

_COSINE = tuple((-1) ** (k // 2) / math.factorial(k) for k in range(0, 20, 2))
_SINE = tuple((-1) ** (k // 2) / math.factorial(k) for k in range(1, 21, 2))


def cosine_and_sine(steps: Array, period: int) -> tuple[Array, Array]:
    """Of `steps / period` turns, in float64. At a quarter turn they are exact, and a zero is positive."""
    steps = steps % period
    quarters = (8 * steps + period) // (2 * period)
    angle = (4 * steps - quarters * period) / period * (math.pi / 2)
    square = angle * angle
    cosine, sine = _series(square, _COSINE), angle * _series(square, _SINE)
    around = [cosine, 0.0 - sine, 0.0 - cosine, sine]
    return np.choose(quarters % 4, around), np.choose((quarters - 1) % 4, around)


def _series(x: Array, coefficients: Sequence[float]) -> Array:
    total = np.zeros(x.shape)
    for coefficient in reversed(coefficients):
        total = total * x + coefficient
    return total
