"""Convolutions of images whose channels come last."""

from __future__ import annotations

import math
from collections.abc import Callable

from exact8.graph.operators.convolutions import convolve_transposed
from exact8.graph.operators.quantization import sums_of_codes
from exact8.graph.tracing.convolution import convolution, integer_convolution
from exact8.graph.tracing.products import IntegerOperand
from exact8.graph.tracing.quantized import Dequantized
from exact8.graph.tracing.tensor import FLOAT32, INT8, INT32, Tensor, require
from exact8.graph.tracing.windows import channels_first, slides_of, window_of, with_channels_last
from exact8.kernels.conv.window import Slide, Window
from exact8.numerics import Array, Shape

from ..model import Operation
from .dense import bias_of, bound_on_sums, known_part, operand, plus_the_rest, weights_operand
from .hybrid import quantize_rows, signed_weights
from .lifting import is_worth_lifting, lifted
from .stages import activated, ratio_of, requantized
from .table import REAL, builtin


def slides_for(shape: Shape, taps: Shape, operation: Operation) -> list[Slide]:
    """For an image of this shape, with its channels last."""
    if len(shape) != 4 or len(taps) != 2:
        raise ValueError(f"an input of shape {shape} and a window of {taps} must have 4 axes and 2")
    strides = operation.option("stride_h"), operation.option("stride_w")
    dilations = operation.option("dilation_h_factor", 1), operation.option("dilation_w_factor", 1)
    padding = "VALID" if operation.option("padding") else "SAME_UPPER"
    return slides_of((shape[0], shape[3], *shape[1:3]), taps, strides, dilations, (), padding)


@builtin("CONV_2D", "DEPTHWISE_CONV_2D", types=REAL)
def convolve(x: Tensor, weights: Tensor, bias: Tensor | None = None, *, operation: Operation) -> Tensor:
    window, declared = window_of(slides_for(x.shape, weights.shape[1:-1], operation)), operation.input(1)
    if x.dtype == FLOAT32 and weights.dtype != FLOAT32:
        weights = signed_weights(weights, declared)
    axis = 0 if operation.code == "CONV_2D" else 3
    filters = weights.transpose((axis, 3 - axis, 1, 2))
    if not filters.size or x.shape[3] % filters.shape[1]:
        raise ValueError(f"weights of shape {weights.shape} do not fit an input of shape {x.shape}")
    channels, groups = filters.shape[0], x.shape[3] // filters.shape[1]
    bias = bias_of(bias, channels, FLOAT32 if x.dtype == FLOAT32 else INT32)
    if weights.dtype == FLOAT32:
        return activated(
            with_channels_last(lambda image: convolution(image, filters, bias, window, groups), x), operation
        )
    if x.dtype == FLOAT32:
        scales, taps = declared.along(axis)[0], IntegerOperand(filters, Tensor.constant(0, INT8))
        is_asymmetric = bool(axis) or len(set(scales.tolist())) > 1
        y = _hybrid(x, scales, lambda images: _sums(images, taps, window, groups), is_asymmetric=is_asymmetric)
        return activated(y if bias is None else y + bias, operation)

    require(x.dtype, weights)
    source, codes = operation.input(), weights_operand(filters, declared, axis)
    is_read_repeatedly = not axis and math.prod(window.taps) > 1
    images = operand(lifted(x) if is_read_repeatedly and is_worth_lifting(x.dtype) else x, source)
    sums = _sums(images, codes, window, groups, known_part(bias))
    by = ratio_of(operation, source.scale, declared.scales)
    return requantized(plus_the_rest(sums, bias), by, operation, bound_on_sums(math.prod(filters.shape[1:]), bias))


def _sums(images: IntegerOperand, taps: IntegerOperand, window: Window, groups: int, bias: Array | int = 0) -> Tensor:
    return with_channels_last(
        lambda codes: integer_convolution(images._replace(codes=codes), taps, window, groups, bias), images.codes
    )


def _hybrid(x: Tensor, scales: Array, sums_of: Callable[[IntegerOperand], Tensor], *, is_asymmetric: bool) -> Tensor:
    """Each image is quantized as a whole."""
    rows = quantize_rows(x.reshape((x.shape[0], math.prod(x.shape[1:]))), is_asymmetric=is_asymmetric)
    codes, image_scales = rows.codes.reshape(x.shape), rows.scales.reshape((x.shape[0], 1, 1, 1))

    def sums(images: Tensor, zero_point: Tensor) -> Tensor:
        return sums_of(IntegerOperand(images, zero_point))

    if not is_asymmetric:
        return sums(codes, rows.zero_points).to(FLOAT32) * (image_scales * scales[:1])
    if x.shape[0] == 1:
        return sums(codes, rows.zero_points.reshape(())).to(FLOAT32) * scales * image_scales
    # A convolution has one zero point, so each image's own is taken off afterwards, for the taps that are not padding.
    zero, ones = Tensor.constant(0, INT8), Tensor.constant(1, INT8).broadcast_to((1, *x.shape[1:]))
    offsets = sums(ones, zero) * rows.zero_points.to(INT32).reshape(image_scales.shape)
    return (sums(codes, zero) - offsets).to(FLOAT32) * scales * image_scales


@builtin("TRANSPOSE_CONV", types=REAL, position=2)
def transposed(shape: Array, weights: Tensor, x: Tensor, bias: Tensor | None = None, *, operation: Operation) -> Tensor:
    if (
        shape.shape != (4,)
        or shape.dtype.kind != "i"
        or shape.min() < 0
        or (x.rank, weights.rank) != (4, 4)
        or x.shape[3] != weights.shape[3]
    ):
        raise ValueError(f"weights of shape {weights.shape} do not lead from {x.shape} to the shape {shape.tolist()}")
    slides, sides = slides_for(tuple(shape.tolist()), weights.shape[1:3], operation), shape.tolist()[1:3]
    source, declared, to_last = operation.input(2), operation.input(1), (0, 2, 3, 1)
    bias = bias_of(bias, weights.shape[0], FLOAT32 if x.dtype == FLOAT32 else INT32)
    is_hybrid = x.dtype == FLOAT32 and weights.dtype != FLOAT32
    filters = (signed_weights(weights, declared) if is_hybrid else weights).transpose((3, 0, 1, 2))
    if not is_hybrid and x.dtype == FLOAT32:
        y = convolve_transposed(channels_first(x), filters, bias, slides, sides)
        return activated(y.transpose(to_last), operation)
    taps = IntegerOperand(filters, Tensor.constant(0, INT8)) if is_hybrid else weights_operand(filters, declared, 0)

    def sums_of(images: IntegerOperand) -> Tensor:
        one = Tensor.constant(1, FLOAT32)
        inputs = Dequantized(channels_first(images.codes), one, images.zero_point)
        codes = Dequantized(taps.codes, one, taps.zero_point)
        return convolve_transposed(inputs, codes, None, slides, sides, 1, sums_of_codes, INT32).transpose(to_last)

    if is_hybrid:
        y = _hybrid(x, declared.along(0)[0], sums_of, is_asymmetric=True)
        return activated(y if bias is None else y + bias, operation)
    require(x.dtype, weights)
    sums, by = sums_of(operand(x, source)), ratio_of(operation, source.scale, declared.scales)
    return requantized(sums if bias is None else sums + bias, by, operation)
