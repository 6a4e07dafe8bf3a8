"""How block-quantized weights lie in memory, for the kernels that read them and for NumPy, which packs them.

A panel holds some channels, one in each lane of a few vectors. For each block in turn it has the codes, the scales and
any zero points. The codes come in *groups* of four along K: [group][channel][4]. With 4 bits, a byte's low half belongs
to an even vector, and its high half to the next one.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from exact8.isa import Isa
from exact8.jit import F32, I32, U16, U32, Pointer, Type, Value
from exact8.numerics import Array, ceil_div, round_up
from exact8.runtime import weight_memory

GROUP = 4
MAX_BLOCK = 1 << 16
"""So many products of 255 and 127 fit in int32."""

_CHUNK_BYTES = 256 << 10

ScaleType = Literal["float32", "float16", "bfloat16"]


class BlockMatrix(NamedTuple):
    """`(code - zero_point) * scale`, for [channels, depth] unsigned codes in blocks along the depth."""

    bits: int
    depth: int
    block: int
    """A multiple of `GROUP`."""
    codes: Callable[[slice], Array]
    """Gives some channels as uint8 rows, low half first. What lies past the depth may be missing, or anything."""
    scales: Array
    """[channels, blocks], of any float type."""
    zero_points: Array | None
    """Like the scales, or uint8. By default the middle code."""


@dataclass(frozen=True)
class BlockLayout:
    isa: Isa
    bits: int
    block: int
    scales: ScaleType
    zero_points: Type | None

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    @property
    def vectors(self) -> int:
        return self.isa.block_dot(self.bits).vectors

    @property
    def channels(self) -> int:
        return self.vectors * self.isa.lanes

    @property
    def group_bytes(self) -> int:
        return self.channels * GROUP * self.bits // 8

    @property
    def scales_at(self) -> int:
        return self.block // GROUP * self.group_bytes

    @property
    def zero_points_at(self) -> int:
        return self.scales_at + self.channels * (F32 if self.scales == "float32" else U16).size

    @property
    def block_bytes(self) -> int:
        return self.zero_points_at + (self.channels * self.zero_points.size if self.zero_points else 0)

    def load_codes(self, group: Pointer) -> list[Value]:
        """For each vector, int32 lanes of four codes, a byte each."""
        lanes = self.isa.lanes
        words = [(group.view(I32) + at).load(lanes) for at in range(0, self.group_bytes // I32.size, lanes)]
        if self.bits == 8:
            return words
        return [half & 0x0F0F0F0F for word in words for half in (word, (word.view(U32) >> 4).view(I32))]

    def load_scales(self, block: Pointer, channel: Value | int, lanes: int) -> Value:
        if self.scales == "float32":
            return ((block + self.scales_at).view(F32) + channel).load(lanes)
        bits = ((block + self.scales_at).view(U16) + channel).load(lanes)
        return self.isa.widen_half(bits) if self.scales == "float16" else (bits.to(U32) << 16).view(F32)

    def load_zero_points(self, block: Pointer, channel: Value | int, lanes: int) -> Value | int:
        """As int32 or float32."""
        if self.zero_points is None:
            return self.middle
        values = ((block + self.zero_points_at).view(self.zero_points) + channel).load(lanes)
        return values if self.zero_points == F32 else values.to(I32)

    def dequantize(self, codes: Value, zero_points: Value | int, scales: Value) -> Value:
        """From one int32 code in each lane."""
        return (codes.to(F32) - zero_points if self.zero_points == F32 else (codes - zero_points).to(F32)) * scales


@dataclass(frozen=True, eq=False)
class BlockPanels:
    layout: BlockLayout
    channels: int
    depth: int
    data: Array
    """uint8 [panels, blocks, bytes]."""


def pack_blocks(isa: Isa, matrix: BlockMatrix) -> BlockPanels:
    """Scales take 16 bits if none of them loses a bit by it, as where the float model had 16."""
    (channels, blocks), zero_points = matrix.scales.shape, matrix.zero_points
    if zero_points is not None and zero_points.dtype != np.uint8:
        zero_points = zero_points.astype(np.float32)
    elif zero_points is not None and (zero_points == 1 << matrix.bits - 1).all():
        zero_points = None
    scale_type, scales = _narrowest(matrix.scales)
    zero_type = None if zero_points is None else Type.of(zero_points.dtype)
    layout = BlockLayout(isa, matrix.bits, matrix.block, scale_type, zero_type)

    width, row_bytes = layout.channels, blocks * matrix.block * matrix.bits // 8
    shape = ceil_div(channels, width), blocks, layout.block_bytes
    data = weight_memory(shape[0] * blocks * shape[2]).reshape(shape)
    step = max(_CHUNK_BYTES // max(width * row_bytes, 1), 1)
    for first in range(0, shape[0] if blocks else 0, step):
        panels, rows = data[first : first + step], slice(first * width, (first + step) * width)
        codes = _padded(matrix.codes(rows)[:, :row_bytes], len(panels) * width, row_bytes)
        codes = _halves_by_vector(codes, isa.lanes) if matrix.bits == 4 else codes
        groups = codes.view(np.uint32).reshape(len(panels), -1, blocks, matrix.block // GROUP).transpose(0, 2, 3, 1)
        panels[..., : layout.scales_at].view(np.uint32).reshape(groups.shape)[...] = groups
        for start, end, values in (
            (layout.scales_at, layout.zero_points_at, scales),
            (layout.zero_points_at, layout.block_bytes, zero_points),
        ):
            if values is not None:
                by_panel = _padded(values[rows], round_up(len(values[rows]), width), blocks).reshape(-1, width, blocks)
                panels[..., start:end].view(values.dtype)[...] = by_panel.transpose(0, 2, 1)
    return BlockPanels(layout, channels, matrix.depth, data)


def _narrowest(scales: Array) -> tuple[ScaleType, Array]:
    wide = np.ascontiguousarray(scales, np.float32)
    halves = wide.view(np.uint16)
    if not halves[:, 0::2].any():
        return "bfloat16", halves[:, 1::2]
    with np.errstate(all="ignore"):
        is_half = not (halves[:, 0::2] & 0x1FFF).any() and np.array_equal(wide.astype(np.float16), wide)
    return ("float16", wide.astype(np.float16)) if is_half else ("float32", wide)


def _padded(values: Array, rows: int, columns: int) -> Array:
    if values.shape == (rows, columns):
        return np.ascontiguousarray(values)
    return np.ascontiguousarray(np.pad(values, [(0, rows - values.shape[0]), (0, columns - values.shape[1])]))


def _halves_by_vector(codes: Array, lanes: int) -> Array:
    """From two codes of one channel in each byte, to one code of each of two channels."""
    spread = codes.astype(np.uint16)
    spread |= spread << 4
    spread &= 0x0F0F
    pairs = spread.reshape(-1, 2, lanes, codes.shape[1])
    joined: Array = pairs[:, 0] | pairs[:, 1] << 4
    return joined.view(np.uint8)
