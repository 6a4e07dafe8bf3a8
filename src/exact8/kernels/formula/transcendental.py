"""Transcendental functions of float32, from operations that give the same bits on every CPU.

Error bounds are against the true value, in units in the last place (ulp) of float32. NaN stays NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from exact8 import jit
from exact8.isa import Isa
from exact8.jit import F32, F64, I32, I64, Type, Value, select

from .terms import ROUNDER_BITS, operation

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

# Taylor series, for float64.
_WIDE_EXP = tuple(1 / math.factorial(k) for k in range(11))
_WIDE_LOG = tuple(2 / k for k in range(1, 17, 2))
_WIDE_SIN = tuple((-1) ** (k // 2) / math.factorial(k) for k in range(1, 17, 2))

_LN2 = 0.6931471805599453
_LN2_HIGH = 355 / 512  # So short that its product with any exponent is exact.
_LN2_LOW = _LN2 - _LN2_HIGH
_ROUNDER = 1.5 * 2**23
_WIDE_ROUNDER = 1.5 * 2**52
_BIAS = 127


def copy_sign(magnitude: Value, sign: Value) -> Value:
    return jit.intrinsic(f"copysign.{magnitude.type.suffix}", magnitude.type, magnitude, sign)


def _limit(x: Value, low: float, high: float) -> Value:
    """Unlike `jit.clamp`, keeps NaN."""
    return jit.minimum(high, jit.maximum(low, x))


def _polynomial(
    x: Value, coefficients: Sequence[float], multiply_add: Callable[..., Value] = lambda a, b, c: a * b + c
) -> Value:
    total = jit.constant(x.type, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = multiply_add(total, x, coefficient)
    return total


def _power_of_two(biased_exponent: Value) -> Value:
    """Only the low bits count, so the exponent may still have a rounder's bits above it."""
    if biased_exponent.type.bits == 64:
        return (biased_exponent << 52).view(F64)
    return (biased_exponent << 23).view(F32)


def _reduce_by_ln2(isa: Isa, x: Value, bias: int) -> tuple[Value, Value]:
    """`ROUNDER_BITS + bias + n` and `r`, where `x = n ln 2 + r` and `|r| <= ln 2 / 2`."""
    rounded = isa.fma(x, 1 / _LN2, _ROUNDER + bias)
    n = rounded - (_ROUNDER + bias)
    return rounded.view(I32), isa.fma(n, -_LN2_LOW, isa.fma(n, -_LN2_HIGH, x))


def _exp_reduced(isa: Isa, r: Value) -> Value:
    return _polynomial(r, (1, 1, *_EXP), isa.fma)


def _expm1_reduced(isa: Isa, r: Value) -> Value:
    return isa.fma(r * r, _polynomial(r, _EXP, isa.fma), r)


def _scaled_exp(isa: Isa, x: Value, shift: int) -> Value:
    """`2^shift e^x` for x <= 0. At the lower limit the exponent's field is 0, and so is the result."""
    exponent, r = _reduce_by_ln2(isa, jit.maximum(-(_BIAS + shift) * _LN2, x), _BIAS + shift)
    return _exp_reduced(isa, r) * _power_of_two(exponent)


def exp_nonpositive(isa: Isa, x: Value) -> Value:
    """The same as `exp` for x <= 0, but exactly 0 below -87.7, where `exp` is subnormal."""
    return _scaled_exp(isa, x, 0)


@operation
def exp(isa: Isa, _: Type, x: Value) -> Value:
    """Within 1.5 ulp. Scaling in two steps reaches the subnormals and infinity with one rounding."""
    rounded, r = _reduce_by_ln2(isa, _limit(x, -105, 89), 2 * _BIAS)
    exponents = rounded - ROUNDER_BITS
    first = exponents >> 1
    return _exp_reduced(isa, r) * _power_of_two(first) * _power_of_two(exponents - first)


@operation
def expm1(isa: Isa, _: Type, x: Value) -> Value:
    """Within 2 ulp. It computes half the result, because 2^n alone can overflow."""
    exponent, r = _reduce_by_ln2(isa, _limit(x, -20, 89), _BIAS - 1)
    scale = _power_of_two(exponent)
    return select(abs(x) < 2.0**-25, x, isa.fma(_expm1_reduced(isa, r), scale, scale - 0.5) * 2)


@operation
def tanh(isa: Isa, _: Type, x: Value) -> Value:
    """Within 3 ulp, and never beyond 1."""
    exponent, r = _reduce_by_ln2(isa, jit.minimum(20, abs(x + x)), _BIAS)
    scale = _power_of_two(exponent)
    growth = isa.fma(_expm1_reduced(isa, r), scale, scale - 1)
    return copy_sign(growth / (growth + 2), x)


@operation
def sigmoid(isa: Isa, _: Type, x: Value) -> Value:
    """Within 3 ulp. Both sides of the quotient are scaled up, so that only the division can underflow."""
    shift = 32
    decay = _scaled_exp(isa, -abs(x), shift)
    return select(x < 0, decay, 1 << shift) / (decay + (1 << shift))


def _split_exponent(x: Value) -> tuple[Value, Value]:
    """The integer `n` and `m` from sqrt(1/2) to sqrt(2), where `x = 2^n m` is positive and normal."""
    integer, fraction_bits = (I32, 23) if x.type.bits == 32 else (I64, 52)
    bits = x.view(integer)
    n = (bits - jit.constant(x.type, math.sqrt(0.5)).view(integer)) >> fraction_bits
    return n.to(I32).to(x.type), (bits - (n << fraction_bits)).view(x.type.element)


