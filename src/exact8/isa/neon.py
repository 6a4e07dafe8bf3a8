"""64-bit Arm: plain NEON, then with the dot-product extension, then with the int8 matrix multiply."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from exact8 import jit
from exact8.jit import I8, I16, I32, I64, U8, Pointer, Target, Type, Value

from .base import BlockDot, Dot, Isa


def _neon(name: str, result: Type, *arguments: Value) -> Value:
    return jit.intrinsic(f"aarch64.neon.{name}", result, *arguments)


@dataclass(frozen=True)
class SmullSadalp(Dot):
    """Widens each product to int16, where one always fits, and adds neighbours into int32.

    So a channel has two accumulator lanes until the end.
    """

    lanes = 4
    rows = 4
    vectors = 2
    activations = I8

    def __str__(self) -> str:
        return "smull and sadalp"

    def load_weights(self, groups: Sequence[Pointer]) -> list[Value]:
        return [groups[0].load(8), (groups[0] + 8).load(8)]

    def load_activations(self, rows: Sequence[Pointer]) -> Value:
        return rows[0].view(I32).load().splat(2).view(I8)

    def multiply_add(self, sums: Value, activations: Value, weights: list[Value]) -> Value:
        products = [_neon("smull.v8i16", I16.x(8), activations, half) for half in weights]
        return sums + jit.concatenate([_neon("saddlp.v4i32.v8i16", I32.x(4), half) for half in products])

    def stack(self, rows: Sequence[Value]) -> Value:
        return jit.concatenate(jit.interleave(rows[0], jit.constant(I32.x(4), 0)))

    def unstack(self, sums: Value) -> Sequence[Value]:
        return [_neon("addp.v4i32", I32.x(4), *sums.split(4))]


@dataclass(frozen=True)
class Sdot(Dot):
    """One load brings four groups of a row, and `sdot` picks each by lane."""

    lanes = 4
    rows = 8
    vectors = 2
    chain = 4
    activations = I8

    def __str__(self) -> str:
        return "sdot"

    def load_weights(self, groups: Sequence[Pointer]) -> list[Value]:
        return [group.load(16) for group in groups]

    def load_activations(self, rows: Sequence[Pointer]) -> list[Value]:
        groups = rows[0].view(I32).load(self.chain)
        return [jit.shuffle(groups, groups, [link] * 4).view(I8) for link in range(self.chain)]

    def multiply_add(self, sums: Value, activations: list[Value], weights: list[Value]) -> Value:
        for a, w in zip(activations, weights, strict=True):
            sums = _neon("sdot.v4i32.v16i8", sums.type, sums, w, a)
        return sums


@dataclass(frozen=True)
class Usmmla(Dot):
    """One instruction multiplies 2 rows by 2 channels over 8 of K. An accumulator is two such squares."""

    lanes = 4
    rows = 4
    vectors = 4
    group = 8
    chain = 2
    stacked_rows = 2

    def __str__(self) -> str:
        return "usmmla"

    def load_weights(self, groups: Sequence[Pointer]) -> list[list[Value]]:
        return [[group.load(16), (group + 16).load(16)] for group in groups]

    def load_activations(self, rows: Sequence[Pointer]) -> list[Value]:
        return [pair.view(U8) for pair in jit.interleave(*(row.view(I64).load(2) for row in rows))]

    def multiply_add(self, sums: Value, activations: list[Value], weights: list[list[Value]]) -> Value:
        squares = sums.split(4)
        for a, pair in zip(activations, weights, strict=True):
            squares = [_neon("usmmla.v4i32.v16i8", I32.x(4), s, a, w) for s, w in zip(squares, pair, strict=True)]
        return jit.concatenate(squares)

    def stack(self, rows: Sequence[Value]) -> Value:
        return jit.shuffle(rows[0], rows[1], [0, 1, 4, 5, 2, 3, 6, 7])

    def unstack(self, sums: Value) -> Sequence[Value]:
        return [jit.shuffle(sums, sums, lanes) for lanes in ([0, 1, 4, 5], [2, 3, 6, 7])]


@dataclass(frozen=True)
class BlockSdot(BlockDot):
    """`sdot` takes signed bytes, which 4-bit codes are as they stand."""

    rows: int = 4
    vectors: int = 4

    def weights(self, codes: Value) -> Value:
        return codes.view(I8) ^ -self.weight_offset

    def multiply_add(self, running: Value, activations: Value, weights: Value) -> Value:
        return _neon("sdot.v4i32.v16i8", running.type, running, weights, activations.view(I8))


@dataclass(frozen=True)
class Neon(Isa):
    name = "neon"
    lanes = 4
    float_tile = (6, 4)
    dots: ClassVar[tuple[Dot, ...]] = (SmullSadalp(),)

    @property
    def target(self) -> Target:
        return Target("aarch64", features=("neon",))

    def saturate(self, value: Value, codes: Type) -> Value:
        if value.type.lanes % 8:
            return super().saturate(value, codes)
        words = jit.concatenate([_neon("sqxtn.v4i16", I16.x(4), part) for part in value.split(4)])
        narrow = "sqxtun.v8i8" if codes == U8 else "sqxtn.v8i8"
        return jit.concatenate([_neon(narrow, codes.x(8), part) for part in words.split(8)])

    def multiply_pairs(self, a: Value, b: Value) -> Value:
        """Taking the pairs apart first undoes a caller's interleave, and leaves two `smlal`."""
        return a[0::2].to(I32) * b[0::2].to(I32) + a[1::2].to(I32) * b[1::2].to(I32)


@dataclass(frozen=True)
class NeonDot(Neon):
    name = "neon-dot"
    dots: ClassVar[tuple[Dot, ...]] = (Sdot(),)

    @property
    def target(self) -> Target:
        return Target("aarch64", features=("neon", "dotprod"))

    def block_dot(self, bits: int) -> BlockDot:
        return BlockSdot(self, weight_offset=128 * (bits == 8))


@dataclass(frozen=True)
class NeonI8mm(NeonDot):
    name = "neon-i8mm"
    dots: ClassVar[tuple[Dot, ...]] = (Usmmla(),)

    @property
    def target(self) -> Target:
        return Target("aarch64", features=("neon", "dotprod", "i8mm"))
