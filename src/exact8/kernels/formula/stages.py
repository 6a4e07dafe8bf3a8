"""The arithmetic between integer sums and a layer's result, as formulas. See docs/arithmetic.md."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from exact8.jit import F32, F64, I32, Type
from exact8.numerics import INT32_MAX, Array, Codes, DType, Rounding

from .terms import ROUNDER_BITS, Term

# Beyond this every 8-bit result saturates, and within it float32 can be rounded by an addition.
_SATURATED = 2.0**22

_Formula = TypeVar("_Formula")
"""A `Term`, or a traced tensor, which has the same arithmetic."""


@dataclass(frozen=True, eq=False)
class ResultFormat:
    """A result's type, and the clamp in real units before it is rounded."""

    dtype: DType
    codes: Codes | None = None
    """How the result is quantized. None for a float, or for int32 in the units of the sums."""
    low: float = -math.inf
    high: float = math.inf
    rounding: Rounding = "half_even"

    @property
    def unit(self) -> Array:
        """The real value of one step of a float or requantized result."""
        return self.codes.scale if self.codes else np.ones(())

    def bounds(self, unit: Array) -> Array:
        """The clamp in steps of `unit`, lower end first even if the unit is negative."""
        with np.errstate(over="ignore"):
            return np.sort(np.stack([self.low / unit, self.high / unit]), axis=0)


@dataclass(frozen=True, eq=False)
class Summand:
    """A tensor that is added after the bias and before the clamp."""

    term: Term
    codes: Codes
    requantize_first: Codes | None = None
    """The 8-bit quantization that the value passes through before the sum, if any."""


def centred(codes: Term, zero_point: Array) -> Term:
    """`code - zero_point` in int32."""
    return codes.to(I32) - zero_point if zero_point.any() else codes.to(I32)


def bias_fits_int32(bias: Array, bound: int) -> bool:
    """Whether an integer bias can join sums of at most this magnitude."""
    return bound + int(np.abs(bias.astype(np.int64)).max(initial=0)) <= INT32_MAX


def weighted_sum(parts: Sequence[tuple[_Formula, Any]], start: Any = None) -> _Formula:
    """`start + sum(value * factor)` in float32. Each factor is rounded once, and each part is one FMA."""
    total = start
    for value, factor in parts:
        formula: Any = value
        total = formula * factor if total is None else formula.apply("fma", factor, total)
    result: _Formula = total
    return result


def add_bias(exact_sums: Callable[[Array | int], Term], bound: int, bias: Array | None) -> Term:
    """The sums plus an integer bias, in int32 if `bound` shows that they fit, and otherwise in float64."""
    if bias is None or bias.dtype.kind == "f":
        return exact_sums(0)
    bias = bias.astype(np.int64)
    if bias_fits_int32(bias, bound):
        return exact_sums(bias)
    return exact_sums(0).to(F64) + bias


def to_output(
    sums: Term, scale: Array, output: ResultFormat, bias: Array | None = None, summand: Summand | None = None
) -> Term:
    """From exact sums whose step is `scale`, and a bias in real units. An integer bias is already in them."""
    real_bias = bias.astype(np.float64) if bias is not None and bias.dtype.kind == "f" else None
    if output.dtype == np.int32:
        return _to_int32(sums, scale, output, real_bias, summand)
    first = summand and summand.requantize_first
    unit = first.scale if first else output.unit
    value = weighted_sum([(sums.to(F32), scale / unit)], None if real_bias is None else real_bias / unit)
    if first:
        low, high = first.limits
        value = value.apply("clamp", low - first.zero_point, high - first.zero_point)
        value = value.apply(f"round_{output.rounding}") * (unit / output.unit)
    if summand:
        added = centred(summand.term, summand.codes.zero_point).to(F32)
        value = weighted_sum([(added, summand.codes.scale / output.unit)], value)
    return finish(value, output)


def finish(value: Term, output: ResultFormat) -> Term:
    """Clamp a float32 value that counts in the output's unit, and give it the output's type."""
    if output.codes is None:
        value = value.apply("at_least", output.low) if output.low > -math.inf else value
        value = value.apply("at_most", output.high) if output.high < math.inf else value
        return value.to(Type.of(output.dtype))
    low, high = np.clip(output.bounds(output.unit), -_SATURATED, _SATURATED)
    if output.rounding == "half_away":
        value, low = value.apply("clamp", low, high).apply("round_half_away"), -_SATURATED
    elif np.any(high < output.codes.limits[1] - output.codes.zero_point):
        value = value.apply("at_most", high)
    offset = Term.constant(output.codes.zero_point - ROUNDER_BITS, I32)
    return value.apply("to_codes", low, offset, type=Type.of(output.dtype))


def finish_int32(value: Term, unit: Array, output: ResultFormat) -> Term:
    """Clamp, round and saturate an int32 or float64 value whose step is `unit`."""
    low, high = np.clip(output.bounds(unit), -INT32_MAX - 1, INT32_MAX)
    if value.type == F64:
        return value.apply("clamp", low, high).apply(f"round_{output.rounding}").to(I32)
    if output.low == -math.inf and output.high == math.inf:
        return value
    return value.apply("clamp", _round(low, output.rounding), _round(high, output.rounding))


def _to_int32(sums: Term, scale: Array, output: ResultFormat, bias: Array | None, summand: Summand | None) -> Term:
    """What cannot be done in integers is done in float64, which holds every int32."""
    unit, value = (output.unit, sums.to(F64) * (scale / output.unit)) if output.codes else (scale, sums)
    if bias is not None:
        value = value.to(F64) + bias / unit
    if summand:
        added = centred(summand.term, summand.codes.zero_point).to(F64)
        value = value.to(F64) + added * (summand.codes.scale / unit)
    return finish_int32(value, unit, output)


def _round(values: Array, rounding: Rounding) -> Array:
    nearest = np.rint(values)
    is_tie = np.abs(values - nearest) == 0.5
    return np.where(is_tie, values + np.copysign(0.5, values), nearest) if rounding == "half_away" else nearest
