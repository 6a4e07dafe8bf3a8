"""x86-64 with VNNI, whose `vpdpbusd` adds four byte products straight into int32."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from exact8 import jit
from exact8.jit import I16, I32, U8, U16, Pointer, Target, Type, Value

from .avx2 import X86_64_V3, Avx2, saturate_by_packing
from .base import BlockDot, Dot, Isa, LaneBlockDot


@dataclass(frozen=True, kw_only=True)
class Vpdpbusd(Dot):
    lanes: int
    rows: int
    vectors: int
    cost: float = 1.0

    is_one_instruction = True

    def __str__(self) -> str:
        return "vpdpbusd"

    def narrowed(self, vectors: int) -> Dot:
        """It is taller, as far as the registers for the rows' addresses go."""
        return replace(self, rows=8, vectors=vectors) if vectors < self.vectors else self

    def for_one_row(self) -> Dot:
        return replace(self, rows=1)

    def load_weights(self, groups: Sequence[Pointer]) -> Value:
        return groups[0].view(I32).load(self.lanes)

    def load_activations(self, rows: Sequence[Pointer]) -> Value:
        return rows[0].view(I32).load().splat(self.lanes)

    def multiply_add(self, sums: Value, activations: Value, weights: Value) -> Value:
        return jit.intrinsic(f"x86.avx512.vpdpbusd.{32 * self.lanes}", sums.type, sums, activations, weights)


@dataclass(frozen=True, kw_only=True)
class Vpdpwssd(Vpdpbusd):
    """Two products of int16 in each lane, at the same rate."""

    cost: float = 2.0

    activations = weights = I16
    group = 2

    def __str__(self) -> str:
        return "vpdpwssd"

    def multiply_add(self, sums: Value, activations: Value, weights: Value) -> Value:
        return jit.intrinsic(f"x86.avx512.vpdpwssd.{32 * self.lanes}", sums.type, sums, activations, weights)


@dataclass(frozen=True)
class AvxVnni(Avx2):
    name = "avx-vnni"
    word_dot = Vpdpwssd(lanes=8, rows=6, vectors=2)
    dots = (Vpdpbusd(lanes=8, rows=6, vectors=2),)
    lane_dot = dots[0]

    @property
    def target(self) -> Target:
        return Target("x86_64", "x86-64-v3", (*X86_64_V3, "avxvnni"))

    def block_dot(self, bits: int) -> BlockDot:
        return LaneBlockDot(self, rows=5)


@dataclass(frozen=True)
class Avx512Vnni(Isa):
    name = "avx512-vnni"
    lanes = 16
    float_tile = (8, 2)
    slice_bytes = 128 << 10  # Its tiles are so tall that the second-level cache keeps up with them.
    has_masks = finishes_in_registers = rounds_to_integers = True
    dots = (Vpdpbusd(lanes=16, rows=6, vectors=4),)
    lane_dot = dots[0]
    word_dot = Vpdpwssd(lanes=16, rows=8, vectors=2)

    @property
    def target(self) -> Target:
        avx512 = ("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl", "avx512vnni")
        return Target("x86_64", "x86-64-v4", (*X86_64_V3, *avx512))

    @property
    def narrower(self) -> Isa:
        return _HalfAvx512Vnni()

    def block_dot(self, bits: int) -> BlockDot:
        return LaneBlockDot(self, rows=6, vectors=4)

    def saturate(self, value: Value, codes: Type) -> Value:
        return saturate_by_packing(value, codes, 16) if value.type.lanes in (32, 64) else super().saturate(value, codes)

    def look_up(self, table: Pointer, indices: Value) -> Value:
        lanes = indices.type.lanes
        if lanes == 64:
            pairs = indices.view(U16)
            return (_look_up_words(table, pairs) & 0xFF | _look_up_words(table, pairs >> 8) << 8).view(U8)
        if lanes < 16:
            return super().look_up(table, indices)
        return _look_up_words(table, jit.concatenate([indices] * (32 // lanes)).to(U16)).to(U8)[:lanes]


@dataclass(frozen=True)
class _HalfAvx512Vnni(AvxVnni):
    """The same instructions on 256 bits, which need no AVX-VNNI."""

    @property
    def target(self) -> Target:
        return Avx512Vnni().target


def _look_up_words(table: Pointer, indices: Value) -> Value:
    """From the low byte of each of 32 words, to its low byte. A permutation reads 128 bytes, two at a time."""
    a, b, c, d = ((table + 64 * part).view(U16).load(32) for part in range(4))
    low, high = (
        jit.intrinsic("x86.avx512.vpermi2var.hi.512", U16.x(32), first, indices >> 1, second)
        for first, second in ((a, b), (c, d))
    )
    pair = jit.select(indices & 0x80 != 0, high, low)
    return jit.select(indices & 1 != 0, pair >> 8, pair)
