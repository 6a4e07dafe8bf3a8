"""The two ways to multiply float32 rows by block-quantized weights.

Channels lie in the lanes, and each sum goes along K in order. So a result depends on its own row alone, and on no tile.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from exact8 import jit
from exact8.isa import Dot, Isa
from exact8.jit import F32, I8, I32, U32, Pointer, Value, Var, loop, repeat, when
from exact8.numerics import Shape, ceil_div, round_up
from exact8.runtime import CACHE_LINE, Ref, read

from ..formula.elementwise import OutputStage
from ..matmul.multipliers.base import (
    ColumnBlock,
    Multiplier,
    MultiplierPlan,
    PackedWeights,
    RowBlock,
    RowBlocking,
    RowSupply,
)
from ..matmul.tiles import Fetch, multiply_panel
from .activations import QuantizedRow, quantize_blocks, working_bytes
from .layout import GROUP, BlockLayout, BlockPanels

# A single pass over the weights is bound by memory, and asks for them this far ahead.
_STREAM_BYTES = 4096
_SLICE_DEPTH = 64


@dataclass(frozen=True)
class BlockMultiplier(Multiplier):
    """The nest hands it float32 rows where they lie, and gets float32 sums back."""

    isa: Isa
    layout: BlockLayout

    @property
    def dot(self) -> Dot:  # type: ignore[override]
        return self.isa.float_dot

    @property
    def block_channels(self) -> int:
        return max(self.layout.channels, 4 * self.isa.lanes)

    def padded_columns(self, columns: int) -> int:
        return round_up(columns, self.layout.channels)

    def panel_bytes(self, shape: Shape) -> int:
        (_, depth, columns), layout = shape, self.layout
        return ceil_div(columns, layout.channels) * ceil_div(depth, layout.block) * layout.block_bytes

    def panels_at(self, panels: Pointer, in_stack: Value, padded_depth: Value) -> Pointer:
        return panels + in_stack // self.layout.channels * self._blocks(padded_depth) * self.layout.block_bytes

    def multiply(self, plan: Any, rows: RowBlock, columns: ColumnBlock, sums: Pointer) -> None:
        for channel in loop(0, columns.number, self.layout.channels):
            self.multiply_panel(plan, rows, self.panels_at(columns.panels, channel, rows.depth), sums + channel)

    @abstractmethod
    def multiply_panel(self, plan: Any, rows: RowBlock, panel: Pointer, sums: Pointer) -> None: ...

    def _blocks(self, depth: Value) -> Value:
        return (depth + (self.layout.block - 1)) // self.layout.block

    def _fetch(self, panel: Pointer, depth: Value, passes: Value) -> Fetch:
        """One that advances by a group."""
        layout = self.layout
        distance = jit.select(passes == 1, _STREAM_BYTES, self._blocks(depth) * layout.block_bytes)
        return Fetch(panel + distance, ceil_div(layout.block_bytes * GROUP, layout.block), passes, 1)

    def _clear(self, sums: Pointer, rows: Value) -> None:
        for row in repeat(0, rows):
            (sums + row * self.block_channels).store(jit.constant(F32.x(self.layout.channels), 0))


class _IntegerPlan(NamedTuple):
    working_at: int
    rows_at: int
    row: QuantizedRow


@dataclass(frozen=True)
class IntegerBlocks(BlockMultiplier):
    """Quantizes each row in the weights' blocks, whose size is a power of two from 16.

    A block's sum is exact in int32, and joins the total as `fma(sum, row's scale * channel's scale, total)`.
    """

    def describe(self, weights: PackedWeights) -> str:
        return f"{self.layout.bits}-bit blocks of {self.layout.block}, exact sums"

    def row_blocking(self, weights: PackedWeights) -> RowBlocking:
        return RowBlocking(1, self.isa.block_dot(self.layout.bits).rows, 132)

    def plan(
        self, weights: PackedWeights, rows: RowSupply, output: OutputStage | None, scratch_start: int
    ) -> MultiplierPlan:
        row = QuantizedRow.of(self.isa, weights.depth, self.layout.block)
        rows_at = scratch_start + round_up(working_bytes(self.isa, self.layout.block), CACHE_LINE)
        return MultiplierPlan(_IntegerPlan(scratch_start, rows_at, row), rows_at + rows.block_rows * row.pitch)

    def read_plan(self, record: Pointer, buffers: Pointer) -> Any:
        return read(_IntegerPlan, record, buffers)

    def prepare_rows(self, plan: Any, rows: RowBlock) -> None:
        layout, offset = self.layout, self.isa.block_dot(self.layout.bits).weight_offset
        with when(rows.needs_copy):
            rows.copy()
        for row in repeat(0, rows.number):
            out = rows.scratch + (plan.rows_at + row * plan.row.pitch)
            quantize_blocks(
                self.isa, (rows.codes + row * rows.pitch).view(F32), rows.depth, layout.block, out.view(I8),
                (out + plan.row.scales_at).view(F32), (out + plan.row.sums_at).view(I32),
                1 if layout.zero_points else offset - layout.middle, rows.scratch + plan.working_at,
            )  # fmt: skip

    def multiply_panel(self, plan: Any, rows: RowBlock, panel: Pointer, sums: Pointer) -> None:
        tallest = self.isa.block_dot(self.layout.bits).rows
        jit.align_spills()
        passes = (rows.number + (tallest - 1)) // tallest
        fetch, first = self._fetch(panel, rows.depth, passes), Var(0)
        for done in repeat(0, passes):
            height = (rows.number - first) // (passes - done)  # Even tiles, since the shortest are the slowest.
            totals = sums + first * self.block_channels
            self._clear(totals, height)
            for each in range(tallest, 0, -1):
                with when(height == each):
                    starts = [rows.scratch + (plan.rows_at + (first + row) * plan.row.pitch) for row in range(each)]
                    self._multiply_tile(plan.row, [x.opaque() for x in starts], panel, rows.depth, totals, fetch)
            first += height

    def _multiply_tile(
        self, places: Any, rows: list[Pointer], panel: Pointer, depth: Value, totals: Pointer, fetch: Fetch
    ) -> None:
        """The totals stay in memory, which leaves the registers to the integer sums."""
        isa, layout, lanes = self.isa, self.layout, self.isa.lanes
        offset, channels = isa.block_dot(layout.bits).weight_offset, range(0, layout.channels, lanes)
        for index in loop(0, self._blocks(depth)):
            block = panel + index * layout.block_bytes
            row_sums = [(row + places.sums_at).view(I32)[index] for row in rows]
            factors = [self._sum_factor(block, channel, offset) for channel in channels]
            tile = [[Var((row_sum * factor).splat(lanes)) for factor in factors] for row_sum in row_sums]
            self._add_block(tile, [row + index * layout.block for row in rows], block, fetch)
            scales = [layout.load_scales(block, channel, lanes) for channel in channels]
            for number, (row, exact_sums) in enumerate(zip(rows, tile, strict=True)):
                row_scale = (row + places.scales_at).view(F32)[index]
                for channel, scale, exact in zip(channels, scales, exact_sums, strict=True):
                    steps, total = exact.to(F32), totals + (number * self.block_channels + channel)
                    if layout.zero_points == F32:
                        row_sum = (row + places.sums_at).view(I32)[index].to(F32)
                        steps = isa.fma(-row_sum, layout.load_zero_points(block, channel, lanes), steps)
                    total.store(isa.fma(steps, scale * row_scale, total.load(lanes)))

    def _sum_factor(self, block: Pointer, channel: int, offset: int) -> Value | int:
        """Times what is stored as a row's sum, it gives where the block's sum starts."""
        if self.layout.zero_points is None:
            return 1
        if self.layout.zero_points == F32:
            return offset
        return offset - self.layout.load_zero_points(block, channel, self.isa.lanes)

    def _add_block(self, tile: list[list[Var]], rows: list[Pointer], block: Pointer, fetch: Fetch) -> None:
        layout, dot = self.layout, self.isa.block_dot(self.layout.bits)
        span, unrolled = min(layout.block, dot.SPAN) // GROUP, 4 if len(rows) <= 2 else 2
        groups = layout.block // GROUP
        for first in repeat(0, groups, span) if groups > span else [0]:
            running = [[Var(dot.begin(sums.get())) for sums in line] for line in tile]
            for start in repeat(first, first + span, unrolled):
                for group in (start + step for step in range(unrolled)):
                    fetch.advance()
                    weights = [dot.weights(codes) for codes in layout.load_codes(block + group * layout.group_bytes)]
                    for row, line in zip(rows, running, strict=True):
                        activations = row.view(I32)[group].splat(self.isa.lanes)
                        for each, weight in zip(line, weights, strict=True):
                            each.set(dot.multiply_add(each.get(), activations, weight))
            for line, ends in zip(tile, running, strict=True):
                for sums, end in zip(line, ends, strict=True):
                    sums.set(dot.end(sums.get(), end.get()))


class _FloatPlan(NamedTuple):
    slice_at: int


@dataclass(frozen=True)
class FloatBlocks(BlockMultiplier):
    """Dequantizes the weights as it goes. The bits are those of a float32 matmul by the dequantized matrix."""

    def describe(self, weights: PackedWeights) -> str:
        return f"{self.layout.bits}-bit blocks of {self.layout.block}, {self.dot}"

    def row_blocking(self, weights: PackedWeights) -> RowBlocking:
        """A slice of the weights is dequantized once for each block of rows, and reads only its part of them."""
        return RowBlocking(1, self.dot.rows)

    def plan(
        self, weights: PackedWeights, rows: RowSupply, output: OutputStage | None, scratch_start: int
    ) -> MultiplierPlan:
        return MultiplierPlan(_FloatPlan(scratch_start), scratch_start + _SLICE_DEPTH * self.layout.channels * F32.size)

    def read_plan(self, record: Pointer, buffers: Pointer) -> Any:
        return read(_FloatPlan, record, buffers)

    def prepare_rows(self, plan: Any, rows: RowBlock) -> None:
        with when(rows.needs_copy):
            rows.copy()

    def multiply_panel(self, plan: Any, rows: RowBlock, panel: Pointer, sums: Pointer) -> None:
        lanes, dot = self.isa.lanes, self.dot.narrowed(min(self.dot.vectors, self.layout.vectors))
        fetch = self._fetch(panel, rows.depth, jit.constant(jit.I64, 1))
        is_direct = (rows.number == 1) & (rows.depth % GROUP == 0)
        with when(is_direct):
            totals = [Var(jit.constant(F32.x(lanes), 0)) for _ in range(self.layout.vectors)]
            for k, vectors in self._dequantized(panel, 0, rows.depth, fetch):
                activation = rows.codes.view(F32)[k]
                for total, weights in zip(totals, vectors, strict=True):
                    total.set(self.isa.fma(weights, activation, total))
            sums.store(jit.concatenate([total.get() for total in totals]))
        with when(~is_direct):
            panels = (rows.scratch + plan.slice_at).view(F32)
            for top in loop(0, jit.maximum(rows.depth, 1), _SLICE_DEPTH):
                depth = jit.minimum(_SLICE_DEPTH, rows.depth - top)
                for k, vectors in self._dequantized(panel, top, top + depth, fetch):
                    for vector, weights in enumerate(vectors):
                        part, within = divmod(vector * lanes, dot.channels)
                        (panels + ((part * _SLICE_DEPTH + k - top) * dot.channels + within)).store(weights)
                for channel in loop(0, self.layout.channels, dot.channels):
                    multiply_panel(
                        dot, rows.codes + top * F32.size, rows.pitch, rows.number, panels + channel * _SLICE_DEPTH,
                        depth, sums + channel, self.block_channels, top > 0,
                    )  # fmt: skip

    def _dequantized(
        self, panel: Pointer, start: Value | int, end: Value, fetch: Fetch
    ) -> Iterator[tuple[Value, list[Value]]]:
        """Loops along K by whole groups, and yields each position with its vectors of weights."""
        layout, lanes, k = self.layout, self.isa.lanes, Var(start)
        channels = range(0, layout.channels, lanes)
        for _ in jit.while_(lambda: k < end):
            index = k // layout.block
            block, block_start = panel + index * layout.block_bytes, index * layout.block
            parameters = [
                (layout.load_zero_points(block, channel, lanes), layout.load_scales(block, channel, lanes))
                for channel in channels
            ]
            for at in repeat(k.get(), jit.minimum(end, block_start + layout.block), GROUP):
                fetch.advance()
                group = (block + (at - block_start) * (layout.group_bytes // GROUP)).view(U32)
                words = [(group + word).load(lanes) for word in range(0, layout.group_bytes // U32.size, lanes)]
                for step in range(GROUP):
                    shifts = range(8 * step, 8 * step + 8, layout.bits)
                    codes = [(word >> shift & 2 * layout.middle - 1).view(I32) for word in words for shift in shifts]
                    yield at + step, [layout.dequantize(x, *each) for x, each in zip(codes, parameters, strict=True)]
            k.set(block_start + layout.block)


def block_weights(panels: BlockPanels, *, has_integer_sums: bool) -> PackedWeights:
    multiplier = (IntegerBlocks if has_integer_sums else FloatBlocks)(panels.layout.isa, panels.layout)
    return PackedWeights(multiplier, 1, panels.depth, panels.channels, Ref.to(panels.data), np.empty(0))
