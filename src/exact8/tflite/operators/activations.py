"""Functions of one tensor. On codes, each is a table that follows its reference kernel."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from exact8.graph.operators import elementwise
from exact8.graph.tracing import quantized
from exact8.graph.tracing.tensor import BOOL, FLOAT32, Tensor, apply
from exact8.numerics import Array

from .. import integers
from ..integers import Multiplier, half_away, halved, product, saturated
from ..model import CODES, Operation
from .stages import by_table, centred, code_bounds, dequantized, narrowed, ratio_of, rescaled, rounded, where_less
from .table import ANY, FLOAT, INDICES, QUANTIZED, REAL, builtin

_OnFloats: TypeAlias = Callable[[Tensor, Operation], Tensor]
_OnSteps: TypeAlias = Callable[[Array, Operation], Array]


def _unary(code: str, on_floats: _OnFloats, on_steps: _OnSteps | None = None, others: tuple[str, ...] = ()) -> None:
    @builtin(code, types=(*(REAL if on_steps else FLOAT), *others), elementwise=True)
    def unary(x: Tensor, *, operation: Operation) -> Tensor:
        if on_steps and x.dtype in CODES:
            return by_table(x, operation, lambda steps: on_steps(steps, operation))
        return on_floats(x, operation)


def _formula(name: str) -> _OnFloats:
    return lambda x, _: apply(name, x)


def _in_float32(function: Callable[[np.float32], float]) -> _OnSteps:
    """Each code is dequantized, mapped and quantized."""

    def on_steps(steps: Array, operation: Operation) -> Array:
        results = np.array([function(real) for real in operation.input().scale * steps.astype(np.float32)], np.float32)
        return half_away(results * (1 / operation.output.scale)) + operation.output.zero_point

    return on_steps


def _single(function: Callable[[float], float]) -> Callable[[np.float32], np.float32]:
    """Rounded once from double precision, so that no library's float32 version has a say."""
    return lambda x: np.float32(function(float(x)))


_exp, _tanh = _single(lambda x: math.exp(min(x, 100))), _single(math.tanh)


def _ratio(operation: Operation) -> Multiplier:
    return ratio_of(operation, operation.input().scale)


def _clamped(low: float, high: float) -> tuple[_OnFloats, _OnSteps]:
    def on_steps(steps: Array, operation: Operation) -> Array:
        source, output = operation.input(), operation.output
        if operation.is_micro and high == 6:  # It takes the two quantizations for one.
            return np.asarray(steps + source.zero_point).clip(*code_bounds(source, low, high))
        return np.asarray(_ratio(operation).times(steps) + output.zero_point).clip(*code_bounds(output, low, high))

    return lambda x, _: quantized.clamp(x, low, high), on_steps


def _leaky(steps: Array, operation: Operation) -> Array:
    alpha = operation.option("alpha")
    below = ratio_of(operation, operation.input().scale, abs(alpha)).times(steps) * (-1 if alpha < 0 else 1)
    return np.asarray(np.where(steps < 0, below, _ratio(operation).times(steps)) + operation.output.zero_point)


def _squashed(real: Callable[[np.float32], float], fixed: Callable[[Array, int, int], Array], places: int) -> _OnSteps:
    """Micro computes in fixed point, and takes the output's quantization for granted."""

    def on_steps(steps: Array, operation: Operation) -> Array:
        if not operation.is_micro or operation.output.dtype != np.int8:
            return _in_float32(real)(steps, operation)
        to_fixed = Multiplier.of(float(operation.input().scale) * 2**27)
        radius = math.floor(15 * 2.0 ** (27 - int(to_fixed.exponent)))
        codes = halved(fixed(to_fixed.times(steps), 4, 32), places) - (128 if fixed is integers.logistic else 0)
        return np.where(steps <= -radius, -128, np.where(steps >= radius, 127, codes))

    return on_steps


def _hard_swish(steps: Array, operation: Operation) -> Array:
    """In 16 bits: the input on the output's scale, times a ramp from 0 to 1."""
    fine, unit = steps << 7, (np.float64 if operation.is_micro else np.float32)(operation.input().scale) / 128
    to_output, to_ramp = Multiplier.of(unit / operation.output.scale), Multiplier.of(unit / np.float32(3 / 32768))
    if to_output.exponent > 0:
        raise ValueError("its input's scale is 128 times its output's, or more")
    output_factor, ramp_factor = (saturated(halved(each.fraction, 16), 16) for each in (to_output, to_ramp))
    left = max(int(to_ramp.exponent), 0)
    ramp = product(saturated(fine << max(left - 1, 0), 16), ramp_factor, 16)
    ramp = saturated(ramp << 1, 16) if left else halved(ramp, -to_ramp.exponent)
    gated = ((ramp + 32768) >> 1) * product(fine, output_factor, 16)
    result = np.sign(gated) * (np.abs(gated) >> 15)
    # Past 15 places, the reference's mask for rounding overflows int16.
    result = halved(result, -to_output.exponent) if to_output.exponent > -16 else np.where(result < 0, -1, 1)
    return np.asarray(result + operation.output.zero_point)


