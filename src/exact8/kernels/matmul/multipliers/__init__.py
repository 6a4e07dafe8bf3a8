"""The ways to multiply, and which of them an instruction set's `Dot`s give."""

from __future__ import annotations

import functools

from exact8.isa import Dot, Isa
from exact8.numerics import DType

from .base import (
    ROW_MULTIPLE,
    ColumnBlock,
    CostEstimate,
    DenseMultiplier,
    Multiplier,
    PackedWeights,
    RowBlock,
    RowSupply,
)
from .direct import DirectMultiplier
from .long_chains import ChainMultiplier
from .short_sums import ShortSumsMultiplier

__all__ = [
    "ROW_MULTIPLE", "ColumnBlock", "CostEstimate", "DenseMultiplier", "Multiplier", "PackedWeights", "RowBlock",
    "RowSupply", "integer_multipliers", "multiplier_for", "multiplier_for_any_weights",
]  # fmt: skip


def multiplier_for(isa: Isa, dot: Dot) -> DenseMultiplier:
    """Long chains come first wherever the panels are as they need them."""
    direct = ShortSumsMultiplier(isa, dot) if dot.sums_in_int16 else DirectMultiplier(isa, dot)
    return ChainMultiplier(direct) if direct.weight_offset else direct


@functools.cache
def integer_multipliers(isa: Isa) -> tuple[DenseMultiplier, ...]:
    return tuple(multiplier_for(isa, dot) for dot in isa.dots)


@functools.cache
def multiplier_for_any_weights(isa: Isa, dtype: DType) -> DenseMultiplier:
    """One that needs no look at the values, so that its `pack_step` is all the packing there is."""
    dot = isa.float_dot if dtype.kind == "f" else next(dot for dot in isa.dots if not dot.sums_in_int16)
    return multiplier_for(isa, dot)
