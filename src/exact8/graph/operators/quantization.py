"""Quantizing and dequantizing, and the integer operators of dynamic quantization."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from exact8.kernels.conv.window import Window
from exact8.kernels.rows.dynamic import RANGES_BYTES
from exact8.kernels.rows.symmetric import DivideRows, DivideSkewedRows
from exact8.numerics import HALVES, DType, Shape, ceil_div
from exact8.plan.operations import RangeQuantization, RowQuantization

from ..registry import operator
from ..tracing import movement, quantized
from ..tracing.blocks import BlockConstant, BlockDequantized
from ..tracing.convolution import integer_convolution
from ..tracing.matmul import integer_matmul
from ..tracing.products import IntegerOperand
from ..tracing.quantized import Dequantized
from ..tracing.tensor import FLOAT32, INT8, INT32, UINT8, Tensor, normalize_axis, require
from ..tracing.trace import Trace
from ..tracing.windows import slides_of
from .convolutions import CONVOLUTION_CHECKS, convolve, taps_of
from .dtypes import dtype_of


def zero_point_or_default(zero_point: Tensor | None, dtype: DType) -> Tensor:
    return Tensor.constant(0, dtype) if zero_point is None else zero_point


def laid_along(parameter: Tensor, shape: Shape, axis: int, block_size: int = 0) -> Tensor:
    """A scale or zero point, shaped to broadcast against a tensor of this shape."""
    if (parameter.rank <= 1 or block_size) and parameter.size == 1:
        return parameter.reshape(())
    axis = normalize_axis(axis, len(shape))
    if block_size > 0:
        if parameter.shape == (*shape[:axis], ceil_div(shape[axis], block_size), *shape[axis + 1 :]):
            if parameter.shape[axis] == 1:
                return parameter
            return movement.gather(parameter, Tensor.constant(np.arange(shape[axis]) // block_size), axis)
    elif parameter.shape == (shape[axis],):
        return parameter.reshape((shape[axis], *(1,) * (len(shape) - 1 - axis)))
    raise ValueError(f"a scale or zero point of shape {parameter.shape} does not fit axis {axis} of shape {shape}")


@operator("QuantizeLinear", "com.microsoft.QuantizeLinear", elementwise=True)
def quantize(
    x: Tensor, scale: Tensor, zero_point: Tensor | None = None, *, axis: int = 1, block_size: int = 0,
    output_dtype: int = 0, precision: int = 0, saturate: int = 1,
) -> Tensor:  # fmt: skip
    zero_point = zero_point_or_default(zero_point, dtype_of(output_dtype) if output_dtype else UINT8)
    parameters = [laid_along(part, x.shape, axis, block_size) for part in (scale, zero_point)]
    return quantized.quantize(x.to(FLOAT32), *parameters)


@operator("DequantizeLinear", "com.microsoft.DequantizeLinear", elementwise=True, makes_codes=True)
def dequantize(
    x: Tensor, scale: Tensor, zero_point: Tensor | None = None, *, axis: int = 1, block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:  # fmt: skip
    if output_dtype and dtype_of(output_dtype) != FLOAT32:
        raise TypeError("it can only dequantize to float32")
    if block_size > 0 and _are_weights(x, scale, zero_point):
        return block_constant(x, scale, zero_point, x.shape, 8, x.dtype == INT8, axis, block_size)
    scale = scale.to(FLOAT32) if scale.dtype in HALVES else scale
    parts = (scale, zero_point_or_default(zero_point, x.dtype))
    return Dequantized(x, *[laid_along(part, x.shape, axis, block_size) for part in parts])


def _are_weights(x: Tensor, scale: Tensor, zero_point: Tensor | None) -> bool:
    is_alike = not zero_point or (zero_point.is_static, zero_point.dtype, zero_point.shape) == (
        True,
        x.dtype,
        scale.shape,
    )
    return x.is_static and x.dtype in (UINT8, INT8) and scale.is_static and is_alike


def block_constant(
    codes: Tensor, scale: Tensor, zero_point: Tensor | None, shape: Shape, bits: int, is_signed: bool, axis: int,
    block_size: int,
) -> Tensor:  # fmt: skip
    """A DequantizeLinear of constants. The zero point fits the scale."""
    if scale.dtype != FLOAT32 and scale.dtype not in HALVES:
        raise TypeError(f"a scale must be float32, not {scale.dtype}")
    blocks = [max(size, 1) for size in shape]
    if scale.size != 1:
        axis = normalize_axis(axis, len(shape))
        blocks = [1] * len(shape) if block_size > 0 else blocks
        blocks[axis] = min(max(block_size, 1), max(shape[axis], 1))
        if scale.shape != (tuple(map(ceil_div, shape, blocks)) if block_size > 0 else (shape[axis],)):
            raise ValueError(f"a scale or zero point of shape {scale.shape} does not fit axis {axis} of shape {shape}")
    if 0 in shape:
        return Tensor.constant(np.empty(shape, FLOAT32))
    return BlockDequantized(BlockConstant(codes, scale, zero_point, shape, bits, is_signed, tuple(blocks)))


@operator("DynamicQuantizeLinear")
def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    require(FLOAT32, x)
    trace, order = Trace.current(), x.natural_order()
    values, ranges = x.dense(order), trace.allocate(UINT8, (RANGES_BYTES,))
    codes, scale, zero_point = (
        trace.allocate(UINT8, x.shape, order),
        trace.allocate(FLOAT32, ()),
        trace.allocate(UINT8, ()),
    )
    trace.add(RangeQuantization(values, ranges.ref, (codes.ref, scale.ref, zero_point.ref)))
    return Tensor.of(codes), Tensor.of(scale), Tensor.of(zero_point)


@operator("exact8.QuantizeRows")
def quantize_rows(x: Tensor, *, is_skewed: int = 0) -> tuple[Tensor, Tensor]:
    require(FLOAT32, x)
    trace, rows = Trace.current(), math.prod(x.shape[: normalize_axis(-1, x.rank)])
    values, codes, scales = x.dense(), trace.allocate(UINT8, x.shape), trace.allocate(FLOAT32, (*x.shape[:-1], 1))
    if rows:
        trace.add(RowQuantization(values, codes.ref, scales, DivideSkewedRows if is_skewed else DivideRows))
    return Tensor.of(codes), Tensor.of(scales)


def per_row(parameter: Tensor) -> Tensor:
    """A parameter of a matmul's left operand. A vector has a value for each row."""
    return parameter.reshape(
        () if parameter.size == 1 else (parameter.size, 1) if parameter.rank == 1 else parameter.shape
    )


