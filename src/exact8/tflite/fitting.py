"""Finds one weighted sum that equals a function of two codes, to save the roundings that define it."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from exact8.numerics import INT32_MAX, Array

_PLACES, _STEEPEST = range(16, 24), 128


class WeightedSum(NamedTuple):
    """`((a * first + b * second + offset) >> places) + middle`, in int32. Its terms may wrap, but not their total."""

    first: int
    second: int
    offset: int
    places: int
    middle: int


def fit(codes: Array, results: Array, slopes: tuple[float, float], bounds: tuple[int, int]) -> WeightedSum | None:
    """One that gives `results[i, j]` for every `codes[i]` and `codes[j]`, once both are clamped to the bounds.

    The results rise by about the `slopes` along their axes. There nearly always is one, unless many are exact ties.
    """
    lowest, highest = int(results.min()), int(results.max())
    middle, places = (lowest + highest) // 2, min(31 - ((highest - lowest) // 2 + 3).bit_length(), _PLACES[-1])
    clamped = np.clip(results, *bounds)
    can_fall = clamped > bounds[0]
    if places not in _PLACES or max(map(abs, slopes)) > _STEEPEST or not can_fall.any():
        return None
    floors = clamped - middle << places
    for changes in itertools.product((0, -1, 1), repeat=2):
        first, second = (round(slope * 2**places) + change for slope, change in zip(slopes, changes, strict=True))
        totals = (codes * first)[:, None] + codes * second
        offset = int((floors - totals)[can_fall].max())  # The least with which no result is too low.
        totals += offset
        if np.abs(totals).max() <= INT32_MAX and np.array_equal(np.clip((totals >> places) + middle, *bounds), clamped):
            return WeightedSum(first, second, offset, places, middle)
    return None
