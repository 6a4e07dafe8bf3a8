"""Multiplies centred activations in long int16 chains: one multiply and one add for 32 products.

`centring` holds the proof. This module finds the limits that it needs from the weights, and runs the chains.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from exact8 import jit
from exact8.isa import Dot, Isa
from exact8.jit import I8, I16, I32, I64, U16, Pointer, Type, Value, Var, loop, repeat, strips, when
from exact8.numerics import Array, Shape, ceil_div, round_up
from exact8.runtime import CACHE_LINE, Ref, read

from ..base import IsaKernel
from . import centring
from .centring import ALLOWANCE_UNIT, GROUP, OUTLIER_WORDS, SHORTEST_CHAIN, Centre, Centred, CentringLayout, Level

LENGTHS = (128, 64, 32, SHORTEST_CHAIN)
_TILE_HEIGHTS, _VECTORS = (4, 2, 1), 2
# Groups to a turn of the inner loop. For the shortest chains a turn is a chain, which pays from this depth on.
_STEPS, _LEAST_SHORT_DEPTH = 2, 48
# Sums of squares saturate at 65535.
_MAX_LIMIT = 65534

# In the unit of `Dot.cost`. For 32 products: a step, the end of a chain, and an outlier.
_STEP_COST, _END_COST, _OUTLIER_COST = 0.65, 0.8, 2.2
TYPICAL_COST = 0.75
"""Of chains of a middling length with a few outliers, for rules that cannot see the activations."""
# For one group of one row: to centre it, and to take it out.
_CENTRE_COST, _TAKE_OUT_COST = 1.0, 30
# A level is not tried on codes whose mean deviation is this part of the most that their root mean square may be,
# or so large that many pairs could saturate.
_MOST_OF_LIMIT, _MOST_DEVIATION = 0.6, 40
# The next level would have some outliers too.
_NEXT_LEVEL_PENALTY = 1.3


class Chains(NamedTuple):
    """The levels that are worth trying for some weights, longest first."""

    levels: Ref
    level_count: int
    allowance: int
    """The largest of the levels'."""
    pair_limits: Ref


def centring_cost(isa: Isa, rows: int, columns: int) -> float:
    """Spread over the products, as `Dot.cost`."""
    return _CENTRE_COST * max(1, isa.lanes / rows) * isa.lanes / round_up(columns, _VECTORS * isa.lanes)


def plan_chains(isa: Isa, panels: Array, shape: Shape, depth: int, rows: int, rival_cost: float) -> Chains | None:
    """For packed weights, whose `shape` is padded. None if no chain can beat the rival."""
    vectors = shape[2] / isa.lanes
    centre_cost = centring_cost(isa, rows, shape[2])
    lengths = [length for length in LENGTHS if length < 2 * depth or length == SHORTEST_CHAIN]
    costs = {length: _STEP_COST + _END_COST * ceil_div(depth, length) * GROUP / max(depth, 1) for length in lengths}
    costs = {length: cost for length, cost in costs.items() if cost + centre_cost < rival_cost}
    if not costs or depth < 2 * GROUP:
        return None

    def allowance(gain: float) -> int:
        return int(ALLOWANCE_UNIT * min(gain / (_OUTLIER_COST + _TAKE_OUT_COST / vectors), 0.25))

    levels = []
    for (length, cost), next_cost in zip(costs.items(), [*list(costs.values())[1:], rival_cost], strict=True):
        limits = _chain_limits(isa, panels, shape, length)
        deviation = min(
            _MOST_OF_LIMIT * math.sqrt(statistics.median(limits.ravel().tolist()) * 2 / min(length, depth)),
            _MOST_DEVIATION,
        )
        allowances = allowance(rival_cost - centre_cost - cost), allowance(_NEXT_LEVEL_PENALTY * (next_cost - cost))
        levels.append(Level(length, *allowances, int(256 * deviation), Ref.to(limits)))
    most = max(level.allowance for level in levels)
    return Chains(Ref.record(levels), len(levels), most, Ref.to(_pair_limits(isa, panels, shape)))


