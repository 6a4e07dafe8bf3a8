"""Quantizing and dequantizing, and the integer operators of dynamic quantization."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from exact8.kernels.rows.dynamic import RANGES_BYTES
from exact8.kernels.rows.symmetric import DivideRows
from exact8.numerics import DType, Shape, ceil_div
from exact8.plan.operations import RangeQuantization, RowQuantization

from ..registry import operator
from ..tracing import movement, quantized
from ..tracing.convolution import integer_convolution
from ..tracing.matmul import integer_matmul
from ..tracing.products import IntegerOperand
from ..tracing.quantized import Dequantized
from ..tracing.tensor import FLOAT32, UINT8, Tensor, normalize_axis, require
from ..tracing.trace import Trace
from ..tracing.windows import slides_of, window_of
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
    parts = (scale, zero_point_or_default(zero_point, x.dtype))
    return Dequantized(x, *[laid_along(part, x.shape, axis, block_size) for part in parts])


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
def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    require(FLOAT32, x)
    trace, rows = Trace.current(), math.prod(x.shape[: normalize_axis(-1, x.rank)])
    values, codes, scales = x.dense(), trace.allocate(UINT8, x.shape), trace.allocate(FLOAT32, (*x.shape[:-1], 1))
    if rows:
        trace.add(RowQuantization(values, codes.ref, scales, DivideRows))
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


@operator("ConvInteger")
def conv_integer(
    x: Tensor, w: Tensor, x_zero_point: Tensor | None = None, w_zero_point: Tensor | None = None, *,
    auto_pad: str = "NOTSET", dilations: Sequence[int] = (), group: int = 1, kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (), strides: Sequence[int] = (),
) -> Tensor:  # fmt: skip
    window = window_of(slides_of(x.shape, kernel_shape or w.shape[2:], strides, dilations, pads, auto_pad))
    inputs = IntegerOperand(x, laid_along(zero_point_or_default(x_zero_point, x.dtype), x.shape, 1))
    weights = IntegerOperand(w, laid_along(zero_point_or_default(w_zero_point, w.dtype), w.shape, 0))
    return integer_convolution(inputs, weights, window, group)
