"""The fused matmuls and convolutions: exact sums, then any of bias, summand and ReLU, then one rounding."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from exact8.graph.tracing.checks import ensure
from exact8.graph.tracing.tensor import FLOAT32, INT8, INT32, UINT8, Tensor, apply
from exact8.layers import checks
from exact8.layers.checks import FLOAT64
from exact8.numerics import DType, limits

from . import classic
from .guards import expect, expect_bias, expect_type, fits_float32
from .numbers import at_most, clamp, is_zero, larger, once, round_to_byte
from .ranges import Quantized, Range, expect_end, qint32_range
from .registration import defines
from .sums import Contraction

# In steps of the output. Up to the first, an int32 number of steps stays far below the second, which float32
# holds. So a bias can be cut there and still decide which way the result saturates.
_MAX_STEP, _SATURATING_BIAS = 2.0**90, 2.0**126
_BYTES, _FLOAT, _EITHER = (UINT8, INT8), (FLOAT32,), (FLOAT32, INT32)


@dataclass(frozen=True)
class _Variant:
    """What tells one fused operator from another."""

    output: DType
    bias: Sequence[DType] = ()
    summand: DType | None = None
    relu: bool = False
    """Saturating to quint8 applies it anyway, and no operator with a qint8 output has it."""
    input: Sequence[DType] = (UINT8,)
    per_channel: bool = True
    depthwise: bool = False


_MATMULS = {
    "QuantizedMatMulWithBias": _Variant(INT32, _EITHER),
    "QuantizedMatMulWithBiasAndRelu": _Variant(INT32, _FLOAT, relu=True),
    "QuantizedMatMulWithBiasAndDequantize": _Variant(FLOAT32, _EITHER),
    "QuantizedMatMulWithBiasAndRequantize": _Variant(UINT8, _EITHER),
    "QuantizedMatMulWithBiasAndReluAndRequantize": _Variant(UINT8, _EITHER, relu=True),
}
_CONVOLUTIONS = {
    "QuantizedConv2DPerChannel": _Variant(INT32),
    "QuantizedConv2DAndRelu": _Variant(INT32, relu=True),
    "QuantizedConv2DAndRequantize": _Variant(INT8, per_channel=False),
    "QuantizedConv2DAndReluAndRequantize": _Variant(UINT8, relu=True),
    "QuantizedConv2DWithBias": _Variant(INT32, _FLOAT, input=_BYTES),
    "QuantizedConv2DWithBiasAndRelu": _Variant(INT32, _FLOAT, relu=True, input=_BYTES),
    "QuantizedConv2DWithBiasAndRequantize": _Variant(INT8, _EITHER, input=_BYTES),
    "QuantizedConv2DWithBiasAndReluAndRequantize": _Variant(UINT8, _EITHER, relu=True, input=_BYTES),
    "QuantizedConv2DWithBiasSumAndRelu": _Variant(INT32, _FLOAT, FLOAT32, relu=True),
    "QuantizedConv2DWithBiasSumAndReluAndRequantize": _Variant(UINT8, _EITHER, UINT8, relu=True),
    "QuantizedConv2DWithBiasSignedSumAndReluAndRequantize": _Variant(UINT8, _EITHER, INT8, relu=True),
    "QuantizedDepthwiseConv2D": _Variant(INT32, depthwise=True),
    "QuantizedDepthwiseConv2DWithBias": _Variant(INT32, _FLOAT, depthwise=True),
    "QuantizedDepthwiseConv2DWithBiasAndRelu": _Variant(INT32, _FLOAT, relu=True, depthwise=True),
    "QuantizedDepthwiseConv2DWithBiasAndReluAndRequantize": _Variant(UINT8, _EITHER, relu=True, depthwise=True),
}


@dataclass(frozen=True, eq=False)
class _Total:
    """`(sums + offset) * step`, with float64 parameters. `sources` names the ranges, for errors."""

    sums: Tensor
    step: Tensor
    sources: str
    offset: Tensor | None = None

    def with_bias(self, bias: Tensor, dtypes: Sequence[DType]) -> _Total:
        expect_bias(bias, dtypes, self.sums.shape[-1])
        if bias.dtype == INT32:
            return replace(self, offset=bias.to(FLOAT64))
        ensure(fits_float32(once(bias)), "bias must be finite")
        return replace(self, offset=bias.to(FLOAT64) / self.step)

    def in_steps(self) -> Tensor:
        """float64 holds every int32, so nothing is lost where the offset cancels the sums."""
        return self.sums.to(FLOAT64) if self.offset is None else self.sums.to(FLOAT64) + once(self.offset)

    def to_qint32(self, relu: bool, summand: Tensor | None = None) -> Quantized:
        ends = qint32_range(self.sources, self.step).ends
        if self.offset is None:
            return larger(self.sums, 0) if relu else self.sums, *ends
        steps, (lowest, highest) = self.in_steps(), limits(INT32)
        if summand is not None:
            steps = steps + summand.to(FLOAT64) / self.step
        whole = apply("round_half_even", apply("clamp", steps, 0 if relu else lowest, highest))
        return apply("convert", whole, dtype=INT32), *ends


def _relative(step: Tensor, sources: object, unit: Tensor, freezed: Range) -> Tensor:
    ratio = once(step / unit)
    ensure(at_most(ratio, _MAX_STEP), f"{sources} give a step over 2^90 times that of {freezed}")
    return ratio


def fused_matmul(
    variant: _Variant, *, a: Tensor, b: Tensor, bias: Tensor, min_a: Tensor, max_a: Tensor, min_b: Tensor,
    max_b: Tensor, Toutput: DType, transpose_a: int, transpose_b: int, input_quant_mode: str, **ends: Tensor,
) -> Quantized | Tensor:  # fmt: skip
    expect("a", a, variant.input, 2)
    expect("b", b, [INT8], 2)
    expect_type("Toutput", Toutput, [variant.output])
    product = Contraction.of_matrices(a, b, transpose_a, transpose_b)
    is_min_first = checks.choice("input_quant_mode", input_quant_mode, ("MIN_FIRST", "SCALED")) == "MIN_FIRST"
    a_range, b_range = Range.of("*_a", min_a, max_a), Range.of("*_b", min_b, max_b)
    a_step = a_range.spanning_scale() if is_min_first else a_range.symmetric_scale(UINT8)
    step = once(a_step * b_range.symmetric_scale(INT8))
    total = _Total(product.sums(), step, f"{a_range} with {b_range}").with_bias(bias, variant.bias)
    assert total.offset is not None
    offset = total.offset
    if is_min_first and bias.dtype == FLOAT32 and not is_zero(a_range.low):
        offset = offset + once(a_range.low.to(FLOAT64) / a_step) * product.weight_sums().to(FLOAT64)
        total = replace(total, offset=offset)

    if variant.output == INT32:
        return total.to_qint32(variant.relu)
    if variant.output == FLOAT32:
        for name, end in ends.items():
            expect_end(name, end)
        ensure(fits_float32(step), f"the result's step, from {total.sources}, is too large for float32")
        ensure(fits_float32(once(offset) * step), "bias, with the share of min_a, is too large for float32")
        return (total.in_steps() * step).to(FLOAT32)
    freezed = Range.of("*_freezed_output", ends["min_freezed_output"], ends["max_freezed_output"])
    factor = once(step / freezed.symmetric_scale(UINT8))
    return round_to_byte((total.in_steps() * factor).to(FLOAT32), UINT8), *freezed.ends


def fused_convolution(
    variant: _Variant, *, input: Tensor, filter: Tensor, min_input: Tensor, max_input: Tensor, min_filter: Tensor,
    max_filter: Tensor, out_type: DType, strides: Sequence[int], padding: str, dilations: Sequence[int],
    padding_list: Sequence[int] = (), bias: Tensor | None = None, summand: Tensor | None = None, **ends: Tensor,
) -> Quantized:  # fmt: skip
    expect("input", input, variant.input, 4)
    expect("filter", filter, [INT8], 4)
    expect_type("out_type", out_type, [variant.output])
    if variant.depthwise:
        height, width, channels, multiplier = filter.shape
        if input.shape[3] != channels:
            raise ValueError(f"input has {input.shape[3]} channels, but filter is for {channels}")
        filter = filter.reshape((height, width, min(channels, 1), channels * multiplier))
    product = Contraction.of_images(input, filter, strides, padding, dilations, padding_list)
    input_range = Range.of("*_input", min_input, max_input)
    filter_range = Range.of("*_filter", min_filter, max_filter, product.channels if variant.per_channel else None)
    step = once(input_range.symmetric_scale(input.dtype) * filter_range.symmetric_scale(INT8))
    total = _Total(product.sums(), step, f"{input_range} with {filter_range}")
    if bias is not None:
        total = total.with_bias(bias, variant.bias)
    if summand is not None and variant.summand is not None:
        expect("summand", once(summand), [variant.summand], 4)
        for axis, (size, wanted) in enumerate(zip(summand.shape, total.sums.shape, strict=True)):
            if size != wanted:
                raise ValueError(f"summand has size {size} on axis {axis}, but the output has {wanted}")
    if variant.output == INT32:
        return total.to_qint32(variant.relu, summand)

    freezed = Range.of("*_freezed_output", ends["min_freezed_output"], ends["max_freezed_output"])
    unit = freezed.symmetric_scale(variant.output)
    factor, steps = _relative(step, total.sources, unit, freezed), total.sums.to(FLOAT32)
    if total.offset is None:
        steps = steps * once(factor.to(FLOAT32))
    else:
        offset = clamp(total.offset * factor, -_SATURATING_BIAS, _SATURATING_BIAS)
        steps = apply("fma", steps, once(factor.to(FLOAT32)), once(offset.to(FLOAT32)))
    if summand is not None:
        summand_range = Range.of("*_summand", ends["min_summand"], ends["max_summand"])
        weight = _relative(summand_range.symmetric_scale(summand.dtype), summand_range, unit, freezed)
        steps = apply("fma", summand.to(INT32).to(FLOAT32), weight.to(FLOAT32), steps)
    return round_to_byte(steps, variant.output), *freezed.ends


@defines("QuantizedConv2D")
def plain_convolution(*, filter: Tensor, **others: Any) -> Quantized:
    """The filter's type decides the family."""
    expect("filter", filter, _BYTES, 4)
    if filter.dtype == UINT8:
        return classic.convolution(filter=filter, **others)
    return fused_convolution(_Variant(INT32, per_channel=False), filter=filter, **others)


for _definition, _variants in ((fused_matmul, _MATMULS), (fused_convolution, _CONVOLUTIONS)):
    for _name, _variant in _variants.items():
        defines(_name)(functools.partial(_definition, _variant))
