"""Runs a register tile on the weights as they are packed. That is all that VNNI, NEON and float32 need."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from exact8 import jit
from exact8.isa import Dot, Isa
from exact8.jit import I8, I64, Pointer, loop, when
from exact8.numerics import Array, ceil_div, round_up
from exact8.runtime import CACHE_LINE, Program, Ref, Step, read, weight_memory
from exact8.sizes import is_open, maximum, surely_at_least

from ...conv.patches import ListPatches, Segments, list_rows
from ...formula.elementwise import OutputStage
from ...formula.in_registers import RegisterStage
from ...view import View
from ..panel_product import PanelArguments, PanelCall, PanelProduct
from ..panels import OVERRUN_BYTES, Pack
from .base import (
    ColumnBlock,
    CostEstimate,
    DenseMultiplier,
    MultiplierPlan,
    PackedWeights,
    RowBlock,
    RowBlocking,
    RowSupply,
)

# To read 32 weights from the last-level cache, in the unit of `Dot.cost`. It bounds a run of one row.
_READ_COST = 1.5
_MAX_BLOCK_ROWS = 256


class DirectPlan(NamedTuple):
    arguments: Ref
    whole_panel: Ref
    last_panel: Ref
    """The two kernels. The second is for a panel that has fewer columns."""
    slice_depth: int
    table_at: int
    table_pitch: int
    has_segments: int
    list_patches: Ref
    segments: Ref


@dataclass(frozen=True)
class DirectMultiplier(DenseMultiplier):
    isa: Isa
    dot: Dot

    reads_segments = True

    @functools.cached_property
    def weight_offset(self) -> int:
        """What is added to each weight in the panels."""
        return self.dot.weight_offset

    def estimate(self, sample: Array, columns: int, rows: int) -> CostEstimate:
        return self._estimate(rows, sample.shape[1], columns)

    def _estimate(self, rows: int, depth: int, columns: int, each_vector: float = 0, once: float = 0) -> CostEstimate:
        """With further costs for every 32 weights, and for the whole run."""
        vectors = round_up(depth, self.dot.depth) * round_up(columns, self.dot.channels) / 32
        time = vectors * (max(rows * self.dot.cost, _READ_COST) + each_vector) + once
        cost = time / (rows * round_up(depth, 4) * round_up(columns, 2 * self.isa.lanes) / 32)
        return CostEstimate(cost, cost, rows)

    def pack(self, weights: Array, estimate: CostEstimate | None) -> PackedWeights | None:
        matrices, depth, columns = weights.shape
        panels = Ref.to(weight_memory(self.panel_bytes(weights.shape) + OVERRUN_BYTES))
        sums = np.zeros((2, matrices, self.padded_columns(columns) * (self.dot.weights == I8)), np.int32)
        if weights.size:
            Program([self.pack_step(View.of(weights), panels, Ref.to(sums), 1)], 0, 1).bind().run()
        return PackedWeights(self, matrices, depth, columns, panels, sums[..., :columns])

    def pack_step(self, weights: View, panels: Ref, sums: Ref, threads: int) -> Step:
        dot, is_unsigned = self.dot, weights.dtype == np.uint8
        kernel = Pack(
            self.isa, dot.weights, dot.group, dot.lanes, is_unsigned, self.weight_offset > 0, dot.adds_negative_weights
        )
        padded = round_up(weights.shape[-2], dot.depth), self.padded_columns(weights.shape[-1])
        return kernel.step(weights, padded, dot.channels, panels, sums, threads)

    def last_dot(self, columns: int) -> Dot:
        dot = self.dot
        if self.weight_offset or is_open(columns):
            return dot
        return dot.narrowed(ceil_div(columns % dot.channels or dot.channels, dot.lanes))

    def row_blocking(self, weights: PackedWeights) -> RowBlocking:
        first = self.dot if surely_at_least(weights.columns, self.dot.channels) else self.last_dot(weights.columns)
        return RowBlocking(self.activations.size, multiple=first.rows, most=_MAX_BLOCK_ROWS)

    def plan(
        self, weights: PackedWeights, rows: RowSupply, output: OutputStage | None, scratch_start: int
    ) -> MultiplierPlan:
        return self._plan_panels(weights, rows, output, scratch_start, adds=False)

    def _plan_panels(
        self, weights: PackedWeights, rows: RowSupply, output: OutputStage | None, scratch_start: int, *, adds: bool
    ) -> MultiplierPlan:
        isa, dot, columns, depth = self.isa, self.dot, weights.columns, rows.padded_depth
        stage = RegisterStage.of(output) if output and not is_open(columns) and dot.lanes == isa.lanes else None
        whole = last = PanelProduct(isa, dot, self.block_channels, adds, stage)
        finished = columns if stage else 0
        if not is_open(columns) and (rest := columns % dot.channels):
            last = replace(whole, dot=self.last_dot(columns))
            spare = last.dot.channels - rest
            if stage and spare and isa.has_masks and spare < dot.lanes:
                last = replace(last, is_ragged=True)
            elif stage and spare:
                last, finished = replace(last, stage=None), columns - rest
            whole = whole if columns > rest else last
        if rows.is_one_row:
            whole, last = (replace(each, dot=each.dot.for_one_row()) for each in (whole, last))

        segments = rows.patches and Segments.of(rows.patches, dot.depth * dot.activations.size)
        segment_depth = segments.size // dot.activations.size if segments else maximum(depth, 1)
        slice_depth, table_pitch = self._slice_depth(depth), rows.block_rows + isa.lanes
        arguments = PanelArguments(depth, segment_depth, slice_depth, table_pitch, output.layout if output else Ref())
        listing = (True, Ref.code(ListPatches(isa)), Ref.record(segments)) if segments else (False, Ref(), Ref())
        plan = DirectPlan(
            Ref.record(arguments), Ref.code(whole), Ref.code(last), slice_depth, scratch_start, table_pitch, *listing
        )
        table_bytes = (depth // segment_depth if segments else 1) * table_pitch * I64.size
        return MultiplierPlan(plan, scratch_start + round_up(table_bytes, CACHE_LINE), finished)

    def _slice_depth(self, depth: int) -> int:
        dot = self.dot
        slices = ceil_div(depth * dot.channels * dot.weights.size, self.isa.slice_bytes)
        return round_up(ceil_div(depth, slices), dot.depth) if slices else dot.depth

    def read_plan(self, record: Pointer, buffers: Pointer) -> Any:
        return read(DirectPlan, record, buffers)

    def prepare_rows(self, plan: Any, rows: RowBlock) -> None:
        table = rows.scratch + plan.table_at
        with when(plan.has_segments != 0):
            plan.list_patches.call(
                plan.segments, rows.buffers, rows.input, rows.first, rows.number, rows.codes,
                table, plan.table_pitch,
            )  # fmt: skip
        with when(plan.has_segments == 0):
            with when(rows.needs_copy):
                rows.copy()
            list_rows(self.isa, table.view(I64), rows.codes, rows.pitch, rows.number)

    def multiply(self, plan: Any, rows: RowBlock, columns: ColumnBlock, sums: Pointer) -> None:
        next_slice = columns.panels + jit.minimum(plan.slice_depth, rows.padded_depth) * self.dot.channels
        self._multiply_panels(plan, rows, columns, columns.panels, next_slice, sums)

    def _multiply_panels(
        self, plan: Any, rows: RowBlock, columns: ColumnBlock, panels: Pointer, ahead: Pointer, sums: Pointer
    ) -> None:
        """`panels` are the block's or a copy. What lies as far after `ahead` as they have come is prefetched."""
        width = self.dot.channels
        for channel in loop(0, columns.number, width):
            offset, count = channel * rows.padded_depth, jit.minimum(columns.number - channel, width)
            call = PanelCall(
                rows.scratch + plan.table_at, rows.number, panels + offset, ahead + offset, sums + channel,
                rows.in_result, columns.in_result + channel, count, rows.sums,
            )  # fmt: skip
            plan.whole_panel.unless(count < width, plan.last_panel).call(plan.arguments, rows.buffers, *call)
