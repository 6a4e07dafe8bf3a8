"""Moves differences between channels out of activations, which have one scale, and into weights.

The rule is a form of SmoothQuant (Xiao et al., 2023). It changes nothing that the float network computes.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from exact8.numerics import Array

_WIDEST_RATIO = 2.0**20


class Balance(NamedTuple):
    strength: float
    """At 1, all channels of the activation get the same size. At 0, the noise of each does the same harm."""
    floor: float
    """A channel that calibration hardly excited may be louder later, so it counts as this share of the median."""

    def divisor(self, sizes: Array, gains: Array) -> Array:
        """For channels of these sizes, whose noise the layers after them multiply in power by these gains."""
        if not 0 < gains.max() < np.inf:
            return np.ones(len(sizes), np.float32)
        weights = np.sqrt(np.maximum(gains / gains.max(), _WIDEST_RATIO**-2))
        effects = sizes * weights
        if not effects.any():
            return np.ones(len(sizes), np.float32)
        divisor = np.maximum(effects, self.floor * np.median(effects[effects > 0])) ** self.strength / weights
        return np.asarray(np.clip(divisor / np.median(divisor), 1 / _WIDEST_RATIO, _WIDEST_RATIO), np.float32)
