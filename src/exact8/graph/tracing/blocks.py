"""Block-quantized weights while a plan is traced. They stay packed if a matmul or a look-up reads them."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from exact8.jit import F32
from exact8.kernels.blocks.layout import GROUP, BlockMatrix, BlockPanels, pack_blocks
from exact8.kernels.blocks.multipliers import block_weights
from exact8.kernels.formula.terms import accumulator
from exact8.kernels.matmul.operands import RightOperand
from exact8.kernels.moves.gather import Fault
from exact8.numerics import Array, Shape, ceil_div, round_up
from exact8.plan.layout import is_identity
from exact8.plan.memory import check_size
from exact8.plan.operations import BlockLookUp, MatrixProduct
from exact8.runtime import Ref

from .quantized import Structured
from .tensor import FLOAT32, INT64, Tensor, require
from .trace import Trace

T = TypeVar("T")

_NOT_QUANTIZED = "the model does not quantize its input"


def unpacked_halves(packed: Array) -> Array:
    """Two uint8 codes from each byte along the last axis, the low half first."""
    spread = packed.astype("<u2", order="C")
    spread |= spread << 4
    spread &= 0x0F0F
    return spread.view(np.uint8)


def _packed_halves(codes: Array) -> Array:
    even = np.pad(codes, [(0, 0), (0, 1)]) if codes.shape[1] % 2 else codes
    packed: Array = even[:, 0::2] | even[:, 1::2] << 4
    return packed


def _addresses(*sources: Tensor | None) -> Hashable | None:
    """None unless all are the model's own, and so stay where they are."""
    views = [x.stored() if x and x.is_static else None for x in sources]
    if any(x and not view for x, view in zip(sources, views, strict=True)):
        return None
    return tuple([view and (view.ref.offset, view.dtype, view.size, view.is_dense or view.strides) for view in views])


def _once(key: tuple[Hashable, ...], sources: Sequence[Tensor | None], make: Callable[[], T]) -> T:
    addresses = _addresses(*sources)
    return make() if addresses is None else Trace.current().remember((*key, addresses), make)


