"""Proves, for the activations at hand, that long sums of byte products fit int16.

Most codes lie close to one value. Less that centre they are small, and by Cauchy and Schwarz a sum of
products is at most the norm of its codes times the norm of its weights. Packing finds the largest norm of
the weights in each chain, and so a limit for the codes. Here, groups of codes are taken out of a block of
rows until every chain is within its limit. These outliers are multiplied apart. If there are too many, a
shorter chain is tried, and after the shortest the block is left to a strategy that takes any codes.

The weights are the unsigned operand, stored plus 128. A chain starts from -128 times the sum of its codes.
It may wrap on the way, since it ends inside int16.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from exact8 import jit
from exact8.isa import Isa
from exact8.jit import BOOL, I8, I16, I32, I64, U8, U16, U64, Pointer, Value, Var, loop, when, while_
from exact8.numerics import round_up
from exact8.runtime import CACHE_LINE, Ref, read

from ..base import IsaKernel

GROUP = 4
"""Codes of one row that are multiplied, or taken out, together. Each pair of them has an int16 of its own."""
SHORTEST_CHAIN = 16
ALLOWANCE_UNIT = 1 << 12
OUTLIER_WORDS = 4
"""An outlier is its row, its position along K, and its even and its odd codes as pairs of int16."""

_EVEN_THEN_ODD = (0, 2, 1, 3)
_SAMPLES = 256 // GROUP
# The centre of wide, one-sided codes moves towards the middle, where fewer pairs pass their limit: by up to
# their mean deviation for the shortest chains, and by a quarter of it for others, whose limits are tighter.
_PULL_SHIFTS = 15, 17
# Outliers may come this much earlier than evenly: a quarter of the allowance, and a few.
_HEAD_START, _FEW = 4, 4


class Level(NamedTuple):
    """One length of chain."""

    length: int
    allowance: int
    """The outliers, in every `ALLOWANCE_UNIT` groups, at which the strategy that takes any codes is as fast."""
    own_allowance: int
    """Of those, the ones that its limits may cause before the next level is as fast."""
    most_deviation: int
    """The mean deviation of the codes, in 1/256, past which it is not worth a try."""
    limits: Ref
    """uint16 [chain][2]: the largest sum of squares for the first pairs of a chain's groups, and the second."""


class CentringLayout(NamedTuple):
    levels: Ref
    level_count: int
    pair_limits: Ref
    """uint16 [K / 2]: the largest sum of two neighbouring codes whose products cannot saturate."""
    depth: int
    codes_at: int
    starts_at: int
    outliers_at: int


class Centred(NamedTuple):
    """What opens the scratch of a centred block. Its rows are in strips of one vector.

    The codes are int8 [strip][group][row][4], and the starts are int16 [strip][chain][row][2].
    """

    length: int
    """Of the chains. Zero if the block was left alone."""
    centre: int
    """As a signed code."""
    outliers: int


def scratch_layout(lanes: int, rows: int, depth: int, allowance: int) -> tuple[int, int, int, int]:
    """Where the codes, the starts and the outliers begin, and the end."""
    codes = round_up(rows, lanes) * round_up(depth, GROUP * lanes)
    # Each of the two passes may run past its allowance by a few, and by what it takes out before it looks again.
    outliers = codes // GROUP * allowance // ALLOWANCE_UNIT + 2 * (_FEW + lanes * lanes)
    starts_at = CACHE_LINE + codes
    outliers_at = starts_at + codes * GROUP // SHORTEST_CHAIN
    return CACHE_LINE, starts_at, outliers_at, outliers_at + outliers * OUTLIER_WORDS * I32.size


def row_bytes(lanes: int, depth: Value) -> Value:
    return (depth + (GROUP * lanes - 1)) & -(GROUP * lanes)


