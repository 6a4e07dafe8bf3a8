"""Runs a tile that sums a few products in int16, on weights that `corrections` makes safe for it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from exact8.jit import I64, Pointer
from exact8.numerics import Array, round_up
from exact8.runtime import CACHE_LINE, read

from ...formula.elementwise import OutputStage
from .. import corrections
from ..corrections import Corrections
from .base import ColumnBlock, CostEstimate, MultiplierPlan, PackedWeights, RowBlock, RowBlocking, RowSupply
from .direct import DirectMultiplier, DirectPlan

# Corrections may add this much to the weights' bytes. Runs of few rows are bound by reading both.
_MAX_OVERHEAD = 0.27
# A matrix with less depth than this is small anyway, and gets the allowance of one that has it.
_SHALLOW = 128


def _allowance(depth: int) -> float:
    """The bytes of corrections that a channel may have."""
    return _MAX_OVERHEAD * max(depth, _SHALLOW)


class _ShortSumsPlan(NamedTuple):
    direct: DirectPlan
    signed_at: int


@dataclass(frozen=True)
class ShortSumsMultiplier(DirectMultiplier):
    """For weights that are safe as they are. It packs others for a `CorrectedMultiplier`.

    The panels are those of long chains, so the tile runs on a signed copy of one block at a time.
    """

    weight_offset = 128
    reads_segments = False

    def estimate(self, sample: Array, columns: int, rows: int) -> CostEstimate:
        depth, groups = sample.shape[1], corrections.estimate_groups(self.dot, sample)
        if corrections.size(groups) > _allowance(depth):
            return CostEstimate(math.inf, math.inf, rows)
        correcting = corrections.cost(self.isa, groups, rows, depth, columns) if groups else 0
        return self._estimate(rows, depth, columns, corrections.COPY_COST, correcting)

    def pack(self, weights: Array, estimate: CostEstimate | None) -> PackedWeights | None:
        packed, (matrices, depth, columns) = super().pack(weights, estimate), weights.shape
        assert packed is not None
        shape = (matrices, packed.padded_depth, round_up(columns, self.dot.channels))
        most_bytes = int(_allowance(depth) * matrices * columns)
        found = corrections.trim(self.isa, self.dot, packed.panels.offset, shape, self.block_channels, most_bytes)
        if found is None:
            return None
        if not len(found.groups):
            return packed
        return replace(packed, multiplier=CorrectedMultiplier(self.isa, self.dot), tables={Corrections: found})

    def plan(
        self, weights: PackedWeights, rows: RowSupply, output: OutputStage | None, scratch_start: int
    ) -> MultiplierPlan:
        return self._plan_dense(weights, rows, scratch_start, adds=False)

    def _plan_dense(self, weights: PackedWeights, rows: RowSupply, scratch_start: int, *, adds: bool) -> MultiplierPlan:
        direct, signed_at, _ = self._plan_panels(weights, rows._replace(patches=None), None, scratch_start, adds=adds)
        end = signed_at + round_up(self.block_channels * rows.padded_depth, CACHE_LINE)
        return MultiplierPlan((direct, signed_at), end)

    def read_plan(self, record: Pointer, buffers: Pointer) -> Any:
        return read(_ShortSumsPlan, record, buffers)

    def prepare_rows(self, plan: Any, rows: RowBlock) -> None:
        super().prepare_rows(plan.direct, rows)

    def multiply(self, plan: Any, rows: RowBlock, columns: ColumnBlock, sums: Pointer) -> None:
        self._multiply_copy(plan, rows, columns, self._copy_signed(plan, rows, columns), sums)

    def _multiply_copy(self, plan: Any, rows: RowBlock, columns: ColumnBlock, signed: Pointer, sums: Pointer) -> None:
        next_block = columns.panels + self.block_channels * rows.padded_depth
        self._multiply_panels(plan.direct, rows, columns, signed, next_block, sums)

    def _copy_signed(self, plan: Any, rows: RowBlock, columns: ColumnBlock) -> Pointer:
        signed: Pointer = (rows.scratch + plan.signed_at).view(self.dot.weights)
        corrections.copy_signed(self.dot, columns.panels, columns.number, rows.padded_depth, signed)
        return signed


class _CorrectedPlan(NamedTuple):
    tables: corrections.Tables
    transposed_at: int
    work_at: int
    dense: _ShortSumsPlan


@dataclass(frozen=True)
class CorrectedMultiplier(ShortSumsMultiplier):
    """Takes the corrections off the signed copy, and starts the sums from their products."""

    def describe(self, weights: PackedWeights) -> str:
        return f"{self.dot} with corrections"

    def table_bytes(self, weights: PackedWeights) -> int:
        found: Corrections = weights.tables[Corrections]
        return found.nbytes

    def row_blocking(self, weights: PackedWeights) -> RowBlocking:
        """The second copy is transposed, with a row in each byte of a vector."""
        return RowBlocking(2 * self.activations.size, multiple=32)

    def plan(
        self, weights: PackedWeights, rows: RowSupply, output: OutputStage | None, scratch_start: int
    ) -> MultiplierPlan:
        transposed = corrections.transposed_bytes(self.isa, rows.block_rows, rows.padded_depth)
        work_at = scratch_start + round_up(transposed, CACHE_LINE)
        work_end = work_at + round_up(corrections.work_bytes(self.isa, self.block_channels), CACHE_LINE)
        dense, end, _ = self._plan_dense(weights, rows, work_end, adds=True)
        tables = weights.tables[Corrections].tables()
        return MultiplierPlan(_CorrectedPlan(tables, scratch_start, work_at, _ShortSumsPlan(*dense)), end)

    def read_plan(self, record: Pointer, buffers: Pointer) -> Any:
        return read(_CorrectedPlan, record, buffers)

    def prepare_rows(self, plan: Any, rows: RowBlock) -> None:
        super().prepare_rows(plan.dense, rows)
        transposed = rows.scratch + plan.transposed_at
        corrections.transpose_activations(self.isa, rows.codes, rows.pitch, rows.number, rows.padded_depth, transposed)

    def multiply(self, plan: Any, rows: RowBlock, columns: ColumnBlock, sums: Pointer) -> None:
        width, depth = self.block_channels, rows.padded_depth
        table = plan.tables.channels.view(I64) + (columns.matrix * columns.matrix_blocks * width + columns.first)
        signed = self._copy_signed(plan.dense, rows, columns)
        corrections.take_off(self.dot, plan.tables, table, width, depth, signed)
        transposed, work = rows.scratch + plan.transposed_at, rows.scratch + plan.work_at
        corrections.apply(self.isa, plan.tables, table, transposed, rows.number, depth, work, sums, width)
        self._multiply_copy(plan.dense, rows, columns, signed, sums)
