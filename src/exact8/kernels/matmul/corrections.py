"""Makes int16 sums safe for any weights.

Weights that meet in one int16 cannot overflow it, for any unsigned codes, if the positive ones add up to
at most 128 and the negative ones to at least -128: 255 * 128 < 2^15. `Trim` lists, as corrections, what must
come off the weights for that to hold. The packed weights stay whole for the long chains, so a run that needs
the trimmed ones makes a copy, a block at a time.

A correction concerns one channel, so it is applied with rows in the vector lanes, on a transposed copy of
the activations. Corrections are small, so a group of them also meets in int16 under the same bound. The
transposed result is what the dense product starts from.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from exact8 import jit
from exact8.isa import Dot, Isa
from exact8.jit import I8, I16, I32, I64, U8, U16, U32, Pointer, Value, Var, loop, strips, when, while_
from exact8.numerics import Array, ceil_div, round_up
from exact8.runtime import Ref

from ..base import IsaKernel

_SAFE_SUM = 128

# A group: four positions along K as uint16, then their four int8 weights. Unused places are zeros.
_GROUP = 4
_GROUP_BYTES = 3 * _GROUP
_MIN_DEPTH, _MAX_DEPTH = 16, 1 << 16
_MAX_VECTORS = 2

# For each weight, as a byte: the multipliers that pick the even bytes of a vector, and the odd ones.
_MULTIPLIERS = np.arange(256, dtype=np.uint32)[:, None] * np.array([0x00010001, 0x01000100], np.uint32)

# In the unit of `Dot.cost`. The first two are for each vector of rows, as bytes, and each strip of vectors.
_GROUP_COST = (7.0, 6.0)
_CHANNEL_COST = (8.0, 8.0)
_TRANSPOSE_COST = 3.5
# To copy 32 weights, and to take a group off them.
COPY_COST, _TRIM_COST = 1.0, 6.0


class Tables(NamedTuple):
    """`Corrections` in a kernel's record."""

    channels: Ref = Ref()
    groups: Ref = Ref()
    multipliers: Ref = Ref()


class Corrections(NamedTuple):
    channels: Array
    """uint32 [matrix][block][place][2]: a channel's first group, and its number of groups << 8 | itself.

    Within a block, channels are in order of that number, which makes the loop over groups predictable.
    """
    groups: Array

    @property
    def nbytes(self) -> int:
        return self.channels.nbytes + self.groups.nbytes

    def tables(self) -> Tables:
        return Tables(Ref.to(self.channels), Ref.to(self.groups), Ref.to(_MULTIPLIERS))


def estimate_groups(dot: Dot, weights: Array) -> float:
    """About how many groups each channel of int8 weights [channels, K] needs."""
    channels, depth = weights.shape
    magnitudes = np.zeros((channels, 2, round_up(depth, dot.depth)), np.int8)  # The positive weights', and the others'.
    np.maximum(weights, 0, out=magnitudes[:, 0, :depth])
    np.subtract(magnitudes[:, 0, :depth], weights, out=magnitudes[:, 1, :depth])
    # NumPy is slow along short axes, so neighbours are added as the halves of wider integers.
    pairs = magnitudes.reshape(channels, -1).view(np.uint16)
    groups = ((pairs & 0xFF) + (pairs >> 8)).view(np.uint32)
    sums = functools.reduce(np.add, [groups[:, link :: dot.chain] for link in range(dot.chain)]).view(np.uint16)
    excess = np.maximum(sums, _SAFE_SUM) - _SAFE_SUM
    # A group closes when it is full or when the next correction would pass the bound, so it is seldom either.
    by_count, by_size = np.minimum(excess, 1).sum(1, np.uint32) / _GROUP, excess.sum(1, np.uint32) / (1.5 * _SAFE_SUM)
    return float(np.ceil(np.maximum(by_count, by_size) + np.minimum(by_count, by_size) / 8).mean())


def size(groups: float) -> float:
    return groups * _GROUP_BYTES


def cost(isa: Isa, groups_each: float, rows: int, depth: int, channels: int) -> float:
    vectors = ceil_div(rows, _vector_rows(isa))
    counts = vectors, ceil_div(vectors, _MAX_VECTORS)
    each = groups_each * float(np.dot(_GROUP_COST, counts)) + float(np.dot(_CHANNEL_COST, counts))
    return channels * (each + groups_each * _TRIM_COST) + vectors * depth * _TRANSPOSE_COST


