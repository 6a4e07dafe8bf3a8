"""The operators whose weights have 4 or 8 bits, and a scale for each block."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from exact8.kernels.blocks.layout import MAX_BLOCK
from exact8.numerics import Shape, ceil_div, is_float

from ..registry import Quantizations, one_of, operator, positive
from ..tracing import blocks, movement
from ..tracing.blocks import BlockDequantized
from ..tracing.tensor import BOOL, FLOAT32, INT64, UINT8, Tensor, apply, normalize_axis, require
from .quantization import block_constant

_INTEGER_SUMS = 4


def _block_problem(given: Mapping[str, Any]) -> str | None:
    size = given.get("block_size", 16)
    is_sound = 16 <= size <= MAX_BLOCK and size & size - 1 == 0
    return None if is_sound else f"block_size is {size}, and must be a power of two from 16 to {MAX_BLOCK}"


_CHECKS = (one_of("bits", (4, 8)), _block_problem)


def _check_constant(name: str, x: Tensor | None, shape: Shape) -> None:
    """Older files have their scales and zero points flat."""
    if x and x.value is None:
        raise TypeError(f"its {name} must be a constant")
    if x and x.shape not in (shape, (math.prod(shape),)):
        raise ValueError(f"its {name} has shape {x.shape}, where {shape} is needed")


def _check_parameters(scales: Tensor, zero_points: Tensor | None, shape: Shape, bits: int) -> None:
    if not is_float(scales.dtype) or scales.dtype.itemsize > FLOAT32.itemsize:
        raise TypeError(f"its scales must be float32 or a half type, not {scales.dtype}")
    if zero_points and zero_points.dtype not in (UINT8, scales.dtype):
        raise TypeError(f"its zero points must be uint8 or {scales.dtype}, not {zero_points.dtype}")
    _check_constant("scales", scales, shape)
    is_packed = zero_points and zero_points.dtype == UINT8
    _check_constant("zero_points", zero_points, (*shape[:-1], ceil_div(shape[-1] * bits, 8)) if is_packed else shape)


@operator(
    "com.microsoft.MatMulNBits", unsupported=("g_idx", "weight_prepacked"),
    checks=[*_CHECKS, one_of("accuracy_level", range(5)), positive("K"), positive("N")],
)  # fmt: skip
def matmul_n_bits(
    a: Tensor, b: Tensor, scales: Tensor, zero_points: Tensor | None = None, g_idx: Tensor | None = None,
    bias: Tensor | None = None, *, K: int, N: int, block_size: int, bits: int = 4, accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:  # fmt: skip
    require(UINT8, b)
    count = ceil_div(K, block_size)
    _check_constant("B", b, (N, count, block_size * bits // 8))
    _check_parameters(scales, zero_points, (N, count), bits)
    if bias and bias.shape != (N,):
        raise ValueError(f"its bias has shape {bias.shape}, where {(N,)} is needed")
    panels = blocks.packed_rows(b, scales, zero_points, N, K, bits, block_size)
    y = blocks.block_matmul(a, panels, has_integer_sums=accuracy_level == _INTEGER_SUMS)
    return y + bias if bias else y


@operator("com.microsoft.GatherBlockQuantized", checks=_CHECKS)
def gather_block_quantized(
    data: Tensor, indices: Tensor, scales: Tensor, zero_points: Tensor | None = None, *, bits: int = 4,
    block_size: int = 128, gather_axis: int = 0, quantize_axis: int = 1,
) -> Tensor:  # fmt: skip
    """For uint8 data. The reader spells the one for int4 and uint4 as `exact8.GatherOrZero` of a dequantization."""
    require(UINT8, data)
    axes = normalize_axis(gather_axis, data.rank), normalize_axis(quantize_axis, data.rank)
    if data.rank < 2 or axes != (0, data.rank - 1) or not data.size:
        raise ValueError(f"uint8 data of shape {data.shape} needs gather_axis 0 and blocks along another, last axis")
    (length, *between), depth = data.shape[:-1], data.shape[-1] * 8 // bits
    _check_constant("data", data, data.shape)
    _check_parameters(scales, zero_points, (length, *between, ceil_div(depth, block_size)), bits)
    each, rows = math.prod(between), _positions(indices)
    if between:  # Clamped, so that the product cannot wrap into range.
        rows = apply("clamp", rows, -length - 1, length).reshape((*rows.shape, 1)) * each + Tensor.counting(each)
    panels = blocks.packed_rows(data, scales, zero_points, length * each, depth, bits, block_size)
    return blocks.look_up(panels, rows, checks_indices=False).reshape((*indices.shape, *between, depth))


@operator("exact8.GatherOrZero", takes_codes=Quantizations.ANY)
def gather_or_zero(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    """An index that is out of range gives zeros."""
    axis, rows = normalize_axis(axis, x.rank), _positions(indices)
    if isinstance(x, BlockDequantized) and axis == 0 and (panels := x.panels(0)):
        return blocks.look_up(panels, rows, checks_indices=False)
    inside = apply("clamp", rows, -x.shape[axis], x.shape[axis] - 1)
    is_kept = apply("equal", inside, rows, dtype=BOOL).reshape((*rows.shape, *(1,) * (x.rank - 1 - axis)))
    return apply("where", is_kept, movement.gather(x, inside, axis), 0, mixed=True)


def _positions(indices: Tensor) -> Tensor:
    if indices.dtype.kind != "i":
        raise TypeError(f"indices must be signed integers, not {indices.dtype}")
    return indices.to(INT64)


@operator("exact8.DequantizeHalfBytes", elementwise=True, makes_codes=True)
def dequantize_half_bytes(
    x: Tensor, scale: Tensor, zero_point: Tensor | None = None, *, shape: Sequence[int], is_signed: int, axis: int = 1,
    block_size: int = 0, output_dtype: int = 0,
) -> Tensor:  # fmt: skip
    """DequantizeLinear of an int4 or uint4 constant, which the reader leaves as flat bytes, like its zero point."""
    if any(part and part.value is None for part in (x, scale, zero_point)):
        raise TypeError("4-bit codes and their scale must be constants")
    if zero_point and zero_point.size != ceil_div(scale.size, 2):
        raise ValueError(f"its zero point does not fit a scale of shape {scale.shape}")
    return block_constant(x, scale, zero_point, tuple(shape), 4, bool(is_signed), axis, block_size)
