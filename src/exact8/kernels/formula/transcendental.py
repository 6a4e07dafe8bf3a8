"""Transcendental functions of float32, from operations that give the same bits on every CPU.

Error bounds are against the true value, in units in the last place (ulp) of float32. NaN stays NaN.
Each operation also takes float64, for which `float64.py` defines it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from exact8 import jit
from exact8.isa import Isa
from exact8.jit import F32, F64, I32, I64, Type, Value, Var, select, when

from . import float64
from .float_parts import (
    any_lane,
    copy_sign,
    limit,
    polynomial,
    power_of_two,
    split_exponent,
    with_log_limits,
    with_lost_part,
    with_power_limits,
)
from .terms import OPERATIONS, ROUNDER_BITS, Emitter, operation

# From scripts/fit_polynomials.py. The constant term comes first.
_EXP = (0.49999997, 0.16666543, 0.0416672, 0.008366514, 0.0013882522)
_LOG = (-0.49999988, 0.33333325, -0.25001583, 0.20001975, -0.16609082, 0.14181814, -0.13242985, 0.12904494, -0.07621856)
_ERF_NUMERATOR = (1.1283791, 0.19354469, 0.053101674, 0.0038833208, 0.00028456433, 1.9867725e-06)
_ERF_DENOMINATOR = (1.0, 0.50485706, 0.11534982, 0.015207207, 0.0011855635, 3.7419988e-05)
_NORMAL_TAIL = (
    0.04986787, 0.02113674, 0.0032879415, 2.894891e-05, 5.005423e-05, 7.752555e-06, -1.1863234e-06, 1.6313508e-07,
)  # fmt: skip
_INVERSE_PI = 0x517CC1B727220A94FE13ABE8FA9A6EE06DB14ACC9E21C820F

_INVERSE_PI_BITS = 196
_PIECE_BITS = 28  # A float32 times this many bits is exact in float64, and even from 2^52 on.

# Taylor series, for steps in float64 towards a float32 result.
_WIDE_EXP = tuple(1 / math.factorial(k) for k in range(11))
_WIDE_LOG = tuple(2 / k for k in range(1, 17, 2))
_MODERATE_ANGLE = 2.0**17
_WIDE_SIN = tuple((-1) ** (k // 2) / math.factorial(k) for k in range(1, 17, 2))

_LN2 = 0.6931471805599453
_LN2_HIGH = 355 / 512  # So short that its product with any exponent is exact.
_LN2_LOW = _LN2 - _LN2_HIGH
_ROUNDER = 1.5 * 2**23
_WIDE_ROUNDER = 1.5 * 2**52
_BIAS = 127


def _or_in_float64(wide: Callable[..., Value]) -> Callable[[Emitter], Emitter]:
    """Register a function of float32, and what stands in for it in float64."""

    def register(narrow: Emitter) -> Emitter:
        @functools.wraps(narrow)
        def emit(isa: Isa, type: Type, *inputs: Value) -> Value:
            return wide(*inputs) if inputs[0].type.element == F64 else narrow(isa, type, *inputs)

        return operation(emit)

    return register


def _by_way_of_float64(wide: Callable[[Value], Value]) -> Emitter:
    """Within 0.501 ulp."""
    return lambda _isa, type, x: wide(x.to(F64)).to(type)


OPERATIONS.update(
    (name, _by_way_of_float64(getattr(float64, name)))
    for name in ("tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh")
)


def _reduce_by_ln2(isa: Isa, x: Value, bias: int) -> tuple[Value, Value]:
    """`ROUNDER_BITS + bias + n` and `r`, where `x = n ln 2 + r` and `|r| <= ln 2 / 2`."""
    rounded = isa.fma(x, 1 / _LN2, _ROUNDER + bias)
    n = rounded - (_ROUNDER + bias)
    return rounded.view(I32), isa.fma(n, -_LN2_LOW, isa.fma(n, -_LN2_HIGH, x))


def _exp_reduced(isa: Isa, r: Value) -> Value:
    return polynomial(r, (1, 1, *_EXP), isa.fma)


def _expm1_reduced(isa: Isa, r: Value) -> Value:
    return isa.fma(r * r, polynomial(r, _EXP, isa.fma), r)


def _scaled_exp(isa: Isa, x: Value, shift: int) -> Value:
    """`2^shift e^x` for x <= 0. At the lower limit the exponent's field is 0, and so is the result."""
    exponent, r = _reduce_by_ln2(isa, jit.maximum(-(_BIAS + shift) * _LN2, x), _BIAS + shift)
    return _exp_reduced(isa, r) * power_of_two(exponent)