def trim(
    isa: Isa, dot: Dot, panels: int, shape: tuple[int, int, int], block_channels: int, max_bytes: int
) -> Corrections | None:
    """What makes the packed weights at this address safe. `shape` is padded. None if it is over `max_bytes`."""
    matrices, depth, columns = shape
    capacity = max_bytes // _GROUP_BYTES if _MIN_DEPTH <= depth <= _MAX_DEPTH else 0
    groups, ends = np.zeros((capacity + 1, _GROUP_BYTES), np.uint8), np.empty(matrices * columns, np.int64)
    jit.function(Trim(isa, dot))(panels, len(ends), depth, ends.ctypes.data, groups.ctypes.data, capacity)
    total = int(ends.max(initial=0))
    if total > min(capacity, np.iinfo(np.uint32).max):
        return None
    counts = np.diff(ends, prepend=0)
    table = np.zeros((matrices, round_up(columns, block_channels), 2), np.uint32)
    table[:, :columns] = np.stack([ends - counts, counts << 8], -1).reshape(matrices, columns, 2)
    table = table.reshape(-1, block_channels, 2)
    table[..., 1] |= np.arange(block_channels, dtype=np.uint32)
    return Corrections(np.take_along_axis(table, np.argsort(table[..., 1:], 1), 1), groups[:total].copy())


@dataclass(frozen=True)
class Trim(IsaKernel):
    """Writes the groups of corrections for packed panels, and where each channel's end.

    `groups` starts as zeros. Those past `capacity` are counted, and all written to that one spare place.
    """

    dot: Dot

    def emit(
        self, packed: Pointer, channels: Value, depth: Value, ends: Pointer, groups: Pointer, capacity: Value
    ) -> None:
        dot, count = self.dot, Var(0)
        for channel in loop(0, channels):
            first = packed.view(I8) + _channel_offset(dot, channel, depth)
            used, positive, negative = Var(_GROUP), Var(0), Var(0)
            for k in loop(0, depth, dot.depth):
                for pair in loop(0, dot.group, 2):
                    for member, excess in self._remove_excess(first + (k * dot.channels + pair)):
                        positive += jit.maximum(excess, 0)
                        negative += jit.maximum(-excess, 0)
                        with when((used == _GROUP) | (jit.maximum(positive, negative) > _SAFE_SUM)):
                            count += 1
                            used.set(0)
                            positive.set(jit.maximum(excess, 0))
                            negative.set(jit.maximum(-excess, 0))
                        group = groups + jit.minimum(count - 1, capacity) * _GROUP_BYTES
                        group.view(U16)[used] = (k + (member >> 1) * dot.group + pair + (member & 1)).to(U16)
                        group[used + 2 * _GROUP] = excess.to(U8)
                        used += 1
            ends.view(I64)[channel] = count

    def _remove_excess(self, first: Pointer) -> Iterator[tuple[Value, Value]]:
        """Loops over what it takes off, largest weight first, as (place among those that meet, amount)."""
        link_bytes = self.dot.group * self.dot.channels
        stored = [first[(member >> 1) * link_bytes + (member & 1)] for member in range(2 * self.dot.chain)]
        weights = [Var((weight ^ -128).to(I64)) for weight in stored]

        def magnitudes(sign: int) -> list[Value]:
            return [jit.maximum(weight * sign, 0) for weight in weights]

        def excess(sign: int) -> Value:
            total: Value = functools.reduce(operator.add, magnitudes(sign))
            return total - _SAFE_SUM

        for sign in (1, -1):
            for _ in while_(lambda: excess(sign) > 0):
                largest = functools.reduce(
                    jit.maximum, [(w << 8) | member for member, w in enumerate(magnitudes(sign))]
                )
                member, amount = largest & 0xFF, jit.minimum(largest >> 8, excess(sign)) * sign
                for index, weight in enumerate(weights):
                    weight.set(jit.select(member == index, weight - amount, weight))
                yield member, amount


def _channel_offset(dot: Dot, channel: Value, depth: Value) -> Value:
    return (channel & -dot.channels) * depth + (channel & dot.channels - 1) * dot.group


def copy_signed(dot: Dot, block: Pointer, columns: Value, depth: Value, out: Pointer) -> None:
    """Copy the panels that hold these columns, less the 128 that they are stored with."""
    size = dot.group * dot.channels
    for offset in loop(0, ((columns + (dot.channels - 1)) & -dot.channels) * depth, size):
        (out + offset).store((block + offset).load(size) ^ -128)


def take_off(dot: Dot, tables: Any, table: Pointer, channels: int, depth: Value, block: Pointer) -> None:
    """Trim a signed copy of one block by its corrections. `table` is its part of `tables.channels`."""
    groups = tables.groups
    for channel, its_groups in _channels(table, channels):
        first = block + _channel_offset(dot, channel, depth)
        for offset in its_groups:
            for member in range(_GROUP):
                k = (groups + offset).view(U16)[member].to(I64)
                weight = first + ((k & -dot.group) * dot.channels + (k & dot.group - 1))
                weight.store(weight.load() - groups.view(I8)[offset + (2 * _GROUP + member)])