def _inverse_root(steps: Array, operation: Operation) -> Array:
    """Zero gives the largest code. So does a negative number, which LiteRT refuses."""
    scale = Multiplier.of(1 / float(np.sqrt(operation.input().scale) * operation.output.scale)).shifted(-20)
    codes = scale.times(integers.inverse_root(steps).shifted(20).times(1)) + operation.output.zero_point
    return np.where(steps > 0, codes, operation.output.limits[1])


def _gelu(steps: Array, operation: Operation) -> Array:
    def approximately(x: np.float32) -> float:
        inner = np.float32(math.sqrt(2 / math.pi)) * (x + np.float32(0.044715) * x * x * x)
        return float(np.float32(0.5) * x * (1 + _tanh(inner)))

    def exactly(x: np.float32) -> float:
        return float(np.float32(0.5) * x * _single(math.erfc)(x * np.float32(-math.sqrt(0.5))))

    return _in_float32(approximately if operation.option("approximate") else exactly)(steps, operation)


def _absolute(steps: Array, operation: Operation) -> Array:
    return np.asarray(_ratio(operation).times(np.abs(steps)) + operation.output.zero_point)


_unary("RELU", *_clamped(0, math.inf))
_unary("RELU6", *_clamped(0, 6))
_unary("RELU_N1_TO_1", *_clamped(-1, 1))
_unary("RELU_0_TO_1", *_clamped(0, 1))
_unary("LEAKY_RELU", lambda x, operation: elementwise.leaky_relu(x, alpha=operation.option("alpha")), _leaky)
_unary("LOGISTIC", _formula("sigmoid"), _squashed(lambda x: float(1 / (1 + _exp(-x))), integers.logistic, 23))
_unary("TANH", _formula("tanh"), _squashed(lambda x: float(_tanh(x)), integers.tanh, 24))
_unary("HARD_SWISH", lambda x, _: elementwise.hard_swish(x), _hard_swish)
_unary("ELU", lambda x, _: elementwise.elu(x), _in_float32(lambda x: math.expm1(x) if x < 0 else float(x)))
_unary("GELU", lambda x, op: elementwise.gelu(x, approximate="tanh" if op.option("approximate") else "none"), _gelu)
_unary("EXP", _formula("exp"), _in_float32(lambda x: float(_exp(x))))
_unary("LOG", _formula("log"), _in_float32(lambda x: math.log(x) if x > 0 else -math.inf))
_unary("RSQRT", lambda x, _: 1 / apply("sqrt", x), _inverse_root)
_unary("ABS", _formula("absolute"), _absolute, INDICES)
_unary("NEG", _formula("negate"), others=INDICES)
_unary("SIGN", _formula("sign"), others=INDICES)
_unary("SQUARE", lambda x, _: x * x)
_unary("SQRT", _formula("sqrt"))
for _name in ("sin", "cos", "floor", "ceil", "round"):
    _unary(_name.upper(), _formula(_name))


@builtin("PRELU", types=REAL, elementwise=True)
def parametric_relu(x: Tensor, slope: Tensor, *, operation: Operation) -> Tensor:
    if x.dtype == FLOAT32:
        return elementwise.parametric_relu(x, slope)
    (source, alpha), output = map(operation.input, (0, 1)), operation.output
    steps = centred(x, source)
    below = rescaled(steps * centred(slope, alpha), ratio_of(operation, source.scale, alpha.scale), output.zero_point)
    return narrowed(where_less(steps, 0, below, rescaled(steps, _ratio(operation), output.zero_point)), output)


def _lacks_to_quantize(operation: Operation) -> str | None:
    if any(each.scales.size > 1 for each in operation.results):
        return "with several scales"
    return next((f"to {each.type_name}" for each in operation.results if each.dtype.itemsize > 2), None)


@builtin("QUANTIZE", types=(*REAL, "int16"), lacks=_lacks_to_quantize, elementwise=True)
def quantize(x: Tensor, *, operation: Operation) -> Tensor:
    output = operation.output
    if x.dtype == FLOAT32:
        return rounded(x / output.scale, output)
    ratio = _ratio(operation)
    if x.dtype in CODES:
        return by_table(x, operation, lambda steps: ratio.times(steps) + output.zero_point)
    return narrowed(rescaled(centred(x, operation.input()), ratio, output.zero_point), output)


@builtin("DEQUANTIZE", types=(*QUANTIZED, "int16", "float16"), elementwise=True)
def dequantize(x: Tensor, *, operation: Operation) -> Tensor:
    return x.to(FLOAT32) if x.dtype.kind == "f" else dequantized(x, operation.input())


@builtin("CAST", types=ANY, elementwise=True)
def cast(x: Tensor, *, operation: Operation) -> Tensor:
    """A float saturates, and NaN gives the largest integer."""
    output = operation.output
    if x.dtype != FLOAT32 or output.dtype.kind not in "iu":
        return x.to(output.dtype)
    within = x if output.dtype.itemsize > 2 else apply("clamp", x, *output.limits)
    return apply("where", apply("is_nan", x, dtype=BOOL), output.limits[1], within.to(output.dtype), mixed=True)


@builtin("LOGICAL_NOT", types=["bool"], elementwise=True)
def logical_not(x: Tensor, *, operation: Operation) -> Tensor:
    return apply("logical_not", x)