def per_column(parameter: Tensor) -> Tensor:
    return parameter.reshape(()) if parameter.size == 1 else parameter


@operator("MatMulInteger")
def matmul_integer(
    a: Tensor, b: Tensor, a_zero_point: Tensor | None = None, b_zero_point: Tensor | None = None
) -> Tensor:
    return integer_matmul(
        IntegerOperand(a, per_row(zero_point_or_default(a_zero_point, a.dtype))),
        IntegerOperand(b, per_column(zero_point_or_default(b_zero_point, b.dtype))),
    )


@operator("com.microsoft.MatMulInteger16")
def matmul_integer_16(a: Tensor, b: Tensor) -> Tensor:
    """As four products of bytes. The sums wrap."""
    if any(x.dtype.kind not in "iu" or x.dtype.itemsize != 2 for x in (a, b)):
        raise TypeError(f"its inputs must be 16-bit integers, not {a.dtype} and {b.dtype}")
    dtype = np.dtype(np.uint32) if a.dtype.kind == b.dtype.kind == "u" else INT32
    (a_high, a_low), (b_high, b_low) = _bytes_of(a), _bytes_of(b)
    middle = integer_matmul(a_high, b_low) + integer_matmul(a_low, b_high)
    return ((integer_matmul(a_high, b_high) * 256 + middle) * 256 + integer_matmul(a_low, b_low)).to(dtype)


def _bytes_of(x: Tensor) -> list[IntegerOperand]:
    """The high one, which has any sign, and the low one."""
    x.settle()
    low = x.to(UINT8)
    high = ((x.to(INT32) - low.to(INT32)) / 256).to(INT8 if x.dtype.kind == "i" else UINT8)
    return [IntegerOperand(part, Tensor.constant(0, part.dtype)) for part in (high, low)]


@operator("ConvInteger", checks=CONVOLUTION_CHECKS)
def conv_integer(
    x: Tensor, w: Tensor, x_zero_point: Tensor | None = None, w_zero_point: Tensor | None = None, *,
    auto_pad: str = "NOTSET", dilations: Sequence[int] = (), group: int = 1, kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (), strides: Sequence[int] = (),
) -> Tensor:  # fmt: skip
    slides = slides_of(x.shape, taps_of(x, w, kernel_shape), strides, dilations, pads, auto_pad)
    if x_zero_point is not None and x_zero_point.size != 1:
        raise ValueError(f"x_zero_point has shape {x_zero_point.shape}, but must be one number")
    one = Tensor.constant(1, FLOAT32)
    inputs, weights = dequantize(x, one, x_zero_point), dequantize(w, one, w_zero_point, axis=0)
    return convolve(inputs, weights, None, slides, group, sums_of_codes)


def sums_of_codes(x: Tensor, w: Tensor, _bias: Tensor | None, window: Window, groups: int) -> Tensor:
    assert isinstance(x, Dequantized)
    assert isinstance(w, Dequantized)
    operands = IntegerOperand(x.codes, x.zero_point), IntegerOperand(w.codes, w.zero_point)
    return integer_convolution(*operands, window, groups)
