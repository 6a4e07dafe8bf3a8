"""Conversions between floats and codes, and from one range to another."""

from __future__ import annotations

import math

import numpy as np

from exact8.graph.tracing.checks import ensure
from exact8.graph.tracing.reductions import reduce
from exact8.graph.tracing.tensor import FLOAT32, INT8, INT32, INT64, UINT8, Tensor, apply
from exact8.kernels.rows.reduction import Reduction
from exact8.layers import checks
from exact8.layers.checks import FLOAT64
from exact8.numerics import DType, limits

from ..dtypes import QUANTIZED
from .guards import expect, expect_type, fits_float32
from .numbers import absolute, at_most, away, both, clamp, larger, less, once, round_to_byte, smaller, truncate, where
from .ranges import Quantized, Range
from .registration import defines

_CODES = tuple(QUANTIZED.values())
_MODES = ("MIN_COMBINED", "MIN_FIRST", "SCALED")
_ALMOST_HALF = np.nextafter(np.float32(0.5), np.float32(0))
_FIXED_ONE = 1 << 16


def _range_along(input: Tensor, low: Tensor, high: Tensor, mode: str, axis: int) -> Range:
    """Shaped to broadcast against the input."""
    checks.choice("mode", mode, _MODES)
    if checks.integer("axis", axis, -1, input.rank - 1) == -1:
        return Range.of("*_range", low, high)
    if mode == "MIN_FIRST":
        raise ValueError("axis must be -1 when mode is MIN_FIRST")
    given = _channel_range("*_range", low, high, input.shape[axis])
    shape = (low.size, *(1,) * (input.rank - 1 - axis))
    return Range(given.names, given.low.reshape(shape), given.high.reshape(shape))


def _channel_range(pattern: str, low: Tensor, high: Tensor, channels: int) -> Range:
    if low.shape != (channels,):
        raise ValueError(f"{pattern.replace('*', 'min')} must have {channels} values, but has shape {low.shape}")
    return Range.of(pattern, low, high, channels)


def _nearest_code(x: Tensor, dtype: DType) -> Tensor:
    """Ties go away from zero. The cast truncates, saturates to int32, and takes NaN to 0."""
    return (x + where(less(x, 0), Tensor.constant(-_ALMOST_HALF), _ALMOST_HALF)).to(dtype)


@defines("QuantizeV2")
def quantize(
    *, input: Tensor, min_range: Tensor, max_range: Tensor, T: DType, mode: str, round_mode: str, narrow_range: int,
    axis: int, ensure_minimum_range: float,
) -> Quantized:  # fmt: skip
    expect("input", input, [FLOAT32])
    expect_type("T", T, _CODES)
    given, (lowest, highest) = _range_along(input, min_range, max_range, mode, axis), limits(T)
    to_even = checks.choice("round_mode", round_mode, ("HALF_AWAY_FROM_ZERO", "HALF_TO_EVEN")) == "HALF_TO_EVEN"
    if to_even and mode != "SCALED":
        raise ValueError("round_mode can be HALF_TO_EVEN only when mode is SCALED")
    if not 0 <= ensure_minimum_range < math.inf:
        raise ValueError(f"ensure_minimum_range must be finite and not negative, but is {ensure_minimum_range}")
    low = once(smaller(given.low, 0))
    least_width = larger(given.magnitude().to(FLOAT32), 1) * ensure_minimum_range
    high = once(larger(larger(given.high, 0), low + least_width))
    used = Range(given.names, low, high)
    ensure(less(low, high), f"{given} give a scale of zero")

    if mode == "MIN_FIRST":
        codes = used.code32(input, T)
    elif mode == "MIN_COMBINED":
        steps = (apply("clamp", input, low, high) - low) * used.density32(T)
        codes = _nearest_code(steps + lowest, T) if lowest else (steps + 0.5).to(T)
    else:
        lowest += bool(narrow_range)
        density = where(less(0, high), highest / high, math.inf)
        density = once(smaller(density, where(less(0, low * lowest), lowest / low, math.inf)))
        ensure(both(less(0, density), fits_float32(density)), f"{given} give a scale of zero or infinity")
        low, high = once(lowest / density), once(highest / density)
        steps = clamp(input, low, high) * density
        codes = apply("round", steps).to(T) if to_even else _nearest_code(steps, T)
    return codes, low.reshape(min_range.shape), high.reshape(min_range.shape)


@defines("Dequantize")
def dequantize(
    *, input: Tensor, min_range: Tensor, max_range: Tensor, mode: str, narrow_range: int, axis: int, dtype: DType
) -> Tensor:
    expect("input", input, _CODES)
    expect_type("dtype", dtype, [FLOAT32])
    given, (lowest, highest) = _range_along(input, min_range, max_range, mode, axis), limits(input.dtype)
    if mode == "MIN_FIRST":
        return given.value32(input)
    if mode == "MIN_COMBINED":
        return (input.to(FLOAT32) - lowest) * once(given.width32() / (highest - lowest)) + given.low
    step = given.high / highest
    return input.to(FLOAT32) * once(larger(given.low / (lowest + bool(narrow_range)), step) if lowest else step)


