"""Convolution on traced tensors, in integers whenever both operands are 8-bit codes.

Tensors are [N, C, W] or [N, C, H, W] as in ONNX, and lie in memory with channels last.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from exact8.jit import F32
from exact8.kernels.conv.convolution import convolution_step, is_depthwise, pack_convolution
from exact8.kernels.conv.pooling import FloatDepthwise
from exact8.kernels.conv.sliding import sliding_step
from exact8.kernels.conv.window import Window
from exact8.kernels.formula.terms import accumulator
from exact8.kernels.matmul.operands import RightOperand
from exact8.kernels.matmul.packing import PackedWeights
from exact8.kernels.view import View
from exact8.numerics import Array, Shape, row_count
from exact8.runtime import Ref

from . import products
from .movement import gather
from .products import IntegerOperand
from .quantized import Dequantized
from .tensor import FLOAT32, INT32, Producer, Tensor, require
from .trace import Label, Trace
from .windows import channels_first, images_of, result_shape

_FLOAT_ZERO = Ref.to(np.zeros(1, np.float32))


def convolution(x: Tensor, weights: Tensor, bias: Tensor | None, window: Window, groups: int) -> Tensor:
    """For float32. The bias is a vector, as for `scale_sums`."""
    shape, to_channels = _shape(x, weights, window, groups), (1, 0, *range(2, x.rank))
    if bias is not None:
        if bias.shape != shape[-1:]:
            raise ValueError(f"the bias has shape {bias.shape}, but there are {shape[-1]} output channels")
        bias = _along_channels(bias, x.rank)
    reason = products.why_float(x, weights, range(-x.rank, 0), range(1 - x.rank, 0))
    if reason is not None:
        result = _float_convolution(x, weights, window, groups, reason)
        return result if bias is None else result + bias
    assert isinstance(x, Dequantized)
    assert isinstance(weights, Dequantized)
    operands = IntegerOperand(x.codes, x.zero_point), IntegerOperand(weights.codes, weights.zero_point)
    scale = weights.scale.transpose(to_channels) if weights.scale.rank == x.rank else weights.scale
    sums = functools.partial(integer_convolution, *operands, window, groups)
    bound = math.prod(weights.shape[1:]) * operands[0].reach * operands[1].reach
    return products.scale_sums(sums, bound, (x.scale, scale), bias)


def integer_convolution(
    x: IntegerOperand, weights: IntegerOperand, window: Window, groups: int, bias: Array | int = 0
) -> Tensor:
    """The exact int32 sums of the centred codes, plus a bias for each channel that is known to fit."""
    trace, rank = Trace.current(), x.codes.rank
    shape, bias = _shape(x.codes, weights.codes, window, groups), np.ravel(bias)
    products.check_codes(x, weights, range(-rank, 0), range(1 - rank, 0), math.prod(weights.codes.shape[1:]))
    images, padding, pixels = images_of(x.codes), x.zero_point.stored().ref, range(row_count(shape))
    zero_point = weights.zero_point.reshape(() if weights.zero_point.size == 1 else shape[-1:])
    input_zero_point = products.integers(x.zero_point.reshape(()))
    if weights.codes.is_static and zero_point.value is not None:
        filters, zero_points = _filters_last(weights.codes), zero_point.value.astype(np.int64)
        typical = (max(shape[0], trace.least_rows // max(math.prod(shape[1:-1]), 1)), *shape[1:-1])
        contents = products.identity(weights.codes), products.contents(zero_point)
        packed = trace.remember(
            ("convolution", *contents, groups, window.strides, window.dilations, images.dtype),
            lambda: pack_convolution(trace.isa, filters, zero_points, groups, window, images.dtype, typical),
        )
        sums, description = packed.exact_sums(input_zero_point, bias), str(packed)
        step = functools.partial(packed.step, trace.isa, images, window, padding, pixels, threads=trace.threads)
    else:
        matrices, column_sums = _pack(weights.codes, groups, len(pixels))
        product = products.product_of(
            matrices, column_sums, (images.dtype, weights.codes.dtype), zero_point, shape[-1:]
        )
        sums, description = product.exact_sums(input_zero_point, bias), str(matrices)
        step = functools.partial(
            convolution_step, trace.isa, images, window, padding, product.operand, pixels, threads=trace.threads
        )
    return channels_first(Tensor.produced(sums, INT32, shape, Producer(step, Label(f"conv, {description}", "int8"))))


def _float_convolution(x: Tensor, weights: Tensor, window: Window, groups: int, reason: str) -> Tensor:
    require(FLOAT32, x, weights)
    trace, shape = Trace.current(), _shape(x, weights, window, groups)
    channels, pixels = shape[-1], range(row_count(shape))
    if is_depthwise(trace.isa, groups, weights.shape[1], channels):
        if channels > groups:
            x = gather(x, Tensor.constant(np.arange(channels) // (channels // groups)), 1)

        def arrange() -> View:
            return weights.plain().dense((*range(1, weights.rank), 0))

        taps = (
            trace.remember(("taps", products.identity(weights)), arrange) if products.is_static(weights) else arrange()
        )
        kernel, description = FloatDepthwise(trace.isa, F32), "depthwise float32 FMA"
        step = functools.partial(sliding_step, kernel, images_of(x), window, _FLOAT_ZERO, channels, weights=taps.ref)
    else:
        packed = _pack(weights, groups, len(pixels))[0]
        description = str(packed)
        step = functools.partial(convolution_step, trace.isa, images_of(x), window, _FLOAT_ZERO, RightOperand(packed))
    label = Label(f"conv, {description}", "float", reason)
    producer = Producer(lambda output: step(pixels, output, trace.threads), label)
    return channels_first(Tensor.produced(accumulator(F32), FLOAT32, shape, producer))


def _shape(x: Tensor, weights: Tensor, window: Window, groups: int) -> Shape:
    if x.rank != weights.rank or groups < 1 or x.shape[1] != weights.shape[1] * groups or weights.shape[0] % groups:
        raise ValueError(
            f"weights of shape {weights.shape} in {groups} group(s) do not fit an input of shape {x.shape}"
        )
    if window.taps != (1, *weights.shape[2:])[-2:]:
        raise ValueError(f"a kernel of {window.taps} does not match weights of shape {weights.shape}")
    return result_shape(x, window, weights.shape[0])


def _along_channels(vector: Tensor, rank: int) -> Tensor:
    shape = (vector.size, *(1,) * (rank - 2))
    if isinstance(vector, Dequantized) and not vector.is_per_tensor:
        parts = (vector.codes, vector.scale, vector.zero_point)
        return Dequantized(*(part.reshape((part.size, *shape[1:])) for part in parts))
    return vector.reshape(shape)


def _filters_last(weights: Tensor) -> Array:
    """As HWIO."""
    assert weights.value is not None
    return (weights.value if weights.rank == 4 else weights.value[:, :, None]).transpose(2, 3, 1, 0)


def _pack(weights: Tensor, groups: int, rows: int) -> tuple[PackedWeights, View | None]:
    def arrange(filters: Tensor) -> Tensor:
        by_tap = filters.transpose((0, *range(2, filters.rank), 1))
        return by_tap.reshape((groups, filters.shape[0] // groups, math.prod(filters.shape[1:]))).transpose((0, 2, 1))

    return products.pack(weights, arrange, ("filters", groups), rows)