def exp_nonpositive(isa: Isa, x: Value) -> Value:
    """The same as `exp` for x <= 0, but exactly 0 below -87.7, where `exp` is subnormal."""
    return _scaled_exp(isa, x, 0)


@_or_in_float64(float64.exp)
def exp(isa: Isa, _: Type, x: Value) -> Value:
    """Within 1.5 ulp. Scaling in two steps reaches the subnormals and infinity with one rounding."""
    rounded, r = _reduce_by_ln2(isa, limit(x, -105, 89), 2 * _BIAS)
    exponents = rounded - ROUNDER_BITS
    first = exponents >> 1
    return _exp_reduced(isa, r) * power_of_two(first) * power_of_two(exponents - first)


@_or_in_float64(float64.expm1)
def expm1(isa: Isa, _: Type, x: Value) -> Value:
    """Within 2 ulp. It computes half the result, because 2^n alone can overflow."""
    exponent, r = _reduce_by_ln2(isa, limit(x, -20, 89), _BIAS - 1)
    scale = power_of_two(exponent)
    return select(abs(x) < 2.0**-25, x, isa.fma(_expm1_reduced(isa, r), scale, scale - 0.5) * 2)


@_or_in_float64(float64.tanh)
def tanh(isa: Isa, _: Type, x: Value) -> Value:
    """Within 3 ulp, and never beyond 1."""
    exponent, r = _reduce_by_ln2(isa, jit.minimum(20, abs(x + x)), _BIAS)
    scale = power_of_two(exponent)
    growth = isa.fma(_expm1_reduced(isa, r), scale, scale - 1)
    return copy_sign(growth / (growth + 2), x)


@_or_in_float64(float64.sigmoid)
def sigmoid(isa: Isa, _: Type, x: Value) -> Value:
    """Within 3 ulp. Both sides of the quotient are scaled up, so that only the division can underflow."""
    shift = 32
    decay = _scaled_exp(isa, -abs(x), shift)
    return select(x < 0, decay, 1 << shift) / (decay + (1 << shift))


def _log_of_parts(isa: Isa, n: Value, m: Value) -> Value:
    f = m - 1
    small_terms = isa.fma(f * f, polynomial(f, _LOG, isa.fma), n * _LN2_LOW)
    return isa.fma(n, _LN2_HIGH, f + small_terms)


@_or_in_float64(float64.log)
def log(isa: Isa, _: Type, x: Value) -> Value:
    """Within 1.5 ulp."""
    is_subnormal = x < 2.0**-126
    n, m = split_exponent(select(is_subnormal, x * 2**23, x))
    logarithm = _log_of_parts(isa, select(is_subnormal, n - 23, n), m)
    return with_log_limits(x, select(x < 0, math.nan, logarithm))


@_or_in_float64(float64.log1p)
def log1p(isa: Isa, type: Type, x: Value) -> Value:
    """`log(1 + x)`, within 2 ulp. It keeps the sign of a zero."""
    total = 1 + x
    return with_lost_part(x, total, log(isa, type, total))


@_or_in_float64(float64.softplus)
def softplus(isa: Isa, type: Type, x: Value) -> Value:
    """`log(1 + e^x)`, within 3 ulp."""
    decay = exp(isa, type, -abs(x))
    total = 1 + decay
    lost_in_rounding = decay - (total - 1)
    return jit.maximum(0, x) + (_log_of_parts(isa, *split_exponent(total)) + lost_in_rounding / total)


@_or_in_float64(float64.erf)
def erf(isa: Isa, _: Type, x: Value) -> Value:
    """Within 4e-7, never beyond 1, and exactly 1 from 4 on."""
    x = limit(x, -4, 4)
    square = x * x
    ratio = polynomial(square, _ERF_NUMERATOR, isa.fma) / polynomial(square, _ERF_DENOMINATOR, isa.fma)
    return limit(x * ratio, -1, 1)


