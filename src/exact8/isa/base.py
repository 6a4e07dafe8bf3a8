"""The boundary between the loop nests and an instruction set.

Loop nests are written against `Isa`, `Dot` and `BlockDot` alone. Every primitive has a definition here in
plain IR. A back end overrides those that it has a better instruction for, and must give the same bits.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from exact8 import jit
from exact8.jit import F16, F32, I8, I16, I32, U8, U16, Operand, Pointer, Target, Type, Value


class Dot(ABC):
    """The instructions that multiply a register tile of activations by weights. Subclasses are frozen dataclasses.

    Weights are packed in panels of `lanes * vectors` channels. A panel holds `group` consecutive
    weights of each channel in turn, then the next `group` of each, and so on along K.
    """

    lanes: int
    """Channels in one accumulator."""
    rows: int
    """Rows in the register tile."""
    vectors: int
    """Accumulators across the register tile."""
    activations: Type = U8
    """The codes that it multiplies. Others are shifted by 128 on their way in."""
    weights: Type = I8
    weight_offset: int = 0
    """What `load_weights` expects to find added to each weight: 0, or 128 to share its panels with long chains."""
    sums: Type = I32
    group: int = 4
    chain: int = 1
    """Groups consumed by one `multiply_add`."""
    stacked_rows: int = 1
    """Rows that share one accumulator, as in a matrix-multiply instruction."""
    sums_in_int16: bool = False
    """If set, the products of weights 0 and 1 of each group in a chain meet in one int16, and so do those
    of 2 and 3. So it is exact only for weights that cannot overflow that."""
    adds_negative_weights: bool = False
    """If set, each sum comes out with its channel's negative weights added."""
    is_one_instruction: bool = False
    """Whether `multiply_add` is."""
    cost: float = 1.0
    """Time for 32 products, in the unit of this instruction set's other costs."""

    @property
    def channels(self) -> int:
        return self.lanes * self.vectors

    @property
    def depth(self) -> int:
        """How far one `multiply_add` moves along K."""
        return self.group * self.chain

    def narrowed(self, vectors: int) -> Dot:
        """For a matrix's last panel, whose columns fill so many vectors. By default that is padded to a whole one."""
        return self

    def for_one_row(self) -> Dot:
        """Without the tile's other rows, if starting them has been measured to matter."""
        return self

    @abstractmethod
    def load_weights(self, groups: Sequence[Pointer]) -> Any:
        """Load one accumulator's weights, from one address for each group of the chain."""

    @abstractmethod
    def load_activations(self, rows: Sequence[Pointer]) -> Any:
        """Load `depth` activations from each of `stacked_rows` rows."""

    @abstractmethod
    def multiply_add(self, sums: Value, activations: Any, weights: Any) -> Value: ...

    def zero(self) -> Value:
        return self.stack([jit.constant(self.sums.x(self.lanes), 0)] * self.stacked_rows)

    def stack(self, rows: Sequence[Value]) -> Value:
        """The accumulator that starts from these sums, one vector for each stacked row."""
        return jit.concatenate(rows)

    def unstack(self, sums: Value) -> Sequence[Value]:
        return sums.split(self.lanes)


@dataclass(frozen=True)
class BlockDot:
    """Multiplies the unsigned codes of block-quantized weights by activations from -127 to 127.

    Operands are int32 lanes of four bytes: a channel's own codes, and the same activations in every lane. This one
    widens them to int16.
    """

    isa: Isa
    rows: int = 2
    vectors: int = 2
    """Of the register tile. It is even, as two vectors of 4-bit codes share their bytes."""
    weight_offset: int = 0
    """What `weights` takes off each code."""

    SPAN: ClassVar[int] = 32
    """The most products of one channel between `begin` and `end`."""

    def weights(self, codes: Value) -> Any:
        pairs = codes.view(U16)
        return (pairs & 0xFF).view(I16), (pairs >> 8).view(I16)

    def begin(self, sums: Value) -> Value:
        return sums

    def multiply_add(self, running: Value, activations: Value, weights: Any) -> Value:
        pairs, (even, odd) = activations.view(I16), weights
        return running + self.isa.multiply_pairs((pairs << 8) >> 8, even) + self.isa.multiply_pairs(pairs >> 8, odd)

    def end(self, sums: Value, running: Value) -> Value:
        """`sums` is what `begin` was given."""
        return running


@dataclass(frozen=True)
class LaneBlockDot(BlockDot):
    """For an instruction set that has a `lane_dot`."""

    def weights(self, codes: Value) -> Value:
        return codes

    def multiply_add(self, running: Value, activations: Value, weights: Value) -> Value:
        assert self.isa.lane_dot
        return self.isa.lane_dot.multiply_add(running, weights, activations)


