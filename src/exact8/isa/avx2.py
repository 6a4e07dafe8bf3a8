"""x86-64 with AVX2.

Its only byte multiply, `vpmaddubsw`, adds neighbouring products in saturating int16. The long chains of
`kernels.matmul.chains` use it on activations that are proved safe. For other activations, `Int16Sums` uses it on
weights that are proved safe, and `SignTransfer` makes any weights safe at the price of an XOR.
Costs are in units of the plain two-instruction product, from inner loops timed on Zen 3.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from exact8 import jit
from exact8.jit import I8, I16, I32, U8, Pointer, Target, Type, Value

from .base import BlockDot, Dot, Isa

X86_64_V3 = ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe", "popcnt")


def _multiply_byte_pairs(unsigned: Value, signed: Value) -> Value:
    return jit.intrinsic("x86.avx2.pmadd.ub.sw", I16.x(16), unsigned, signed)


def _multiply_word_pairs(a: Value, b: Value) -> Value:
    return jit.intrinsic("x86.avx2.pmadd.wd", I32.x(8), a, b)


def _widen(pairs: Value) -> Value:
    return _multiply_word_pairs(pairs, jit.constant(I16.x(16), 1))


def saturate_by_packing(value: Value, codes: Type, lanes: int) -> Value:
    """For two or four vectors of this many lanes."""

    def pack(instruction: str, element: Type, a: Value, b: Value) -> Value:
        name = f"x86.avx2.{instruction}" if lanes == 8 else f"x86.avx512.{instruction}.512"
        return jit.intrinsic(name, element.x(2 * a.type.lanes), a, b)

    vectors = value.split(lanes)
    words = [pack("packssdw", I16, *pair) for pair in zip(vectors[::2], vectors[1::2], strict=True)]
    quads = pack("packuswb" if codes == U8 else "packsswb", I8, words[0], words[-1]).view(I32)
    # Packing works within each 16 bytes of the register. One permutation undoes both rounds of it.
    order = [start + vector for vector in range(len(vectors)) for start in range(0, lanes, 4)]
    return jit.shuffle(quads, quads, order).view(codes)


def _look_up_32(table: Pointer, indices: Value) -> Value:
    """A shuffle reads 16 bytes by the low four bits, and gives zero if the top bit is set. The rest select."""

    def shuffled(row: int, control: Value) -> Value:
        return jit.intrinsic("x86.avx2.pshuf.b", U8.x(32), jit.concatenate([(table + 16 * row).load(16)] * 2), control)

    rows = [shuffled(row, indices) | shuffled(row + 8, indices ^ 0x80) for row in range(8)]
    for bit in (4, 5, 6):
        is_set = (indices.view(I16) << 7 - bit).view(I8) < 0
        rows = [jit.select(is_set, odd, even) for even, odd in zip(rows[::2], rows[1::2], strict=True)]
    return rows[0]


def _broadcast_group(row: Pointer) -> Value:
    return row.view(I32).load().splat(8).view(I8)


@dataclass(frozen=True, kw_only=True)
class Int16Sums(Dot):
    """Adds `chain` byte products in int16 before it pays to widen them."""

    chain: int
    cost: float

    lanes = 8
    rows = 4
    vectors = 2
    sums_in_int16 = True

    def __str__(self) -> str:
        return f"int16 sums of {2 * self.chain}"

    def load_weights(self, groups: Sequence[Pointer]) -> list[Value]:
        return [group.load(32) for group in groups]

    def load_activations(self, rows: Sequence[Pointer]) -> list[Value]:
        return [_broadcast_group(rows[0] + self.group * link) for link in range(self.chain)]

    def multiply_add(self, sums: Value, activations: list[Value], weights: list[Value]) -> Value:
        return sums + _widen(functools.reduce(operator.add, map(_multiply_byte_pairs, activations, weights)))


@dataclass(frozen=True, kw_only=True)
class SignTransfer(Dot):
    """Multiplies |w| by the signed activation, complemented where w < 0.

    Two such products lie in -32768..32512, so nothing saturates. Unlike negation, the complement also
    works for -128: |w| * ~a = w * a + w.
    """

    rows: int
    vectors: int
    cost: float
    weight_offset: int = 0

    lanes = 8
    activations = I8
    adds_negative_weights = True

    def __str__(self) -> str:
        return "sign transfer"

    def load_weights(self, groups: Sequence[Pointer]) -> tuple[Value, Value]:
        weights = groups[0].load(32) ^ -self.weight_offset
        return abs(weights), weights >> 7

    def load_activations(self, rows: Sequence[Pointer]) -> Value:
        return _broadcast_group(rows[0])

    def multiply_add(self, sums: Value, activations: Value, weights: tuple[Value, Value]) -> Value:
        magnitudes, signs = weights
        return sums + _widen(_multiply_byte_pairs(magnitudes, activations ^ signs))


@dataclass(frozen=True)
class WordPairs(Dot):
    lanes = 8
    rows = 6
    vectors = 2
    activations = weights = I16
    group = 2
    cost = 1.25

    def load_weights(self, groups: Sequence[Pointer]) -> Value:
        return groups[0].load(16)

    def load_activations(self, rows: Sequence[Pointer]) -> Value:
        return _broadcast_group(rows[0]).view(I16)

    def multiply_add(self, sums: Value, activations: Value, weights: Value) -> Value:
        return sums + _multiply_word_pairs(activations, weights)


@dataclass(frozen=True)
class NibbleSums(BlockDot):
    """A channel's two int16 lanes hold a whole span of 4-bit products, since 16 * 15 * 127 is 30,480."""

    def weights(self, codes: Value) -> Value:
        return codes.view(U8)

    def begin(self, sums: Value) -> Value:
        return jit.constant(I16.x(16), 0)

    def multiply_add(self, running: Value, activations: Value, weights: Value) -> Value:
        return running + _multiply_byte_pairs(weights, activations.view(I8))

    def end(self, sums: Value, running: Value) -> Value:
        return sums + _widen(running)