def _channels(table: Pointer, channels: int) -> Iterator[tuple[Value, Iterator[Value]]]:
    """Loops over a block's channels, each with a loop over the offsets of its groups."""
    for place in loop(0, channels):
        start, count_and_channel = (table.view(U32)[2 * place + field].to(I64) for field in range(2))
        end = start + (count_and_channel >> 8)
        yield count_and_channel & 0xFF, loop(start * _GROUP_BYTES, end * _GROUP_BYTES, _GROUP_BYTES)


def _vector_rows(isa: Isa) -> int:
    return 4 * isa.lanes


def transposed_bytes(isa: Isa, rows: int, depth: int) -> int:
    return round_up(rows, _vector_rows(isa)) * depth


def work_bytes(isa: Isa, channels: int) -> int:
    return _MAX_VECTORS * _vector_rows(isa) * channels * I32.size


def _row_strips(isa: Isa, rows: Value) -> Iterator[tuple[Value, int]]:
    vector = _vector_rows(isa)
    return strips(0, (rows + (vector - 1)) & -vector, (_MAX_VECTORS * vector, vector))


def transpose_activations(isa: Isa, codes: Pointer, pitch: Value, rows: Value, depth: Value, out: Pointer) -> None:
    """Each strip of rows becomes [depth][rows of the strip].

    Byte p of a vector holds row `p % 4 * lanes + p // 4`, so that the sums come out in order when widened.
    """
    vector = _vector_rows(isa)
    for top in loop(0, rows, vector):
        first = top & (-_MAX_VECTORS * vector)
        width = jit.select(rows - first > vector, _MAX_VECTORS * vector, vector)
        strip = out + (first * depth + (top - first))
        sources = [codes + jit.minimum(top + (p % 4 * isa.lanes + p // 4), rows - 1) * pitch for p in range(vector)]
        for unclipped in loop(0, depth, 16):
            k = jit.minimum(unclipped, depth - 16)
            square = [jit.concatenate([(source + k).load(16) for source in sources[p::16]]) for p in range(16)]
            for index, column in enumerate(jit.transpose(square)):
                (strip + (k + index) * width).store(column)


def apply(
    isa: Isa, tables: Any, table: Pointer, transposed: Pointer, rows: Value, depth: Value,
    work: Pointer, sums: Pointer, channels: int,
) -> None:  # fmt: skip
    """Set `sums` [rows rounded up to a vector][channels] to the products of one block's corrections."""
    lanes, by_channel = isa.lanes, work.view(I32)
    for first, width in _row_strips(isa, rows):
        strip = (transposed + first * depth).opaque()
        for channel, its_groups in _channels(table, channels):
            totals = [Var(jit.constant(I32.x(lanes), 0)) for _ in range(width // lanes)]
            for offset in its_groups:
                for total, products in zip(
                    totals, _apply_group(isa, tables.groups + offset, tables.multipliers, strip, width), strict=True
                ):
                    total += products
            for index, total in enumerate(totals):
                (by_channel + (channel * width + index * lanes)).store(total)
        for row in loop(0, jit.minimum(width, rows - first), lanes):
            for channel in loop(0, channels, lanes):
                square = [(by_channel + ((channel + lane) * width + row)).load(lanes) for lane in range(lanes)]
                for lane, vector in enumerate(jit.transpose(square)):
                    (sums + ((first + row + lane) * channels + channel)).store(vector)


def _apply_group(isa: Isa, group: Pointer, multipliers: Pointer, strip: Pointer, width: int) -> Iterator[Value]:
    """Yields the int32 sums of each vector of rows in the strip."""
    vector = _vector_rows(isa)
    partial: dict[tuple[int, int], Value] = {}
    for member in range(_GROUP):
        row, weight = strip + group.view(U16)[member].to(I64) * width, group[2 * _GROUP + member].to(I64)
        picks = [multipliers.view(I32)[2 * weight + parity].splat(isa.lanes).view(I8) for parity in range(2)]
        for top in range(0, width, vector):
            codes = (row + top).load(vector)
            for parity, pick in enumerate(picks):
                products = isa.multiply_byte_pairs(codes, pick)
                partial[top, parity] = partial[top, parity] + products if member else products
    low_halves = jit.constant(I32.x(isa.lanes), 1).view(I16)
    for top in range(0, width, vector):
        yield from (isa.multiply_pairs(partial[top, parity], low_halves) for parity in range(2))
        yield from (partial[top, parity].view(I32) >> 16 for parity in range(2))