def packed_rows(
    codes: Tensor, scales: Tensor, zero_points: Tensor | None, channels: int, depth: int, bits: int, block: int
) -> BlockPanels:
    """From constants that have a row of bytes for each channel. So have zero points, unless they are floats.

    Their sizes have been checked.
    """

    def rows_of(x: Tensor) -> Array:
        assert x.value is not None
        return x.value.reshape(channels, x.size // max(channels, 1))

    def pack() -> BlockPanels:
        zeros = rows_of(zero_points) if zero_points else None
        if zeros is not None and zeros.dtype == np.uint8 and bits == 4:
            zeros = unpacked_halves(zeros)[:, : ceil_div(depth, block)]
        matrix = BlockMatrix(bits, depth, block, rows_of(codes).__getitem__, rows_of(scales), zeros)
        return pack_blocks(Trace.current().isa, matrix)

    return _once(("block rows", channels, depth, bits, block), (codes, scales, zero_points), pack)


@dataclass(frozen=True, eq=False)
class BlockConstant:
    """The constant operands of a DequantizeLinear. Codes and zero points of 4 bits are flat, two in each byte."""

    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None
    shape: Shape
    bits: int
    is_signed: bool
    blocks: Shape
    """Along each axis, how many elements share a scale. The parameters' sizes have been checked against it."""

    def suits_channels_along(self, axis: int) -> bool:
        if len(self.shape) != 2 or 0 in self.shape:
            return False
        block, depth = self.blocks[1 - axis], self.shape[1 - axis]
        return self.blocks[axis] in (1, self.shape[axis]) and (block >= depth or block % (2 * GROUP) == 0)

    def panels(self, channel_axis: int) -> BlockPanels:
        return self._once(channel_axis, lambda: pack_blocks(Trace.current().isa, self._matrix(channel_axis)))

    def dequantized(self) -> Array:
        def dequantize() -> Array:
            check_size(FLOAT32, self.shape)
            scales, zeros = self._parameters()
            places = np.ix_(*[np.arange(size) // block for size, block in zip(self.shape, self.blocks, strict=True)])
            steps = self._unsigned(self.codes, self.shape).astype(FLOAT32) - zeros[places]
            return np.asarray(steps * scales.astype(FLOAT32)[places])

        return self._once("floats", dequantize)

    def _once(self, purpose: Hashable, make: Callable[[], T]) -> T:
        key = ("blocks", purpose, self.shape, self.bits, self.is_signed, self.blocks)
        return _once(key, (self.codes, self.scale, self.zero_point), make)

    def _unsigned(self, codes: Tensor, shape: Shape) -> Array:
        """Signed codes gain the middle one."""
        assert codes.value is not None
        flat = codes.value.reshape(-1).view(np.uint8)
        flat = unpacked_halves(flat)[: math.prod(shape)] if self.bits == 4 else flat
        return (flat ^ np.uint8(1 << self.bits - 1) if self.is_signed else flat).reshape(shape)

    def _parameters(self) -> tuple[Array, Array]:
        assert self.scale.value is not None
        shape = tuple(map(ceil_div, self.shape, self.blocks))
        zeros = np.full(shape, self.is_signed << self.bits - 1, np.uint8)
        return self.scale.value.reshape(shape), self._unsigned(self.zero_point, shape) if self.zero_point else zeros

    def _matrix(self, axis: int) -> BlockMatrix:
        codes, scales, zeros = (
            np.moveaxis(x, axis, 0) for x in (self._unsigned(self.codes, self.shape), *self._parameters())
        )
        channels, depth = codes.shape
        scales, zeros = (np.broadcast_to(x, (channels, x.shape[1])) for x in (scales, zeros))
        block = round_up(min(self.blocks[1 - axis], depth), 2 * GROUP)
        rows = (lambda part: _packed_halves(codes[part])) if self.bits == 4 else codes.__getitem__
        return BlockMatrix(self.bits, depth, block, rows, scales, zeros)


class BlockDequantized(Structured):
    def __init__(self, constant: BlockConstant, *, is_transposed: bool = False) -> None:
        super().__init__(FLOAT32, constant.shape[::-1] if is_transposed else constant.shape)
        self._constant, self._is_transposed = constant, is_transposed

    def panels(self, channel_axis: int) -> BlockPanels | None:
        """None if its blocks do not lie along the other axis of a matrix."""
        axis = 1 - channel_axis if self._is_transposed else channel_axis
        return self._constant.panels(axis) if self._constant.suits_channels_along(axis) else None

    def _lower(self) -> Tensor:
        values = self._constant.dequantized()
        return Tensor.constant(values.T if self._is_transposed else values, is_static=self._constant.codes.is_static)

    def settle(self) -> None:
        """It is a constant."""

    def transpose(self, axes: Sequence[int]) -> Tensor:
        if is_identity(axes):
            return self
        if self.rank != 2:
            return super().transpose(axes)
        return BlockDequantized(self._constant, is_transposed=not self._is_transposed)


def block_matmul(a: Tensor, panels: BlockPanels, *, has_integer_sums: bool) -> Tensor:
    """`a` times the transpose of the matrix, whose rows are channels."""
    require(FLOAT32, a)
    if not a.rank or a.shape[-1] != panels.depth:
        raise ValueError(f"cannot multiply matrices of shapes {a.shape} and {(panels.depth, panels.channels)}")
    if a.rank == 1:
        row = block_matmul(a.reshape((1, panels.depth)), panels, has_integer_sums=has_integer_sums)
        return row.reshape((panels.channels,))
    weights = RightOperand(block_weights(panels, has_integer_sums=has_integer_sums))
    producer = MatrixProduct(a.plain().dense(), weights, (), why_float="" if has_integer_sums else _NOT_QUANTIZED)
    return Tensor.produced(accumulator(F32), FLOAT32, (*a.shape[:-1], panels.channels), producer)


def look_up(panels: BlockPanels, indices: Tensor, *, checks_indices: bool) -> Tensor:
    """Rows of the matrix. Unless it is checked, an index that is out of range gives zeros."""
    trace = Trace.current()
    out = trace.allocate(FLOAT32, (*indices.shape, panels.depth))
    if out.size:
        fault = trace.new_fault() if checks_indices else Fault(Ref(), 0)
        trace.add(BlockLookUp(panels, indices.to(INT64).dense(), out.ref, fault))
    return Tensor.of(out)
