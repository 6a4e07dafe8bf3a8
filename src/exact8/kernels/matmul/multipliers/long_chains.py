"""Offers each block of rows to the long int16 chains of `chains`, and leaves those that they refuse to a rival."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from exact8 import jit
from exact8.isa import Dot, Isa
from exact8.jit import I8, I32, I64, U8, Pointer, Type, Value, when
from exact8.numerics import Array, round_up
from exact8.runtime import CACHE_LINE, Ref, Step, read
from exact8.runtime.records import record_bytes

from ...formula.elementwise import OutputStage
from ...view import View
from ..chains import TYPICAL_COST, ChainRunner, Chains, centring_cost, chain_runner, plan_chains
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


class _ChainPlan(NamedTuple):
    """The rival's plan follows it."""

    centred_at: int
    chains: ChainRunner = ChainRunner()
    centres_in_place: int = False
    """If set, centring reads the input itself, and only the rival needs a copy."""
    input_pitch: int = 0
    input_to_signed: int = 0


@dataclass(frozen=True)
class ChainMultiplier(DenseMultiplier):
    """Weights on which no chain can beat the rival get no `Chains`, and run in the same kernel."""

    rival: DenseMultiplier
    """Packs the weights for both, plus 128. The chains give the sums that it would."""

    def __post_init__(self) -> None:
        self.__dict__.update(isa=self.rival.isa, dot=self.rival.dot)

    @property
    def peak_dot(self) -> Dot:
        return _BareMultiply(self.isa)

    @property
    def typical_cost(self) -> float:
        return TYPICAL_COST

    def describe(self, weights: PackedWeights) -> str:
        return ("long int16 chains, or " if Chains in weights.tables else "") + self.rival.describe(weights)

    def estimate(self, sample: Array, columns: int, rows: int) -> CostEstimate:
        typical, worst, _ = self.rival.estimate(sample, columns, rows)
        return CostEstimate(min(typical, TYPICAL_COST + centring_cost(self.isa, rows, columns)), worst, rows)

    def pack(self, weights: Array, estimate: CostEstimate | None) -> PackedWeights | None:
        packed = self.rival.pack(weights, estimate)
        if packed is None:
            return None
        tables = packed.tables
        if estimate:
            shape = (packed.matrices, packed.padded_depth, round_up(packed.columns, self.dot.channels))
            panels = cast(Array, packed.panels.owner)
            if chains := plan_chains(self.isa, panels, shape, packed.depth, estimate.rows, estimate.worst):
                tables = {**tables, Chains: chains}
        assert isinstance(packed.multiplier, DenseMultiplier)
        multiplier = self if packed.multiplier is self.rival else ChainMultiplier(packed.multiplier)
        return PackedWeights(
            multiplier, packed.matrices, packed.depth, packed.columns, packed.panels, packed.sums, tables
        )

    def pack_step(self, weights: View, panels: Ref, sums: Ref, threads: int) -> Step:
        return self.rival.pack_step(weights, panels, sums, threads)

    def table_bytes(self, weights: PackedWeights) -> int:
        return self.rival.table_bytes(weights)

    def row_blocking(self, weights: PackedWeights) -> RowBlocking:
        return super().row_blocking(weights) if Chains in weights.tables else self.rival.row_blocking(weights)

    def plan(
        self, weights: PackedWeights, rows: RowSupply, output: OutputStage | None, scratch_start: int
    ) -> MultiplierPlan:
        is_alone = Chains not in weights.tables
        copied = rows._replace(patches=None)
        rival, start, finished = self.rival.plan(weights, copied, output if is_alone else None, scratch_start)
        if is_alone:
            return MultiplierPlan((_ChainPlan(start), rival), start + CACHE_LINE, finished)
        chains = weights.tables[Chains]
        runner, size = chain_runner(self.isa, chains, self.dot, weights.depth, weights.sums, rows.block_rows)
        if rows.input_pitch is None or rows.needs_sums:
            plan = _ChainPlan(start, runner)
        else:
            plan = _ChainPlan(start, runner, True, rows.input_pitch, _to_signed(Type.of(rows.dtype)))
        return MultiplierPlan((plan, rival), start + round_up(size, CACHE_LINE))

    def read_plan(self, record: Pointer, buffers: Pointer) -> Any:
        plan = read(_ChainPlan, record, buffers)
        plan.rival = self.rival.read_plan(record + record_bytes(_ChainPlan), buffers)
        return plan

    def prepare_rows(self, plan: Any, rows: RowBlock) -> None:
        chains, in_place = plan.chains, plan.centres_in_place != 0
        with when(rows.needs_copy & ~in_place):
            rows.copy()
        centred = rows.scratch + plan.centred_at
        centred.view(I64).store(0)
        with when(chains.is_present != 0):
            first = rows.codes.unless(in_place, rows.input + rows.first * plan.input_pitch)
            pitch = jit.select(in_place, plan.input_pitch, rows.pitch)
            to_signed = jit.select(in_place, plan.input_to_signed, _to_signed(self.activations))
            chains.centre.call(chains.arguments, rows.buffers, first, pitch, rows.number, to_signed, centred)
        with when(~_is_chained(plan, rows)):
            self.rival.prepare_rows(plan.rival, rows._replace(needs_copy=rows.needs_copy & in_place))

    def multiply(self, plan: Any, rows: RowBlock, columns: ColumnBlock, sums: Pointer) -> None:
        is_chained = _is_chained(plan, rows)
        with when(is_chained):
            plan.chains.multiply.call(
                plan.chains.arguments, rows.buffers, rows.scratch + plan.centred_at, rows.number,
                columns.panels, columns.number, columns.in_stack, sums,
            )  # fmt: skip
        with when(~is_chained):
            self.rival.multiply(plan.rival, rows, columns, sums)


def _is_chained(plan: Any, rows: RowBlock) -> Value:
    length: Value = (rows.scratch + plan.centred_at).view(I64).load()
    return length != 0


def _to_signed(codes: Type) -> int:
    return 0x80 if codes.kind == "u" else 0


@dataclass(frozen=True)
class _BareMultiply(Dot):
    """The multiply instruction with nothing to add its products. Its sums mean nothing."""

    isa: Isa

    rows, vectors = 6, 2
    is_one_instruction = True
    cost = 0.5  # One multiply, where the unit has two.

    def __post_init__(self) -> None:
        self.__dict__.update(lanes=self.isa.lanes)

    def load_weights(self, groups: Sequence[Pointer]) -> Value:
        return groups[0].view(U8).load(self.group * self.lanes)

    def load_activations(self, rows: Sequence[Pointer]) -> Value:
        return rows[0].view(I32).load().splat(self.lanes).view(I8)

    def multiply_add(self, sums: Value, activations: Value, weights: Value) -> Value:
        return self.isa.multiply_byte_pairs(sums.view(U8), activations).view(I32)