@dataclass(frozen=True)
class SignedMagnitudes(BlockDot):
    """Moves each centred code's sign to its activation. Two such products are within 2 * 128 * 127."""

    weight_offset: int = 128

    def weights(self, codes: Value) -> tuple[Value, Value]:
        centred = codes.view(I8) ^ -128
        return abs(centred), centred

    def multiply_add(self, running: Value, activations: Value, weights: tuple[Value, Value]) -> Value:
        signed = jit.intrinsic("x86.avx2.psign.b", I8.x(32), activations.view(I8), weights[1])
        return running + _widen(_multiply_byte_pairs(weights[0], signed))


@dataclass(frozen=True)
class Avx2(Isa):
    name = "avx2"
    lanes = 8
    float_tile = (6, 2)
    finishes_in_registers = rounds_to_integers = True
    word_dot: ClassVar[Dot | None] = WordPairs()
    dots: ClassVar[tuple[Dot, ...]] = (
        SignTransfer(rows=4, vectors=2, cost=1.25, weight_offset=128),
        SignTransfer(rows=8, vectors=1, cost=1.25),
        Int16Sums(chain=1, cost=1.0),
        Int16Sums(chain=2, cost=0.83),
    )

    @property
    def target(self) -> Target:
        return Target("x86_64", "x86-64-v3", X86_64_V3)

    def block_dot(self, bits: int) -> BlockDot:
        return NibbleSums(self, rows=4) if bits == 4 else SignedMagnitudes(self, rows=4)

    def saturate(self, value: Value, codes: Type) -> Value:
        return saturate_by_packing(value, codes, 8) if value.type.lanes in (16, 32) else super().saturate(value, codes)

    def look_up(self, table: Pointer, indices: Value) -> Value:
        return _look_up_32(table, indices) if indices.type.lanes == 32 else super().look_up(table, indices)

    def multiply_byte_pairs(self, unsigned: Value, signed: Value) -> Value:
        return _multiply_byte_pairs(unsigned, signed)

    def multiply_pairs(self, a: Value, b: Value) -> Value:
        return _multiply_word_pairs(a, b) if a.type.lanes == 16 else super().multiply_pairs(a, b)