@defines("Requantize")
def requantize(
    *, input: Tensor, input_min: Tensor, input_max: Tensor, requested_output_min: Tensor, requested_output_max: Tensor,
    out_type: DType,
) -> Quantized:  # fmt: skip
    expect("input", input, [INT32])
    given = Range.of("input_*", input_min, input_max)
    requested = Range.of("requested_output_*", requested_output_min, requested_output_max)
    ensure(at_most(requested.low, 0), "requested_output_min must not be above 0")
    return _requantized(input, given, requested, out_type)


def _requantized(input: Tensor, given: Range, requested: Range, out_type: DType) -> Quantized:
    expect_type("out_type", out_type, [UINT8, INT8])
    if out_type == INT8:
        return requested.code32(given.value32(input), INT8), *requested.ends
    # TensorFlow's 16.16 fixed point. A requested range of no width gives zeros.
    width = requested.width32()
    has_width, wide_width = less(0, width), width.to(FLOAT64)
    slope = once(where(has_width, given.width32().to(FLOAT64) / wide_width * (255 * _FIXED_ONE), 0))
    middle = once(where(has_width, (given.low + given.high) / 2 * (255 / width) * _FIXED_ONE, 0))
    start = away(once(where(has_width, requested.low.to(FLOAT64) * (255 * _FIXED_ONE) / wide_width, 0)))
    ensure(both(less(slope, 2.0**62), less(absolute(middle), 2.0**61)), f"{requested} are too close for {given}")
    offset = once(truncate(middle, INT64) - truncate(start, INT64) + _FIXED_ONE // 2)
    within = apply("clamp", _fixed_point(input, slope, offset), 0, 255 * _FIXED_ONE).to(INT32)
    return apply("shift_right", within, 16).to(UINT8), *requested.ends


def _fixed_point(codes: Tensor, slope: Tensor, offset: Tensor) -> Tensor:
    """`(codes * trunc(slope) >> 32) + offset` without overflow. It is exact wherever the output does not saturate."""
    if slope.value is not None and offset.value is not None and abs(offset.value) < 2**29:
        # Beyond this reach the first term passes 2^30, and saturates whatever the offset.
        reach = 2**62 // max(int(slope.value), 1) + 1
        codes = clamp(codes, -reach, reach) if reach < 2**31 else codes
        return apply("shift_right", codes.to(INT64) * int(slope.value), 32) + offset
    upper = once(apply("floor", slope / 2.0**32))
    lower, codes = once(truncate(slope - upper * 2.0**32, INT64)), codes.to(INT64)
    return codes * once(truncate(upper, INT64)) + apply("shift_right", codes * lower, 32) + offset


def _extremes(input: Tensor, axes: range) -> tuple[Tensor, Tensor]:
    if not input.size:
        raise ValueError("input is empty, so it has no range")
    kept = input.shape[len(axes) :]
    return reduce(input, axes, Reduction.MIN).reshape(kept), reduce(input, axes, Reduction.MAX).reshape(kept)


def _used_range(input: Tensor, given: Range) -> Range:
    expect("input", input, [INT32])
    least, most = (once(given.value(code, INT32)) for code in _extremes(input, range(input.rank)))
    return Range("the least and greatest of input", once(smaller(least, 0)), most)


@defines("RequantizationRange")
def requantization_range(*, input: Tensor, input_min: Tensor, input_max: Tensor) -> tuple[Tensor, Tensor]:
    return _used_range(input, Range.of("input_*", input_min, input_max)).ends


@defines("QuantizeDownAndShrinkRange")
def shrink(*, input: Tensor, input_min: Tensor, input_max: Tensor, out_type: DType) -> Quantized:
    given = Range.of("input_*", input_min, input_max)
    return _requantized(input, given, _used_range(input, given), out_type)


def _channel_steps(input: Tensor, low: Tensor, high: Tensor) -> Tensor:
    expect("input", input, [INT32], 4)
    return _channel_range("input_*", low, high, input.shape[3]).magnitude() / 2.0**31


@defines("RequantizePerChannel")
def requantize_per_channel(
    *, input: Tensor, input_min: Tensor, input_max: Tensor, requested_output_min: Tensor, requested_output_max: Tensor,
    out_type: DType,
) -> Quantized:  # fmt: skip
    expect_type("out_type", out_type, [UINT8, INT8])
    steps = _channel_steps(input, input_min, input_max)
    requested = Range.of("requested_output_*", requested_output_min, requested_output_max)
    if out_type == INT8:
        ensure(less(requested.low, 0), "requested_output_min must be below 0 for qint8")
    factors = once(smaller(steps / requested.symmetric_scale(out_type), 256).to(FLOAT32))
    return round_to_byte(input.to(FLOAT32) * factors, out_type), *requested.ends


@defines("RequantizationRangePerChannel")
def requantization_range_per_channel(
    *, input: Tensor, input_min: Tensor, input_max: Tensor, clip_value_max: float
) -> tuple[Tensor, Tensor]:
    if not clip_value_max >= 0:
        raise ValueError(f"clip_value_max must be 0 or more, not {clip_value_max}")
    steps = _channel_steps(input, input_min, input_max)
    least, most = _extremes(input, range(3))
    magnitudes = (larger(0 - least.to(FLOAT64), most.to(FLOAT64)) * steps).to(FLOAT32)
    largest = reduce(magnitudes, [0], Reduction.MAX).reshape(())
    high = once(smaller(larger(largest, np.finfo(np.float32).tiny), clip_value_max))
    return where(less(reduce(least, [0], Reduction.MIN).reshape(()), 0), 0 - high, 0), high
