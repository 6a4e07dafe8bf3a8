"""The classic arithmetic and activations, whose operands have zero points."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from exact8.graph.tracing.checks import ensure
from exact8.graph.tracing.tensor import FLOAT32, INT8, INT32, UINT8, Tensor, apply
from exact8.layers.checks import FLOAT64
from exact8.numerics import DType, limits

from .guards import expect, expect_bias, expect_type
from .numbers import at_most, away, both, clamp, is_zero, larger, less, once, saturate, smaller, truncate
from .ranges import Quantized, Range, expect_end, qint32_range, symmetric_range
from .registration import defines
from .sums import Contraction


def _product_parameters(x_range: Range, y_range: Range, terms: int) -> tuple[Tensor, Tensor, Range]:
    """The int32 zero points of two quint8 operands, and the range of a sum of this many of their products."""
    sources, step = f"{x_range} with {y_range}", x_range.spanning_scale() * y_range.spanning_scale()
    x_zero, y_zero, (lowest, highest) = x_range.zero_point(UINT8), y_range.zero_point(UINT8), limits(INT32)
    extremes = [(x - x_zero) * (y - y_zero) for x in (0, 255) for y in (0, 255)]
    least, most = (once(functools.reduce(pick, extremes) * terms) for pick in (smaller, larger))
    ensure(
        both(at_most(lowest, least), at_most(most, highest)),
        f"{sources} are so far from zero that a result could overflow qint32",
    )
    return once(saturate(x_zero, INT32)), once(saturate(y_zero, INT32)), qint32_range(sources, step)


def _expect_operands(x: Tensor, y: Tensor, Toutput: DType) -> None:
    expect("x", x, [UINT8])
    expect("y", y, [UINT8])
    expect_type("Toutput", Toutput, [INT32])
    for x_size, y_size in zip(x.shape[::-1], y.shape[::-1], strict=False):
        if x_size != y_size and 1 not in (x_size, y_size):
            raise ValueError(f"x and y do not broadcast: one axis has the sizes {x_size} and {y_size}")


@defines("QuantizedMul")
def multiply(
    *, x: Tensor, y: Tensor, min_x: Tensor, max_x: Tensor, min_y: Tensor, max_y: Tensor, Toutput: DType
) -> Quantized:
    _expect_operands(x, y, Toutput)
    x_zero, y_zero, result = _product_parameters(Range.of("*_x", min_x, max_x), Range.of("*_y", min_y, max_y), 1)
    return (x.to(INT32) - x_zero) * (y.to(INT32) - y_zero), *result.ends


@defines("QuantizedAdd")
def add(
    *, x: Tensor, y: Tensor, min_x: Tensor, max_x: Tensor, min_y: Tensor, max_y: Tensor, Toutput: DType
) -> Quantized:
    _expect_operands(x, y, Toutput)
    x_range, y_range = Range.of("*_x", min_x, max_x), Range.of("*_y", min_y, max_y)
    result = _sum_range(x_range, y_range, 2.0**14)

    def share(codes: Tensor, own: Range, is_single: bool) -> Tensor:
        """TensorFlow converts a single code, but draws a line with a whole slope for any more."""
        ensure(less(own.low, own.high), f"{own} give a scale of zero")

        def converted(code: Tensor) -> Tensor:
            return once(truncate(result.code(once(own.value(code, UINT8)), INT32), INT32))

        if is_single:
            return converted(codes)
        at_zero, at_one = (converted(Tensor.constant(code, UINT8)) for code in (0, 1))
        return codes.to(INT32) * (at_one - at_zero) + at_zero

    return share(x, x_range, x.size == 1) + share(y, y_range, y.size == 1 and x.size != 1), *result.ends


@defines("QuantizedBiasAdd")
def bias_add(
    *, input: Tensor, bias: Tensor, min_input: Tensor, max_input: Tensor, min_bias: Tensor, max_bias: Tensor,
    out_type: DType,
) -> Quantized:  # fmt: skip
    expect("input", input, [UINT8, INT8])
    if input.rank < 2:
        raise ValueError(f"input must have 2 or more dimensions, not {input.rank}")
    expect_bias(bias, [input.dtype], input.shape[-1])
    expect_type("out_type", out_type, [INT32])
    input_range, bias_range = Range.of("*_input", min_input, max_input), Range.of("*_bias", min_bias, max_bias)
    result = _sum_range(input_range, bias_range, 2.0**17)
    density = result.density32(INT32)

    def share(codes: Tensor, own: Range) -> Tensor:
        """Without the offset of `code32`, which float32 can get wrong by 128."""
        steps = own.value32(codes) * density
        if steps.value is not None:
            return truncate(away(steps), INT32)
        steps = apply("clamp", steps, -(2.0**30), 2.0**30)
        return apply("convert", apply("round_half_away", steps), dtype=INT32)

    zero_point = once(truncate(result.zero_point(INT32), INT32))
    return share(input, input_range) + once(share(bias, bias_range) + zero_point), *result.ends


def _sum_range(first: Range, second: Range, headroom: float) -> Range:
    sources, magnitude = f"{first} with {second}", once(larger(first.magnitude(), second.magnitude()))
    ensure(less(0, magnitude), f"{sources} give a scale of zero")
    return symmetric_range(sources, magnitude * headroom)


def _centred_product(product: Contraction, x_range: Range, weight_range: Range) -> Quantized:
    """The kernels take zero points that are codes. What lies beyond those adds a term, and terms may wrap."""
    x_zero, weight_zero, result = _product_parameters(x_range, weight_range, product.depth)
    x_code, weight_code = (once(clamp(zero, 0, 255).to(UINT8)) for zero in (x_zero, weight_zero))
    x_excess, weight_excess = x_zero - x_code.to(INT32), weight_zero - weight_code.to(INT32)
    for operand, excess in ((product.x, weight_excess), (product.weights, x_excess)):
        if not is_zero(excess):
            operand.settle()
    sums = product.sums(x_code, weight_code)
    if not is_zero(weight_excess):
        ones = Tensor.constant(np.ones((*product.weights.shape[:-1], 1), UINT8))
        sums = sums - once(replace(product, weights=ones).sums(x_code) * weight_excess)
    if not is_zero(x_excess):
        sums = sums - product.weight_sums(weight_zero) * once(x_excess)
    return sums, *result.ends


@defines("QuantizedMatMul")
def matmul(
    *, a: Tensor, b: Tensor, min_a: Tensor, max_a: Tensor, min_b: Tensor, max_b: Tensor, Toutput: DType,
    transpose_a: int, transpose_b: int, Tactivation: DType,
) -> Quantized:  # fmt: skip
    expect("a", a, [UINT8], 2)
    expect("b", b, [UINT8], 2)
    expect_type("Toutput", Toutput, [INT32])
    product = Contraction.of_matrices(a, b, transpose_a, transpose_b)
    return _centred_product(product, Range.of("*_a", min_a, max_a), Range.of("*_b", min_b, max_b))


def convolution(
    *, input: Tensor, filter: Tensor, min_input: Tensor, max_input: Tensor, min_filter: Tensor, max_filter: Tensor,
    out_type: DType, strides: Sequence[int], padding: str, dilations: Sequence[int],
) -> Quantized:  # fmt: skip
    expect("input", input, [UINT8], 4)
    expect_type("out_type", out_type, [INT32])
    if input.shape[3] != filter.shape[2]:
        raise ValueError(f"input has {input.shape[3]} channels, but filter reads {filter.shape[2]}")
    product = Contraction.of_images(input, filter, strides, padding, dilations)
    ranges = Range.of("*_input", min_input, max_input), Range.of("*_filter", min_filter, max_filter)
    return _centred_product(product, *ranges)


@defines("QuantizedRelu", "QuantizedReluX")
def relu(
    *, features: Tensor, min_features: Tensor, max_features: Tensor, out_type: DType, max_value: Tensor | None = None
) -> Quantized:
    dtype = features.dtype
    expect("features", features, [UINT8, INT32])
    expect_type("out_type", out_type, [dtype])
    own = Range.of("*_features", min_features, max_features)
    activations = larger(features, once(saturate(own.zero_point(dtype), dtype)))
    if max_value is not None:
        expect_end("max_value", max_value)
        ensure(at_most(0, max_value), "max_value must be 0 or more")
        ceiling = own.code(smaller(max_value.to(FLOAT64), 2.0**128), dtype)
        activations = smaller(activations, once(saturate(ceiling, dtype)))
    return activations, *own.ends


@defines("QuantizedRelu6")
def relu6(*, features: Tensor, min_features: Tensor, max_features: Tensor, out_type: DType) -> Quantized:
    six = Tensor.constant(6, FLOAT32)
    return relu(
        features=features, min_features=min_features, max_features=max_features, out_type=out_type, max_value=six
    )
