"""Quantizes a row of float32 symmetrically, with a scale for each block."""

from __future__ import annotations

import math
import operator
from typing import NamedTuple

from exact8 import jit
from exact8.isa import Isa
from exact8.jit import F32, I8, I32, Pointer, Value, Var, loop, repeat, when
from exact8.numerics import ceil_div, round_up
from exact8.runtime import CACHE_LINE

from ..formula.terms import ROUNDER_BITS

_LIMIT, _ROUNDER = 127.0, 1.5 * 2**23
# Below this, 127 / largest could overflow.
_TINY = 2.0**-120


class QuantizedRow(NamedTuple):
    """Offsets in bytes. The int8 codes come first, with zeros up to a whole block."""

    scales_at: int
    sums_at: int
    """Of each block's codes, in int32."""
    pitch: int

    @staticmethod
    def of(isa: Isa, depth: int, block: int) -> QuantizedRow:
        blocks = ceil_div(depth, block)
        codes, each = blocks * block, round_up(blocks, isa.lanes) * F32.size
        return QuantizedRow(codes, codes + each, (ceil_div(codes + 2 * each, CACHE_LINE) | 1) * CACHE_LINE)


def working_bytes(isa: Isa, block: int) -> int:
    return (isa.lanes * isa.lanes + block) * F32.size


def quantize_blocks(
    isa: Isa, values: Pointer, depth: Value, block: int, codes: Pointer, scales: Pointer, sums: Pointer,
    sum_factor: int, working: Pointer,
) -> None:  # fmt: skip
    """`scale = largest / 127`, and `code = round_half_even(x * (127 / largest))`. Sums are stored times their factor.

    A block that is not finite has the scale NaN. Its codes are 0, like those of a block that is tiny.
    """
    lanes, width = isa.lanes, min(block, 4 * isa.lanes)
    partial, tail = working.view(I32), working.view(F32) + lanes * lanes
    whole, blocks = depth // block, (depth + (block - 1)) // block
    with when(whole < blocks):
        for at in repeat(0, block, lanes):
            (tail + at).store(jit.constant(F32.x(lanes), 0))
        for at in loop(0, depth - whole * block):
            tail[at] = values[whole * block + at]

    def source(index: Value) -> Pointer:
        return (values + index * block).unless(index == whole, tail)

    def gathered() -> list[Value]:
        return [(partial + row * lanes).load(lanes) for row in range(lanes)]

    for first in loop(0, blocks, lanes):  # A vector of blocks shares each division and each fold.
        count = jit.minimum(lanes, blocks - first)
        for index in repeat(0, count):
            largest, bits = Var(jit.constant(I32.x(lanes), 0)), source(first + index).view(I32)
            for at in repeat(0, block, width):
                for part in range(0, width, lanes):
                    largest.set(jit.maximum(largest, (bits + (at + part)).load(lanes) & I32.limits[1]))
            (partial + index * lanes).store(largest)
        magnitudes = jit.select(jit.first_lanes(count, lanes), jit.fold_each(gathered(), jit.maximum), 0).view(F32)
        is_finite, factors = magnitudes < math.inf, jit.stack(F32, lanes)
        (scales + first).store(jit.select(is_finite, magnitudes / _LIMIT, math.nan))
        factors.store(jit.select(is_finite & (magnitudes >= _TINY), _LIMIT / magnitudes, 0))
        for index in repeat(0, count):
            total, reals, factor = Var(jit.constant(I32.x(lanes), 0)), source(first + index), factors[index]
            for at in repeat(0, block, width):
                steps = jit.select(factor == 0, 0, (reals + at).load(width) * factor)
                rounded = (steps + _ROUNDER).view(I32) - ROUNDER_BITS
                (codes + ((first + index) * block + at)).store(isa.saturate(rounded, I8))
                total += sum(rounded.split(lanes)[1:], rounded[:lanes])
            (partial + index * lanes).store(total)
        (sums + first).store(jit.fold_each(gathered(), operator.add) * sum_factor)
