"""Chooses the scale and zero point of an activation."""

from __future__ import annotations

from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from .statistics import NonzeroHistogram

Method: TypeAlias = Literal["mse", "minmax", "percentile"]

_TAIL = 1e-5
"""The share of values that "percentile" clips at each end."""
_SHRINKAGES = np.geomspace(1, 1 / 16, 65)
_LEAST_SCALE = 2.0**-40


class Grid(NamedTuple):
    """For uint8 codes."""

    scale: float
    zero_point: int

    @classmethod
    def covering(cls, low: float, high: float) -> Grid:
        low, high = min(low, 0), max(high, 0)
        scale = float(np.float32(max((high - low) / 255, _LEAST_SCALE) if high > low else 1 / 255))
        return cls(scale, round(-low / scale))


def choose_grid(histogram: NonzeroHistogram, method: Method) -> Grid:
    if method == "minmax" or not histogram.counts.any():
        return Grid.covering(histogram.low, histogram.high)
    if method == "percentile":
        shares = np.cumsum(histogram.counts) / histogram.counts.sum()
        low, high = histogram.centres[np.searchsorted(shares, [_TAIL, 1 - _TAIL])]
        return Grid.covering(float(low), float(high))
    return _least_squared_error(histogram)


def _least_squared_error(histogram: NonzeroHistogram) -> Grid:
    """Weighs what is clipped at each end against the rounding noise of everything."""
    centres, shares = histogram.centres, histogram.counts / histogram.counts.sum()
    lows, highs = histogram.low * _SHRINKAGES, histogram.high * _SHRINKAGES
    below = np.square(np.maximum(lows[:, None] - centres, 0)) @ shares
    above = np.square(np.maximum(centres - highs[:, None], 0)) @ shares
    rounding = np.square((highs - lows[:, None]) / 255) / 12
    low, high = np.unravel_index(np.argmin(below[:, None] + above + rounding), rounding.shape)
    return Grid.covering(float(lows[low]), float(highs[high]))