@_or_in_float64(float64.normal_cdf)
def normal_cdf(isa: Isa, _: Type, x: Value) -> Value:
    """`(1 + erf(x / sqrt(2))) / 2`, without its cancellation in the lower tail. Exactly 0 below -7."""
    inverse_tail = polynomial(abs(x), (1.0, *_NORMAL_TAIL), isa.fma)
    for _squaring in range(4):
        inverse_tail = inverse_tail * inverse_tail
    tail = 0.5 / select(abs(x) > 7, math.inf, inverse_tail)
    return select(x < 0, tail, 1 - tail)


def _wide_log(x: Value) -> Value:
    n, m = split_exponent(x)
    s = (m - 1) / (m + 1)
    return with_log_limits(x, n * _LN2 + s * polynomial(s * s, _WIDE_LOG))


def _wide_exp(x: Value) -> Value:
    """For results that will be rounded to float32."""
    x, rounder = limit(x, -110, 110), _WIDE_ROUNDER + 1023
    rounded = x * (1 / _LN2) + rounder
    return polynomial(x - (rounded - rounder) * _LN2, _WIDE_EXP) * power_of_two(rounded.view(I64))


@_or_in_float64(float64.power)
def power(_isa: Isa, _: Type, x: Value, y: Value) -> Value:
    """C's `powf`, within 0.501 ulp: so exact wherever float32 holds the result."""
    x, y = jit.unify(x, y)
    magnitude = _wide_exp(y.to(F64) * _wide_log(abs(x).to(F64))).to(F32)
    return with_power_limits(x, y, magnitude)


def _modulo_two(x: Value) -> Value:
    """From -1 to 1, for a float64 of at most 52 significant bits."""
    rounder = 2 * _WIDE_ROUNDER
    return select(abs(x) < 2.0**52, x - ((x + rounder) - rounder), 0)


def _sine(x: Value, phase: float) -> Value:
    """`sin(x + phase pi)`. Each lane's result is its own, whichever way its neighbours take."""
    wide, is_large = x.to(F64), ~(abs(x) < _MODERATE_ANGLE)
    half_turns, parity = map(Var, _moderate_half_turns(wide, phase))
    with when(any_lane(is_large)):
        for part, of_large in zip((half_turns, parity), _half_turns(wide, phase), strict=True):
            part.set(select(is_large, of_large, part))
    angle = half_turns * math.pi
    sine = angle * polynomial(angle * angle, _WIDE_SIN)
    return (sine.view(I64) ^ (parity << 63)).view(F64).to(F32)


def _half_turns(x: Value, phase: float) -> tuple[Value, Value]:
    """`x / pi + phase`, as its distance from an integer and that integer's low bit.

    It divides by pi a piece at a time, and drops whole turns from each exact product.
    """
    half_turns = x * 0 + phase  # NaN unless x is finite
    parity = jit.constant(I64, 0)
    for end in range(_PIECE_BITS, _INVERSE_PI_BITS + 1, _PIECE_BITS):
        half_turns = half_turns + _modulo_two(x * _inverse_pi_bits(end - _PIECE_BITS, end))
        # Staying near 0 keeps the next piece's low bits, which are all that is left near a zero of the sine.
        rounded = half_turns + _WIDE_ROUNDER
        half_turns, parity = half_turns - (rounded - _WIDE_ROUNDER), parity ^ rounded.view(I64)
    return half_turns, parity


def _moderate_half_turns(x: Value, phase: float) -> tuple[Value, Value]:
    """The same, where only the first piece can make whole turns."""
    leading = x * _inverse_pi_bits(0, _PIECE_BITS) + phase
    rounded = leading + _WIDE_ROUNDER
    second = x * _inverse_pi_bits(_PIECE_BITS, 2 * _PIECE_BITS)
    rest = x * _inverse_pi_bits(2 * _PIECE_BITS, _INVERSE_PI_BITS)
    return leading - (rounded - _WIDE_ROUNDER) + second + rest, rounded.view(I64)


def _inverse_pi_bits(start: int, end: int) -> float:
    return math.ldexp((_INVERSE_PI >> _INVERSE_PI_BITS - end) % 2 ** (end - start), -end)


@_or_in_float64(float64.sin)
def sin(_isa: Isa, _: Type, x: Value) -> Value:
    """Within 0.51 ulp for every finite float32."""
    return _sine(x, -0.0)  # Adding this zero keeps the sign of the other.


@_or_in_float64(float64.cos)
def cos(_isa: Isa, _: Type, x: Value) -> Value:
    """Within 0.51 ulp for every finite float32."""
    return _sine(x, 0.5)