def strip_starts(codes_offset: Value) -> Value:
    """The offset of a strip's starts, from that of its codes."""
    return codes_offset >> _log2(SHORTEST_CHAIN // GROUP)


@dataclass(frozen=True)
class Centre(IsaKernel):
    """Fills `scratch` with a centred block."""

    def emit(
        self, arguments: Pointer, buffers: Pointer, source: Pointer, pitch: Value, rows: Value, to_signed: Value,
        scratch: Pointer,
    ) -> None:  # fmt: skip
        """Each row can be read to the end of its last group. XOR with `to_signed` makes its codes int8."""
        plan = read(CentringLayout, arguments, buffers)
        block = _Block(self.isa, plan, source, pitch, rows, to_signed.to(U8), scratch)
        (mean, deviation), level, length = block.sample(), Var(0), Var(0)
        for each in loop(0, plan.level_count):
            level += (deviation > read(Level, plan.levels, buffers, each).most_deviation).to(I64)
        with when(level < plan.level_count):
            first = read(Level, plan.levels, buffers, level)
            pull = mean * deviation >> jit.select(first.length == SHORTEST_CHAIN, *_PULL_SHIFTS)
            is_symmetric = abs(mean) * 4 < deviation  # A centre of 0 lets the code 127 stay.
            block.centre.set(jit.select(is_symmetric, 0, mean - pull + 128 >> 8).to(I8))
            is_kept = block.transpose(first.allowance)
            level.set(jit.select(is_kept, level, plan.level_count))
        for _ in while_(lambda: (length == 0) & (level < plan.level_count)):
            tried = read(Level, plan.levels, buffers, level)
            length.set(jit.select(block.bound_chains(tried), tried.length, 0))
            level += 1
        for index, field in enumerate((length, block.centre.to(I64), block.outliers)):
            scratch.view(I64)[index] = field


class _Block:
    """Emits the passes over one block of rows. Rows past its end repeat the last one."""

    def __init__(
        self, isa: Isa, plan: Any, source: Pointer, pitch: Value, rows: Value, to_signed: Value, scratch: Pointer
    ) -> None:
        assert isa.lanes == 8, "masks of a strip's rows are bytes"
        self.isa, self.lanes, self.plan, self.scratch = isa, isa.lanes, plan, scratch
        self.source, self.pitch, self.rows, self.to_signed = source, pitch, rows, to_signed
        self.groups = rows * plan.depth // GROUP
        self.centre, self.outliers = Var(jit.constant(I8, 0)), Var(0)

    def _signed_group(self, row: Value, k: Value) -> Value:
        return ((self.source + (row * self.pitch + k)).load(GROUP) ^ self.to_signed).view(I8)

    def sample(self) -> tuple[Value, Value]:
        """The mean of a sample and its mean deviation, in 1/256. They affect only speed."""
        samples, groups, count = jit.stack(I8, _SAMPLES * GROUP), self.plan.depth // GROUP, _SAMPLES * GROUP
        for index in loop(0, _SAMPLES):
            group = (index * 0x9E37 & 0xFFFF) * groups >> 16  # Steps of the golden ratio.
            (samples + index * GROUP).store(self._signed_group(index * self.rows >> _log2(_SAMPLES), group * GROUP))

        def total(term: Callable[[Value], Value]) -> Value:
            sums = Var(jit.constant(I16.x(2 * self.lanes), 0))
            for index in loop(0, count, 2 * self.lanes):
                sums += term((samples + index).load(2 * self.lanes).to(I16))
            return jit.fold(sums.to(I32), operator.add).to(I64)

        mean = total(lambda codes: codes)
        return mean, total(lambda codes: abs(codes - (mean + count // 2 >> _log2(count)).to(I16)))

    def _strips(self, is_open: Var) -> Iterator[tuple[Value, Value]]:
        """Yields each strip's first row and its offset among the codes."""
        top = Var(0)
        for _ in while_(lambda: is_open & (top < self.rows)):
            yield top.get(), top * row_bytes(self.lanes, self.plan.depth)
            top += self.lanes

    def _pace(self, allowance: Value, own_allowance: Value) -> Callable[[Value], Value]:
        """Says whether the outliers that are new from now on keep pace with the allowances, up to a strip."""
        before = self.outliers.get()
        budget = jit.minimum(
            self.groups * own_allowance // ALLOWANCE_UNIT, self.groups * allowance // ALLOWANCE_UNIT - before
        )

        def is_kept(top: Value) -> Value:
            progress = jit.minimum(top + self.lanes + self.rows // _HEAD_START, self.rows)
            return (self.outliers - before - _FEW) * self.rows <= budget * progress

        return is_kept

    def _take_out(self, top: Value, lane: Value, k: Value, strip: Pointer) -> None:
        (strip + k * self.lanes).view(I32)[lane] = 0
        with when(top + lane < self.rows):
            has_code = jit.constant(I64.x(GROUP), range(GROUP)) < self.plan.depth - k
            codes = jit.select(has_code, self._signed_group(top + lane, k).to(I16) - self.centre.to(I16), 0)
            outlier = self._outlier(self.outliers)
            outlier[0], outlier[1] = (top + lane).to(I32), k.to(I32)
            (outlier + 2).view(I16).store(jit.shuffle(codes, codes, _EVEN_THEN_ODD))
            self.outliers += 1

    def _put_back(self, first: Value) -> None:
        """Undo the outliers from this one on, whose codes fit a byte."""
        for index in loop(first, self.outliers.get()):
            outlier = self._outlier(index)
            row, k, codes = outlier[0].to(I64), outlier[1].to(I64), (outlier + 2).view(I16).load(GROUP).to(I8)
            strip = self.scratch + (self.plan.codes_at + (row & -self.lanes) * row_bytes(self.lanes, self.plan.depth))
            group = strip + (k * self.lanes + row % self.lanes * GROUP)
            group.view(I8).store(jit.shuffle(codes, codes, _EVEN_THEN_ODD))
        self.outliers.set(first)

    def _outlier(self, index: Value) -> Pointer:
        outliers: Pointer = self.scratch + self.plan.outliers_at
        return outliers.view(I32) + index * OUTLIER_WORDS

    def transpose(self, allowance: Value) -> Value:
        """Write the centred codes, less the groups that could saturate a pair. False if those are too many."""
        lanes, depth, is_open = self.lanes, self.plan.depth, Var(jit.constant(BOOL, 1))
        width, is_kept = GROUP * lanes, self._pace(allowance, allowance)
        # Centring saturates at -128, and at 127 from a centre below 0.
        code_limit = jit.select(self.centre < 0, jit.constant(U8, 126), 127).splat(width)

        def excess(magnitudes: Sequence[Value], pair_limits: Value) -> Value:
            codes, pairs = map(jit.subtract_saturating, magnitudes, (code_limit, pair_limits))
            return codes.view(I32) | pairs.view(I32)

        for top, offset in self._strips(is_open):
            strip, k = self.scratch + (self.plan.codes_at + offset), Var(0)
            rows = [self.source + jit.minimum(top + lane, self.rows - 1) * self.pitch for lane in range(lanes)]
            for _ in while_(lambda: is_open & (k < depth)):
                left = jit.minimum(depth - k, width)
                has_code = jit.constant(I8.x(width), range(width)) < left.to(I8)
                has_group = jit.constant(I32.x(lanes), range(0, width, GROUP)) < left.to(I32)
                loaded = [(row + k).view(I32).load_where(has_group).view(U8) for row in rows]
                signed = [(codes ^ self.to_signed).view(I8) for codes in loaded]
                centred = [jit.select(has_code, jit.subtract_saturating(x, self.centre), 0) for x in signed]
                largest = [functools.reduce(jit.maximum, x) for x in zip(*map(self._magnitudes, centred), strict=True)]
                square, limits = strip + k * lanes, self.plan.pair_limits + k
                for group, vector in enumerate(jit.transpose([x.view(I32) for x in centred])):
                    (square + group * width).view(I32).store(vector)
                with when((excess(largest, limits.view(U16).load(2 * lanes)) != 0).view(U8) != 0):
                    offenders = []
                    for group in range(lanes):
                        stored = self._magnitudes((square + group * width).view(I8).load(width))
                        offenders.append((excess(stored, limits.view(I32)[group].splat(lanes).view(U16)) != 0).view(U8))
                    for place in _set_bits(jit.concatenate(offenders).view(U64)):
                        self._take_out(top, place % lanes, k + place // lanes * GROUP, strip)
                    is_open.set(is_kept(top))
                k += width
        return is_open.get()

    def _pair_sums(self, codes: Value) -> Value:
        return self.isa.multiply_byte_pairs(jit.constant(U8.x(codes.type.lanes), 1), codes)

    def _magnitudes(self, codes: Value) -> tuple[Value, Value]:
        """Of the codes, and of the sums of their pairs. Codes of opposite signs cannot saturate."""
        return abs(codes).view(U8), abs(self._pair_sums(codes)).view(U16)

    def _pair_squares(self, codes: Value) -> Value:
        return self.isa.multiply_byte_pairs(abs(codes).view(U8), abs(codes)).view(U16)

    def bound_chains(self, level: Any) -> Value:
        """Bring each chain within its limit, and write its start. False if that takes too many outliers."""
        lanes, depth, is_open = self.lanes, self.plan.depth, Var(jit.constant(BOOL, 1))
        before, is_kept = self.outliers.get(), self._pace(level.allowance, level.own_allowance)
        for top, offset in self._strips(is_open):
            strip = self.scratch + (self.plan.codes_at + offset)
            starts, chain = (self.scratch + (self.plan.starts_at + strip_starts(offset))).view(I16), Var(0)
            for _ in while_(lambda: is_open & (chain * level.length < depth)):
                first = chain * level.length
                end = jit.minimum(first + level.length, depth)
                squares, sums = Var(jit.constant(U16.x(2 * lanes), 0)), Var(jit.constant(I16.x(2 * lanes), 0))
                for k in loop(first, end, GROUP):
                    codes = (strip + k * lanes).view(I8).load(GROUP * lanes)
                    squares.set(jit.add_saturating(squares, self._pair_squares(codes)))
                    sums += self._pair_sums(codes)
                (starts + chain * (2 * lanes)).store(sums * -128)
                excess = jit.subtract_saturating(squares, level.limits.view(I32)[chain].splat(lanes).view(U16))
                offenders = (excess.view(I32) != 0).view(U8)
                with when(offenders != 0):
                    largest = self._largest_groups(strip, first, end, excess != 0)
                    for lane in _set_bits(offenders.to(U64)):
                        self._take_out(top, lane, first + largest[lane].to(I64), strip)
                    is_open.set(is_kept(top))
                chain += (offenders == 0).to(I64)
        with when(~is_open):
            self._put_back(before)
        return is_open.get()

    def _largest_groups(self, strip: Pointer, first: Value, end: Value, offends: Value) -> Pointer:
        """For each row, where in the chain the squares of the offending pairs are largest. A chain is at most 256."""
        lanes, best = self.lanes, Var(jit.constant(I32.x(self.lanes), 0))
        factors = jit.select(offends, jit.constant(I16.x(2 * lanes), 256), 0)
        for k in loop(first, end, GROUP):
            squares = self._pair_squares((strip + k * lanes).view(I8).load(GROUP * lanes))
            best.set(jit.maximum(self.isa.multiply_pairs(squares.view(I16), factors) | (k - first).to(I32), best))
        places = jit.stack(I32, lanes)
        places.store(best & 0xFF)
        return places


def _log2(power: int) -> int:
    return power.bit_length() - 1


def _set_bits(mask: Value) -> Iterator[Value]:
    rest = Var(mask)
    for _ in while_(lambda: rest != 0):
        yield jit.intrinsic("cttz.i64", U64, rest.get(), jit.constant(BOOL, 1)).to(I64)
        rest.set(rest & (rest - 1))
