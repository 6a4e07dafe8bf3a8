"""Convolution on traced tensors, in integers whenever both operands are 8-bit codes.

Tensors are [N, C, W] or [N, C, H, W] as in ONNX, and lie in memory with channels last.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from exact8.jit import F32
from exact8.kernels.conv.convolution import ConvolutionWeights, is_depthwise, pack_convolution
from exact8.kernels.conv.window import Window
from exact8.kernels.formula.terms import accumulator
from exact8.kernels.matmul.multipliers import PackedWeights
from exact8.kernels.matmul.operands import RightOperand
from exact8.kernels.view import View
from exact8.numerics import Array, Shape, row_count
from exact8.plan.operations import Convolution, FloatDepthwiseConvolution, Windowed
from exact8.runtime import Ref
from exact8.sizes import is_open

from . import products
from .movement import gather
from .products import IntegerOperand
from .quantized import Dequantized
from .tensor import FLOAT32, INT32, Tensor, require
from .trace import Trace
from .windows import channels_first, images_of, result_shape

_FLOAT_ZERO = Ref.to(np.zeros(1, np.float32))
# Filters are packed for one image, if it has a few pixels. An open side counts as long enough for any strategy.
_FEW_PIXELS, _LONG_SIDE = 8, 48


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
    bound = operands[0].sum_bound(operands[1], math.prod(weights.shape[1:]))
    return products.scale_sums(sums, bound, (x.scale, scale), bias)


def integer_convolution(
    x: IntegerOperand, weights: IntegerOperand, window: Window, groups: int, bias: Array | int = 0
) -> Tensor:
    """The exact int32 sums of the centred codes, plus a bias for each channel that is known to fit."""
    trace, rank = Trace.current(), x.codes.rank
    shape, bias = _shape(x.codes, weights.codes, window, groups), np.ravel(bias)
    products.check_codes(x, weights, range(-rank, 0), range(1 - rank, 0), math.prod(weights.codes.shape[1:]))
    images, padding = images_of(x.codes), x.zero_point.stored().ref
    zero_point = weights.zero_point.reshape(() if weights.zero_point.size == 1 else shape[-1:])
    input_zero_point = products.integers(x.zero_point.reshape(()))
    if weights.codes.is_static and zero_point.value is not None:
        filters, zero_points = _filters_last(weights.codes), zero_point.value.astype(np.int64)
        contents = products.identity(weights.codes), products.contents(zero_point)
        packed: ConvolutionWeights = trace.remember(
            ("convolution", *contents, groups, *[slide[:3] for slide in window], images.dtype),
            lambda: pack_convolution(trace.isa, filters, zero_points, groups, window, images.dtype, _pixels(shape)),
        )
        sums, producer = packed.exact_sums(input_zero_point, bias), Convolution(images, window, padding, packed)
    else:
        matrices, column_sums = _pack(weights.codes, groups, row_count(shape))
        product = products.product_of(
            matrices, column_sums, (images.dtype, weights.codes.dtype), zero_point, shape[-1:]
        )
        sums = product.exact_sums(input_zero_point, bias)
        producer = Convolution(images, window, padding, product.operand)
    return channels_first(Tensor.produced(sums, INT32, shape, producer))


def _pixels(result: Shape) -> Shape:
    """What to pack for."""
    sides = [_LONG_SIDE if is_open(size) else size for size in result[1:-1]]
    return (max(1, _FEW_PIXELS // max(math.prod(sides), 1)) if products.varies(result[0]) else result[0], *sides)


def _float_convolution(x: Tensor, weights: Tensor, window: Window, groups: int, reason: str) -> Tensor:
    require(FLOAT32, x, weights)
    trace, shape = Trace.current(), _shape(x, weights, window, groups)
    channels = shape[-1]
    producer: Windowed
    if is_depthwise(trace.isa, groups, weights.shape[1], channels):
        if channels > groups:
            x = gather(x, Tensor.constant(np.arange(channels) // (channels // groups)), 1)

        def arrange() -> View:
            return weights.plain().dense((*range(1, weights.rank), 0))

        taps = (
            trace.remember(("taps", products.identity(weights)), arrange) if products.is_static(weights) else arrange()
        )
        producer = FloatDepthwiseConvolution(images_of(x), window, _FLOAT_ZERO, taps.ref, why_float=reason)
    else:
        filters = RightOperand(_pack(weights, groups, row_count(shape))[0])
        producer = Convolution(images_of(x), window, _FLOAT_ZERO, filters, why_float=reason)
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
