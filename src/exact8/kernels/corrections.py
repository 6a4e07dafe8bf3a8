"""Makes int16 sums safe for any weights.

Weights that meet in one int16 cannot overflow it, for any unsigned codes, if the positive ones add up to
at most 128 and the negative ones to at least -128: 255 * 128 < 2^15. `Trim` zeroes weights until that
holds and lists them as corrections, whose products are then added in int32.

A correction concerns one channel, so it is applied with rows in the vector lanes, on a transposed copy
of the activations. The transposed result is what the dense product starts from.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from exact8 import jit
from exact8.isa import Dot, Isa
from exact8.jit import I8, I16, I32, I64, U8, U16, Pointer, Value, Var, loop, strips, when, while_
from exact8.numerics import Array, round_up

from .base import IsaKernel

_SAFE_SUM = 128

# A correction: two int16 weights, one of them zero; which pair of activations, as uint16; the channel.
ENTRY_BYTES = 7
_PAIR_AT, _CHANNEL_AT = 4, 6
_MAX_DEPTH = 2 << 16
_MAX_VECTORS = 4

# In the unit of `Dot.cost`, for each vector of rows.
_APPLY_COST = 1.45
_DECODE_COST = 1.0
_TRANSPOSE_COST = 2.0


def can_correct(isa: Isa, depth: int) -> bool:
    return 2 * isa.lanes <= depth <= _MAX_DEPTH


def count_offenders(dot: Dot, weights: Array) -> int:
    """Nearly how many corrections int8 weights [channels, K] need: one for each sum over its bound."""
    channels, depth = weights.shape
    padded = np.zeros((channels, round_up(depth, dot.depth)), np.int16)
    padded[:, :depth] = weights
    members = padded.reshape(-1, dot.chain, 2, 2).transpose(1, 3, 0, 2).reshape(2 * dot.chain, -1)
    positive, negative = np.maximum(members, 0).sum(0, np.int16), np.minimum(members, 0).sum(0, np.int16)
    return int(np.count_nonzero(positive > _SAFE_SUM) + np.count_nonzero(negative < -_SAFE_SUM))


def cost(isa: Isa, entries: float, rows: int, depth: int, channels: int) -> float:
    vectors = -(-rows // isa.lanes)
    applying = entries * (vectors * _APPLY_COST + -(-vectors // _MAX_VECTORS) * _DECODE_COST)
    return applying + vectors * (depth / 2 + channels) * _TRANSPOSE_COST


@dataclass(frozen=True)
class Trim(IsaKernel):
    """Trims packed panels in place, `block_panels` at a time, and writes where each block's entries start.

    Within a block, entries are in order of K. Those past `capacity` are counted but not written.
    """

    dot: Dot

    def emit(
        self, packed: Pointer, matrices: Value, panels: Value, block_panels: Value, depth: Value,
        starts: Pointer, entries: Pointer, capacity: Value,
    ) -> None:  # fmt: skip
        dot = self.dot
        count, block = Var(0), Var(0)
        for matrix in loop(0, matrices):
            for first_panel in loop(0, panels, block_panels):
                starts.view(I64)[block] = count
                block += 1
                for k in loop(0, depth, dot.depth):
                    for panel in loop(0, jit.minimum(block_panels, panels - first_panel)):
                        groups = packed.view(I8) + ((matrix * panels + first_panel + panel) * depth + k) * dot.channels
                        for pair in loop(0, 2 * dot.channels):
                            for member, weight in self._remove_offenders(groups + 2 * pair):
                                with when(count < capacity):
                                    entry = entries + count * ENTRY_BYTES
                                    entry.view(I32).store(0)
                                    entry.view(I16)[member & 1] = weight.to(I16)
                                    which = (k >> 1) + (member & -2) + (pair & 1)
                                    (entry + _PAIR_AT).view(U16).store(which.to(U16))
                                    entry[_CHANNEL_AT] = (panel * dot.channels + (pair >> 1)).to(U8)
                                count += 1
        starts.view(I64)[block] = count

    def _remove_offenders(self, first: Pointer) -> Iterator[tuple[Value, Value]]:
        """Loops over the weights that it zeroes, largest first, as (place among those that meet, weight)."""
        link_bytes = self.dot.group * self.dot.channels

        def address(member: Value | int) -> Pointer:
            return first + ((member >> 1) * link_bytes + (member & 1))

        def signed_members(sign: int) -> list[Value]:
            return [address(member).load().to(I64) * sign for member in range(2 * self.dot.chain)]

        def is_over(sign: int) -> Value:
            total: Value = functools.reduce(operator.add, (jit.maximum(w, 0) for w in signed_members(sign)))
            return total > _SAFE_SUM

        for sign in (1, -1):
            for _ in while_(functools.partial(is_over, sign)):
                keys = [(weight << 8) | member for member, weight in enumerate(signed_members(sign))]
                member = functools.reduce(jit.maximum, keys) & 0xFF
                weight = address(member).load()
                address(member).store(0)
                yield member, weight


def transposed_bytes(isa: Isa, rows: int, depth: int) -> int:
    return round_up(rows, isa.lanes) * depth * 2


def work_bytes(isa: Isa, channels: int) -> int:
    return _MAX_VECTORS * isa.lanes * channels * I32.size


def _row_strips(isa: Isa, rows: Value) -> Iterator[tuple[Value, int]]:
    widths = [vectors * isa.lanes for vectors in (_MAX_VECTORS, 2, 1)]
    return strips(0, (rows + (isa.lanes - 1)) & -isa.lanes, widths)


def transpose_activations(isa: Isa, codes: Pointer, pitch: Value, rows: Value, depth: Value, out: Pointer) -> None:
    """Each strip of rows becomes [depth / 2][rows of the strip], of pairs of int16."""
    for first, width in _row_strips(isa, rows):
        strip = out.view(I32) + first * (depth >> 1)
        for row in loop(0, width, isa.lanes):
            sources = [codes + jit.minimum(first + row + lane, rows - 1) * pitch for lane in range(isa.lanes)]
            for unclipped in loop(0, depth, 2 * isa.lanes):
                k = jit.minimum(unclipped, depth - 2 * isa.lanes)
                square = [(source + k).load(2 * isa.lanes).to(I16).view(I32) for source in sources]
                for pair, vector in enumerate(jit.transpose(square)):
                    (strip + (((k >> 1) + pair) * width + row)).store(vector)


def apply(
    isa: Isa, entries: Pointer, count: Value, transposed: Pointer, rows: Value, depth: Value,
    work: Pointer, sums: Pointer, channels: int,
) -> None:  # fmt: skip
    """Set `sums` [rows rounded up to a vector][channels] to the products of a block's corrections."""
    lanes, by_channel = isa.lanes, work.view(I32)
    for first, width in _row_strips(isa, rows):
        strip = transposed.view(I32) + first * (depth >> 1)
        for offset in loop(0, channels * width, 8 * lanes):
            (by_channel + offset).store(jit.constant(I32.x(8 * lanes), 0))
        for offset in loop(0, count * ENTRY_BYTES, ENTRY_BYTES):
            entry = entries + offset
            weights = entry.view(I32).load().splat(lanes).view(I16)
            source = strip + (entry + _PAIR_AT).view(U16).load().to(I64) * width
            target = by_channel + entry[_CHANNEL_AT].to(I64) * width
            for at in range(0, width, lanes):
                product = isa.multiply_pairs((source + at).load(lanes).view(I16), weights)
                (target + at).store((target + at).load(lanes) + product)
        for row in loop(0, width, lanes):
            for channel in loop(0, channels, lanes):
                square = [(by_channel + ((channel + lane) * width + row)).load(lanes) for lane in range(lanes)]
                for lane, vector in enumerate(jit.transpose(square)):
                    (sums + ((first + row + lane) * channels + channel)).store(vector)