@dataclass(frozen=True)
class Isa(ABC):
    name: ClassVar[str]
    lanes: ClassVar[int]
    """32-bit lanes in a vector register."""
    dots: ClassVar[tuple[Dot, ...]]
    """For 8-bit codes, of which at least one never `sums_in_int16`."""

    float_tile: ClassVar[tuple[int, int]]
    """The rows and vectors of a float32 matmul's register tile."""

    slice_bytes: ClassVar[int] = 24 << 10
    """The weights that every tile of a block of rows reads in turn. By default they fit the first-level cache."""

    word_dot: ClassVar[Dot | None] = None
    """For int16 operands, where Winograd's convolution can beat the direct one."""

    lane_dot: ClassVar[Dot | None] = None
    """One whose `multiply_add` also takes four uint8 activations of each lane's own, as an int32."""
    has_fma: ClassVar[bool] = True
    rounds_to_integers: ClassVar[bool] = False
    """Whether one instruction takes a float32 to the nearest int32."""
    has_masks: ClassVar[bool] = False
    """Whether loads and stores of some lanes, of any type, cost no more than whole ones."""
    finishes_in_registers: ClassVar[bool] = False
    """Whether a short output stage has been measured to be faster inside the loop that makes the sums."""

    @property
    def float_dot(self) -> Dot:
        return FloatDot(self, *self.float_tile)

    @property
    def narrower(self) -> Isa:
        """With vectors half as long, if it has such, for layers whose channels cannot fill whole ones."""
        return self

    def block_dot(self, bits: int) -> BlockDot:
        """For codes of 4 or 8 bits."""
        return BlockDot(self)

    @property
    @abstractmethod
    def target(self) -> Target: ...

    def fma(self, a: Value, b: Operand, c: Operand) -> Value:
        """`a * b + c` in float32, rounded once."""
        a, b, c = jit.unify(a, b, c)
        return jit.intrinsic(f"fma.{a.type.suffix}", a.type, a, b, c)

    def widen_half(self, bits: Value) -> Value:
        """float16, given as its bits, to float32."""
        return bits.view(F16).to(F32)

    def narrow_half(self, value: Value) -> Value:
        """float32 to the bits of the nearest float16."""
        return value.to(F16).view(jit.U16)

    def nearest_int32(self, value: Value) -> Value:
        """Half to even, for magnitudes under 2^31, if it `rounds_to_integers`."""
        whole = I32.x(value.type.lanes)
        return jit.intrinsic(f"lrint.{whole.suffix}.{value.type.suffix}", whole, value)

    def saturate(self, value: Value, codes: Type) -> Value:
        """int32 to the nearest value of an 8-bit type."""
        return jit.clamp(value, *codes.limits).to(codes)

    def look_up(self, table: Pointer, indices: Value) -> Value:
        """For uint8 indices into 256 bytes."""
        return jit.concatenate(
            [table[index] for index in indices.split(1)] if indices.type.lanes > 1 else [table[indices]]
        )

    def multiply_byte_pairs(self, unsigned: Value, signed: Value) -> Value:
        """Multiply uint8 by int8 lanes, and add each pair of neighbouring products, whose sum fits int16."""
        products = unsigned.to(I16) * signed.to(I16)
        return products[0::2] + products[1::2]

    def multiply_pairs(self, a: Value, b: Value) -> Value:
        """Multiply int16 lanes, and add each pair of neighbouring products in int32."""
        products = a.to(I32) * b.to(I32)
        return products[0::2] + products[1::2]


@dataclass(frozen=True)
class FloatDot(Dot):
    """float32. Each sum takes its products in order of K, so no choice of tile changes a bit."""

    isa: Isa
    rows: int
    vectors: int

    activations = weights = sums = F32
    group = 1

    def __post_init__(self) -> None:
        self.__dict__.update(lanes=self.isa.lanes, is_one_instruction=self.isa.has_fma)

    def __str__(self) -> str:
        return "float32 FMA"

    def narrowed(self, vectors: int) -> Dot:
        return replace(self, vectors=vectors)

    def load_weights(self, groups: Sequence[Pointer]) -> Value:
        return groups[0].load(self.lanes)

    def load_activations(self, rows: Sequence[Pointer]) -> Value:
        return rows[0].load().splat(self.lanes)

    def multiply_add(self, sums: Value, activations: Value, weights: Value) -> Value:
        return self.isa.fma(activations, weights, sums)
