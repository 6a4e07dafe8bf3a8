"""Packs weights for the fastest way to multiply that is exact for them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import numpy as np

from exact8.isa import Isa
from exact8.numerics import Array

from .multipliers import CostEstimate, DenseMultiplier, PackedWeights, integer_multipliers, multiplier_for_any_weights

MANY_ROWS = 128
"""What weights are packed for when their runs may have any number."""
_SAMPLE_WEIGHTS = 1 << 15


def pack_weights(isa: Isa, weights: Array, rows: int | None) -> PackedWeights:
    """Pack `weights` [matrices, K, N] for runs of about this many rows.

    With `rows` None they are to be used once, so no time goes into analysing them.
    """
    if rows is None or not weights.size or weights.itemsize > 1 or len(multipliers := integer_multipliers(isa)) == 1:
        return cast(PackedWeights, multiplier_for_any_weights(isa, weights.dtype).pack(weights, None))
    ranked = sorted(zip(_estimates(multipliers, weights, max(rows, 1)), multipliers, strict=True), key=lambda x: x[0])
    return next(filter(None, (multiplier.pack(weights, estimate) for estimate, multiplier in ranked)))


def _estimates(multipliers: Sequence[DenseMultiplier], weights: Array, rows: int) -> list[CostEstimate]:
    """From a sample of the columns."""
    matrices, depth, columns = weights.shape
    count = min(matrices * columns, max(8, _SAMPLE_WEIGHTS // depth))
    matrix, column = np.divmod(np.linspace(0, matrices * columns - 1, count).astype(np.intp), columns)
    sample = weights[matrix, :, column]
    if sample.dtype == np.uint8:
        sample = (sample ^ 0x80).view(np.int8)
    return [multiplier.estimate(sample, columns, rows) for multiplier in multipliers]
