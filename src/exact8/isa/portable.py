"""The back end for any CPU that LLVM knows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from exact8 import jit
from exact8.jit import I16, I32, Operand, Pointer, Target, Value

from . import softfloat
from .base import Dot, Isa


@dataclass(frozen=True)
class WideningDot(Dot):
    """Widens the even and the odd codes to int16, and sums their products in int32."""

    lanes: int = 4
    rows: int = 4
    vectors: int = 2

    def __str__(self) -> str:
        return "widening multiplies"

    def load_weights(self, groups: Sequence[Pointer]) -> tuple[Value, Value]:
        pairs = groups[0].view(I16).load(2 * self.lanes)
        return (pairs << 8) >> 8, pairs >> 8

    def load_activations(self, rows: Sequence[Pointer]) -> tuple[Value, Value]:
        pairs = rows[0].view(I32).load().splat(self.lanes).view(jit.U16)
        return (pairs & 0xFF).view(I16), (pairs >> 8).view(I16)

    def multiply_add(self, sums: Value, activations: tuple[Value, ...], weights: tuple[Value, ...]) -> Value:
        for a, w in zip(activations, weights, strict=True):
            products = a.to(I32) * w.to(I32)
            sums = sums + (products[0::2] + products[1::2])
        return sums


@dataclass(frozen=True)
class Portable(Isa):
    """Uses no feature beyond the architecture's baseline, and calls no library."""

    name = "portable"
    lanes = 4
    float_tile = (2, 2)
    has_fma = False
    dots = (WideningDot(),)

    @property
    def target(self) -> Target:
        return Target(jit.host_architecture())

    def fma(self, a: Value, b: Operand, c: Operand) -> Value:
        return softfloat.fma(*jit.unify(a, b, c))

    def widen_half(self, bits: Value) -> Value:
        return softfloat.widen_half(bits)

    def narrow_half(self, value: Value) -> Value:
        return softfloat.narrow_half(value)