def _log_of_parts(isa: Isa, n: Value, m: Value) -> Value:
    f = m - 1
    small_terms = isa.fma(f * f, _polynomial(f, _LOG, isa.fma), n * _LN2_LOW)
    return isa.fma(n, _LN2_HIGH, f + small_terms)


def _with_log_limits(x: Value, logarithm: Value) -> Value:
    """Fills in the logarithms of 0, infinity and NaN."""
    return select(x == 0, -math.inf, select(x < math.inf, logarithm, x))


@operation
def log(isa: Isa, _: Type, x: Value) -> Value:
    """Within 1.5 ulp."""
    is_subnormal = x < 2.0**-126
    n, m = _split_exponent(select(is_subnormal, x * 2**23, x))
    logarithm = _log_of_parts(isa, select(is_subnormal, n - 23, n), m)
    return _with_log_limits(x, select(x < 0, math.nan, logarithm))


@operation
def log1p(isa: Isa, type: Type, x: Value) -> Value:
    """`log(1 + x)` for a finite `x` from 0 on."""
    total = 1 + x
    return log(isa, type, total) + (x - (total - 1)) / total


@operation
def softplus(isa: Isa, type: Type, x: Value) -> Value:
    """`log(1 + e^x)`, within 3 ulp."""
    decay = exp(isa, type, -abs(x))
    total = 1 + decay
    lost_in_rounding = decay - (total - 1)
    return jit.maximum(0, x) + (_log_of_parts(isa, *_split_exponent(total)) + lost_in_rounding / total)


@operation
def erf(isa: Isa, _: Type, x: Value) -> Value:
    """Within 4e-7, never beyond 1, and exactly 1 from 4 on."""
    x = _limit(x, -4, 4)
    square = x * x
    ratio = _polynomial(square, _ERF_NUMERATOR, isa.fma) / _polynomial(square, _ERF_DENOMINATOR, isa.fma)
    return _limit(x * ratio, -1, 1)


@operation
def normal_cdf(isa: Isa, _: Type, x: Value) -> Value:
    """`(1 + erf(x / sqrt(2))) / 2`, without its cancellation in the lower tail. Exactly 0 below -7."""
    inverse_tail = _polynomial(abs(x), (1.0, *_NORMAL_TAIL), isa.fma)
    for _squaring in range(4):
        inverse_tail = inverse_tail * inverse_tail
    tail = 0.5 / select(abs(x) > 7, math.inf, inverse_tail)
    return select(x < 0, tail, 1 - tail)


def _wide_log(x: Value) -> Value:
    n, m = _split_exponent(x)
    s = (m - 1) / (m + 1)
    return _with_log_limits(x, n * _LN2 + s * _polynomial(s * s, _WIDE_LOG))


def _wide_exp(x: Value) -> Value:
    """For results that will be rounded to float32."""
    x, rounder = _limit(x, -110, 110), _WIDE_ROUNDER + 1023
    rounded = x * (1 / _LN2) + rounder
    return _polynomial(x - (rounded - rounder) * _LN2, _WIDE_EXP) * _power_of_two(rounded.view(I64))


@operation
def power(_isa: Isa, _: Type, x: Value, y: Value) -> Value:
    """C's `powf`, within 0.501 ulp: so exact wherever float32 holds the result."""
    x, y = jit.unify(x, y)
    magnitude = _wide_exp(y.to(F64) * _wide_log(abs(x).to(F64))).to(F32)
    bounded = jit.clamp(y, -(2**24), 2**24)  # Every float32 beyond is an even integer too.
    whole = bounded.to(I32)
    is_integer = whole.to(F32) == bounded
    signed = select(is_integer & ((whole & 1) == 1), copy_sign(magnitude, x), magnitude)
    is_complex = ~is_integer & (x < 0) & (x > -math.inf)
    is_one = (y == 0) | (x == 1) | ((x == -1) & (abs(y) == math.inf))
    return select(is_one, 1, select(is_complex, math.nan, signed))


def _modulo_two(x: Value) -> Value:
    """From -1 to 1, for a float64 of at most 52 significant bits."""
    rounder = 2 * _WIDE_ROUNDER
    return select(abs(x) < 2.0**52, x - ((x + rounder) - rounder), 0)


def _sine(x: Value, phase: float) -> Value:
    """`sin(x + phase pi)`. It divides by pi a piece at a time, and drops whole turns from each exact product."""
    wide = x.to(F64)
    half_turns = wide * 0 + phase  # NaN unless x is finite
    parity = jit.constant(I64, 0)
    for end in range(_PIECE_BITS, _INVERSE_PI_BITS + 1, _PIECE_BITS):
        piece = (_INVERSE_PI >> _INVERSE_PI_BITS - end) % 2**_PIECE_BITS
        half_turns = half_turns + _modulo_two(wide * math.ldexp(piece, -end))
        # Staying near 0 keeps the next piece's low bits, which are all that is left near a zero of the sine.
        rounded = half_turns + _WIDE_ROUNDER
        half_turns, parity = half_turns - (rounded - _WIDE_ROUNDER), parity ^ rounded.view(I64)
    angle = half_turns * math.pi
    sine = angle * _polynomial(angle * angle, _WIDE_SIN)
    return (sine.view(I64) ^ (parity << 63)).view(F64).to(F32)


@operation
def sin(_isa: Isa, _: Type, x: Value) -> Value:
    """Within 0.51 ulp for every finite float32."""
    return _sine(x, -0.0)  # Adding this zero keeps the sign of the other.


@operation
def cos(_isa: Isa, _: Type, x: Value) -> Value:
    """Within 0.51 ulp for every finite float32."""
    return _sine(x, 0.5)
