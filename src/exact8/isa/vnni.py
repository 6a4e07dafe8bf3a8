"""x86-64 with VNNI, whose `vpdpbusd` adds four byte products straight into int32."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from exact8 import jit
from exact8.jit import I32, Pointer, Target, Value

from .avx2 import X86_64_V3, Avx2, look_up_32
from .base import Dot, Isa


@dataclass(frozen=True, kw_only=True)
class Vpdpbusd(Dot):
    lanes: int
    rows: int
    vectors: int
    cost: float = 1.0

    def __str__(self) -> str:
        return "vpdpbusd"

    def load_weights(self, groups: Sequence[Pointer]) -> Value:
        return groups[0].view(I32).load(self.lanes)

    def load_activations(self, rows: Sequence[Pointer]) -> Value:
        return rows[0].view(I32).load().splat(self.lanes)

    def multiply_add(self, sums: Value, activations: Value, weights: Value) -> Value:
        return jit.intrinsic(f"x86.avx512.vpdpbusd.{32 * self.lanes}", sums.type, sums, activations, weights)


@dataclass(frozen=True)
class AvxVnni(Avx2):
    name = "avx-vnni"
    word_dot = None
    dots = (Vpdpbusd(lanes=8, rows=6, vectors=2),)

    @property
    def target(self) -> Target:
        return Target("x86_64", "x86-64-v3", (*X86_64_V3, "avxvnni"))


@dataclass(frozen=True)
class Avx512Vnni(Isa):
    """LLVM finds `vpmaddwd` and the saturating narrows from their definitions."""

    name = "avx512-vnni"
    lanes = 16
    float_tile = (8, 2)
    # The narrower tiles load more for each product, but waste less on layers with few channels.
    dots = (
        Vpdpbusd(lanes=16, rows=6, vectors=4),
        Vpdpbusd(lanes=16, rows=8, vectors=2, cost=1.05),
        Vpdpbusd(lanes=16, rows=8, vectors=1, cost=1.3),
    )

    @property
    def target(self) -> Target:
        avx512 = ("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl", "avx512vnni")
        return Target("x86_64", "x86-64-v4", (*X86_64_V3, *avx512))

    def look_up(self, table: Pointer, indices: Value) -> Value:
        if indices.type.lanes < 32:
            return super().look_up(table, indices)
        return jit.concatenate([look_up_32(table, half) for half in indices.split(32)])
