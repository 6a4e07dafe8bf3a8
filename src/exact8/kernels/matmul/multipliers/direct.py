"""Runs a register tile on the weights as they are packed. That is all that VNNI, NEON and float32 need."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from exact8 import jit
from exact8.isa import Dot, Isa
from exact8.jit import I8, Pointer, Value, loop, when
from exact8.numerics import Array, ceil_div, round_up
from exact8.runtime import Program, Ref, Step, read, weight_memory

from ...view import View
from ..panels import OVERRUN_BYTES, Pack
from ..tiles import multiply_panel
from .base import ColumnBlock, CostEstimate, Multiplier, PackedWeights, RowBlock, RowSupply

# To read 32 weights from the last-level cache, in the unit of `Dot.cost`. It bounds a run of one row.
_READ_COST = 1.5
# A slice of a panel is read again for every tile of rows, so it must stay in the first-level cache.
_SLICE_BYTES = 24 << 10


class _DirectPlan(NamedTuple):
    slice_depth: int


@dataclass(frozen=True)
class DirectMultiplier(Multiplier):
    isa: Isa
    dot: Dot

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
        sums = np.zeros((2, matrices, round_up(columns, self.dot.channels) * (self.dot.weights == I8)), np.int32)
        if weights.size:
            Program([self.pack_step(View.of(weights), panels, Ref.to(sums), 1)], 0, 1).bind().run()
        return PackedWeights(self, matrices, depth, columns, panels, sums[..., :columns])

    def pack_step(self, weights: View, panels: Ref, sums: Ref, threads: int) -> Step:
        dot = self.dot
        kernel = Pack(self.isa, dot.weights, dot.group, dot.channels, weights.dtype == np.uint8, self.weight_offset > 0)
        return kernel.step(weights, round_up(weights.shape[-2], dot.depth), panels, sums, threads)

    def plan(self, weights: PackedWeights, rows: RowSupply, scratch_start: int) -> tuple[tuple[Any, ...], int]:
        return _DirectPlan(self._slice_depth(rows.padded_depth)), scratch_start

    def _slice_depth(self, depth: int) -> int:
        dot = self.dot
        slices = ceil_div(depth * dot.channels * dot.weights.size, _SLICE_BYTES)
        return round_up(ceil_div(depth, slices), dot.depth) if slices else dot.depth

    def read_plan(self, record: Pointer, buffers: Pointer) -> Any:
        return read(_DirectPlan, record, buffers)

    def prepare_rows(self, plan: Any, rows: RowBlock) -> None:
        with when(rows.needs_copy):
            rows.copy()

    def multiply(self, plan: Any, rows: RowBlock, columns: ColumnBlock, sums: Pointer) -> None:
        self._run_tiles(plan, rows, columns, columns.panels, sums, lambda length: length * self.dot.channels)

    def _run_tiles(
        self, plan: Any, rows: RowBlock, columns: ColumnBlock, panels: Pointer, sums: Pointer,
        lead: Callable[[Value], Value], *, adds: bool = False,
    ) -> None:  # fmt: skip
        """`panels` are the block's or a copy. For a slice of some length, `lead` gives how far ahead to fetch."""
        dot, depth = self.dot, rows.padded_depth
        for channel in loop(0, columns.number, dot.channels):
            for k in loop(0, jit.maximum(depth, 1), plan.slice_depth):
                offset, length = channel * depth + k * dot.channels, jit.minimum(plan.slice_depth, depth - k)
                ahead = columns.panels + (offset + lead(length))
                multiply_panel(
                    dot, rows.codes + k * dot.activations.size, rows.pitch, rows.number, panels + offset, length,
                    sums + channel, self.block_channels, (k > 0) | adds, ahead,
                )  # fmt: skip