def _pair_limits(isa: Isa, panels: Array, shape: Shape) -> Array:
    depth, channels = shape[1], _VECTORS * isa.lanes
    largest = panels[: math.prod(shape)].reshape(-1, depth * channels).max(0, initial=1)
    by_channel = np.ascontiguousarray(np.maximum(largest[::2], largest[1::2]).reshape(-1, channels, 2).swapaxes(0, 1))
    limits = np.zeros(depth // 2 + GROUP * isa.lanes, np.uint16)
    limits[: depth // 2] = I16.limits[1] // by_channel.max(0).ravel().astype(np.uint16)
    return limits


def _chain_limits(isa: Isa, panels: Array, shape: Shape, length: int) -> Array:
    matrices, depth, columns = shape
    squares = np.ones((ceil_div(depth, length), isa.lanes), np.int32)
    count = matrices * columns // (_VECTORS * isa.lanes)
    jit.function(LargestSquares(isa))(panels.ctypes.data, count, depth, length, squares.ctypes.data)
    largest = squares.reshape(len(squares), -1, 2).max(1)
    return np.asarray(np.minimum(I16.limits[1] ** 2 // largest, _MAX_LIMIT), np.uint16)


@dataclass(frozen=True)
class LargestSquares(IsaKernel):
    """Raises int32 [chain][lanes] to the sums of squares of the weights that meet in an int16.

    Even lanes are for the first pairs of the groups, and odd lanes for the second.
    """

    def emit(self, packed: Pointer, panels: Value, depth: Value, length: Value, out: Pointer) -> None:
        lanes, channels = self.isa.lanes, _VECTORS * self.isa.lanes
        for panel in loop(0, panels):
            for first in loop(0, depth, length):
                totals = [Var(jit.constant(I32.x(lanes), 0)) for _ in range(2 * _VECTORS)]
                for k in loop(first, jit.minimum(first + length, depth), GROUP):
                    for index, total in enumerate(totals):
                        stored = (packed + ((panel * depth + k) * channels + index * 2 * lanes)).load(2 * lanes)
                        weights = stored.to(I16) - 128
                        total += self.isa.multiply_pairs(weights, weights)
                largest = out.view(I32) + first // length * lanes
                for total in totals:
                    largest.store(jit.maximum(largest.load(lanes), total))


class _Arguments(NamedTuple):
    plan: CentringLayout
    padded_depth: int
    code_offset: int
    """What the rival's codes are above the signed ones."""
    column_sums: Ref
    negative_sums: Ref
    adds_negative_sums: int


class ChainRunner(NamedTuple):
    """The two kernels with their arguments. The matmul's record embeds it."""

    is_present: int = False
    centre: Ref = Ref()
    multiply: Ref = Ref()
    arguments: Ref = Ref()


def chain_runner(isa: Isa, chains: Chains, rival: Dot, depth: int, sums: Array, rows: int) -> tuple[ChainRunner, int]:
    """For blocks of up to this many rows, with the bytes of scratch that it needs.

    `sums` is as in `PackedWeights`. The results are those that the `rival` gives, so one output stage serves both.
    """
    *offsets, end = centring.scratch_layout(isa.lanes, rows, depth, chains.allowance)
    arguments = _Arguments(
        CentringLayout(chains.levels, chains.level_count, chains.pair_limits, depth, *offsets),
        round_up(depth, rival.depth),
        rival.activations.limits[0] + 128, Ref.to(sums[0]), Ref.to(sums[1]), rival.adds_negative_weights,
    )  # fmt: skip
    return ChainRunner(True, Ref.code(Centre(isa)), Ref.code(MultiplyChains(isa)), Ref.record(arguments)), end


@dataclass(frozen=True)
class MultiplyChains(IsaKernel):
    """Sets `sums` [rows][4 vectors] to the centred block in `scratch` times one or two panels."""

    def emit(
        self, arguments: Pointer, buffers: Pointer, scratch: Pointer, rows: Value, block: Pointer, columns: Value,
        first_column: Value, out: Pointer,
    ) -> None:  # fmt: skip
        """`first_column` counts through all the matrices, each padded to whole panels."""
        args, centred = read(_Arguments, arguments, buffers), read(Centred, scratch, buffers)
        channels, width = _VECTORS * self.isa.lanes, 4 * self.isa.lanes
        # What the centre adds, as a tile of sums for the first chain of each row to build on.
        base = jit.stack(I32, _TILE_HEIGHTS[0] * width)
        for channel in loop(0, columns, channels):
            whole, negative = (
                (each.view(I32) + (first_column + channel)).load(channels)
                for each in (args.column_sums, args.negative_sums)
            )
            added = whole * (centred.centre + args.code_offset).to(I32) + (negative & -args.adds_negative_sums.to(I32))
            for row in range(_TILE_HEIGHTS[0]):
                (base + row * width).store(added)
            panel, sums = block + channel * args.padded_depth, out.view(I32) + channel
            is_short = (centred.length == SHORTEST_CHAIN) & (args.plan.depth >= _LEAST_SHORT_DEPTH)
            with when(is_short):
                self._multiply_short(args.plan, scratch, rows, panel, base, sums)
            with when(~is_short):
                self._multiply_long(args.plan, scratch, centred.length, rows, panel, base, sums)
            self._add_outliers((scratch + args.plan.outliers_at).view(I32), centred.outliers, panel, sums)

    def _tiles(
        self, plan: Any, scratch: Pointer, rows: Value, heights: tuple[int, ...]
    ) -> Iterator[tuple[Value, int, Pointer, Pointer]]:
        """Loops over tiles of rows, with the first row, the height, and where the codes and the starts begin."""
        lanes, row_bytes = self.isa.lanes, centring.row_bytes(self.isa.lanes, plan.depth)
        for top, height in strips(0, rows, heights):
            strip, lane = (top & -lanes) * row_bytes, (top & lanes - 1) * GROUP
            codes, starts = plan.codes_at + strip, plan.starts_at + centring.strip_starts(strip)
            yield top, height, (scratch + (codes + lane)).opaque(), (scratch + (starts + lane)).opaque()

    def _broadcast(self, strip: Pointer, row: int, element: Type) -> Value:
        return strip.view(I32)[row].splat(self.isa.lanes).view(element)

    def _widen(self, chain: Value) -> Value:
        return self.isa.multiply_pairs(chain, jit.constant(chain.type, 1))

    def _multiply_long(
        self, plan: Any, scratch: Pointer, length: Value, rows: Value, panel: Pointer, base: Pointer, sums: Pointer
    ) -> None:
        """The registers hold a tile of chains, and each is added to its sum in memory when it ends."""
        lanes, channels, width = self.isa.lanes, _VECTORS * self.isa.lanes, 4 * self.isa.lanes
        fetch = _fetcher(panel + plan.depth * channels, _STEPS * GROUP * channels, rows // _TILE_HEIGHTS[0])
        for top, height, codes, starts in self._tiles(plan, scratch, rows, _TILE_HEIGHTS):
            tile, start = (sums + top * width).opaque(), Var(0)
            for first in repeat(0, plan.depth, length):
                row_starts = [self._broadcast(starts + start, row, I16) for row in range(height)]
                chains = [[Var(value) for _ in range(_VECTORS)] for value in row_starts]
                for turn in repeat(first, jit.minimum(first + length, plan.depth), _STEPS * GROUP):
                    if height == _TILE_HEIGHTS[0]:  # With fewer rows, the hardware's own prefetch does better alone.
                        fetch()
                    for k in (turn + step * GROUP for step in range(_STEPS)):
                        weights = (panel + k * channels).load(GROUP * channels).split(GROUP * lanes)
                        for row, row_chains in enumerate(chains):
                            group = self._broadcast(codes + k * lanes, row, I8)
                            for chain, weight in zip(row_chains, weights, strict=True):
                                chain += self.isa.multiply_byte_pairs(weight, group)
                so_far = tile.unless(first == 0, base).opaque()
                for row, row_chains in enumerate(chains):
                    for vector, chain in enumerate(row_chains):
                        at = row * width + vector * lanes
                        (tile + at).store((so_far + at).load(lanes) + self._widen(chain.get()))
                start += GROUP * lanes

    def _multiply_short(
        self, plan: Any, scratch: Pointer, rows: Value, panel: Pointer, base: Pointer, sums: Pointer
    ) -> None:
        """The registers hold one vector's weights for a whole chain, and a strip's sums."""
        lanes, channels, width = self.isa.lanes, _VECTORS * self.isa.lanes, 4 * self.isa.lanes
        fetch = _fetcher(panel + plan.depth * channels, SHORTEST_CHAIN * lanes, rows // lanes)
        for top, height, codes, starts in self._tiles(plan, scratch, rows, (lanes, *_TILE_HEIGHTS)):
            for channel in repeat(0, channels, lanes):
                totals, start = [Var((base + channel).load(lanes)) for _ in range(height)], Var(0)
                for first in repeat(0, plan.depth, SHORTEST_CHAIN):
                    if height == lanes:
                        fetch()
                    steps = [first + k for k in range(0, SHORTEST_CHAIN, GROUP)]
                    weights = [(panel + (k * channels + channel * GROUP)).load(GROUP * lanes) for k in steps]
                    for row, total in enumerate(totals):
                        chain = self._broadcast(starts + start, row, I16)
                        for k, weight in zip(steps, weights, strict=True):
                            chain += self.isa.multiply_byte_pairs(weight, self._broadcast(codes + k * lanes, row, I8))
                        total += self._widen(chain)
                    start += GROUP * lanes
                for row, total in enumerate(totals):
                    (sums + ((top + row) * width + channel)).store(total)

    def _add_outliers(self, outliers: Pointer, count: Value, panel: Pointer, sums: Pointer) -> None:
        isa, lanes = self.isa, self.isa.lanes
        for index in loop(0, count * OUTLIER_WORDS, OUTLIER_WORDS):
            row, k, *pairs = (outliers[index + word] for word in range(OUTLIER_WORDS))
            even, odd = (pair.splat(lanes).view(I16) for pair in pairs)
            for vector in range(_VECTORS):
                stored = (panel + (k.to(I64) * (_VECTORS * lanes) + vector * GROUP * lanes)).load(GROUP * lanes)
                weights = (stored ^ 0x80).view(U16)
                total = sums + (row.to(I64) * (4 * lanes) + vector * lanes)
                products = isa.multiply_pairs((weights << 8).view(I16) >> 8, even)
                total.store(total.load(lanes) + (products + isa.multiply_pairs(weights.view(I16) >> 8, odd)))


def _fetcher(ahead: Pointer, turn_bytes: int, passes: Value) -> Callable[[], None]:
    """The next panel comes from far memory, so each turn of each pass along this one fetches its share."""
    passes, fetched = jit.maximum(passes, 1), Var(0)
    share = jit.minimum((passes + turn_bytes) // passes, CACHE_LINE)

    def fetch() -> None:
        (ahead + fetched).prefetch()
        fetched.set(fetched + share)

    return fetch
