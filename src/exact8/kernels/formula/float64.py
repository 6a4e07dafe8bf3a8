"""Transcendental functions of float64, from operations that give the same bits on every CPU.

They use no fused multiply-add, which `portable` lacks for this type. Error bounds are against the true value, in
units in the last place (ulp). NaN stays NaN.
"""

from __future__ import annotations

import math

from exact8 import jit
from exact8.jit import F64, I64, U64, Value, select

from .float_parts import (
    copy_sign,
    limit,
    polynomial,
    power_of_two,
    split_exponent,
    with_log_limits,
    with_lost_part,
    with_power_limits,
)
from .pairs import Pair, exact_product, exact_sum

# From scripts/fit_polynomials.py. The constant term comes first.
_ERFC = (
    1.2329951186255526, -0.13962111684056253, 0.015379652102619558, 0.06809705425469323, -0.10103906603629459,
    0.09373283499833023, -0.0663303658124095, 0.03716751553777026, -0.01619773405599449, 0.005031969975753176,
    -0.0007577732973669146, -0.00019925668432389153, 0.00015062169704678355, -2.439924428312988e-05,
    -1.1222046316669005e-05, 5.709784760966506e-06, 2.9377854943443786e-07, -8.254699744871162e-07,
    7.471952780500971e-08, 1.1005996198640057e-07, -1.799947545903142e-08, -1.4091982822555755e-08,
    1.868487385473519e-09, 1.263782858042137e-09,
)  # fmt: skip
_TURNS_IN_A_RADIAN = int(
    "28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E4107F9458EAF7AEF1586DC91B8E909374B801924BBA827464873F877A"
    "C72C4A69CFBA208D7D4BAED1213A671C09AD17DF904E64758E60D4CE7D272117E2EF7E4A0EC7FE25FFF7816603FBCBC462D682"
    "9B47DB4D9FB3C9F2C26DD3D18FD9A797FA8B5D49EEB1FAF97C5ECF41CE7DE294A4BA9AFED7EC47E357421580CC11BF1EDAEA",
    16,
)
_LN2_HIGH, _LN2_LOW = 0.6931471805592082, 7.371002565167799e-13
_PI_LOW = 1.2246467991473532e-16

# Taylor series. All but the last leave out their first terms, which are added with more care.
_EXP = tuple(1 / math.factorial(k) for k in range(2, 15))
_LOG = tuple(2 / k for k in range(3, 27, 2))
_SIN = tuple((-1) ** (k // 2) / math.factorial(k) for k in range(3, 19, 2))
_COS = tuple((-1) ** (k // 2) / math.factorial(k) for k in range(4, 20, 2))
_ATAN = tuple((-1) ** (k // 2) / k for k in range(3, 43, 2))
_ERF = tuple((-1) ** k * 2 / (math.sqrt(math.pi) * math.factorial(k) * (2 * k + 1)) for k in range(16))

_LN2 = _LN2_HIGH + _LN2_LOW
_ROUNDER = 1.5 * 2**52
_BIAS = 1023
_TURN_WORDS = 20  # Of 64 bits. The first is before the binary point.
_HUGE = 2.0**28  # From here on, 1 is lost beside the square.


def _sqrt(x: Value) -> Value:
    return jit.intrinsic(f"sqrt.{x.type.suffix}", x.type, x)


def _reduce_by_ln2(x: Value, low: Value | float = 0.0) -> tuple[Value, Pair]:
    """The integer `n` and `e^r - 1`, where `x + low = n ln 2 + r` and `|r| <= ln 2 / 2`."""
    rounded = x * (1 / _LN2) + _ROUNDER
    n = rounded - _ROUNDER
    r = exact_sum(x - n * _LN2_HIGH, low - n * _LN2_LOW)
    growth = Pair(r.high, r.high * r.high * polynomial(r.high, _EXP) + r.low * (1 + r.high))
    return rounded.view(I64) - jit.constant(F64, _ROUNDER).view(I64), growth


def _scaled_exp(x: Value, low: Value | float = 0.0, shift: int = 0) -> Value:
    """`2^shift e^(x + low)`, for a small `low`. Scaling in two steps reaches the subnormals and infinity."""
    n, growth = _reduce_by_ln2(limit(x, -800, 800), low)
    total = exact_sum(jit.constant(x.type, 1), growth.high)
    exponents = n + (2 * _BIAS + shift)
    first = exponents >> 1
    return (total.high + (total.low + growth.low)) * power_of_two(first) * power_of_two(exponents - first)


def exp(x: Value) -> Value:
    """Within 1 ulp."""
    return _scaled_exp(x)


def expm1(x: Value) -> Value:
    """Within 1.5 ulp. It computes half the result, because 2^n alone can overflow."""
    n, growth = _reduce_by_ln2(limit(x, -40, 709.9))
    scale = power_of_two(n + (_BIAS - 1))
    half = exact_sum(growth.high * scale, scale - 0.5)
    return select(abs(x) < 2.0**-54, x, (half.high + (half.low + growth.low * scale)) * 2)


def sinh(x: Value) -> Value:
    """Within 2.5 ulp."""
    growth = expm1(abs(x))
    return copy_sign(select(abs(x) > 20, _scaled_exp(abs(x), shift=-1), (growth + growth / (growth + 1)) * 0.5), x)


def cosh(x: Value) -> Value:
    """Within 2 ulp."""
    half = _scaled_exp(abs(x), shift=-1)
    return half + 0.25 / half


def tanh(x: Value) -> Value:
    """Within 3 ulp, and never beyond 1."""
    growth = expm1(jit.minimum(40, abs(x + x)))
    return copy_sign(growth / (growth + 2), x)


def sigmoid(x: Value) -> Value:
    """Within 3 ulp."""
    decay = exp(-abs(x))
    return select(x < 0, decay, 1) / (decay + 1)


def softplus(x: Value) -> Value:
    """`log(1 + e^x)`, within 3 ulp."""
    return jit.maximum(0, x) + log1p(exp(-abs(x)))


def _split_any_exponent(x: Value) -> tuple[Value, Value]:
    is_subnormal = x < 2.0**-1022
    n, m = split_exponent(select(is_subnormal, x * 2.0**52, x))
    return select(is_subnormal, n - 52, n), m


def log(x: Value) -> Value:
    """Within 1.5 ulp. With `s = f / (2 + f)`, `log(1 + f)` is `2 atanh(s)`, and `2 s` is `f - s f`."""
    n, m = _split_any_exponent(x)
    f = m - 1
    s = f / (2 + f)
    small_terms = n * _LN2_LOW - s * (f - s * s * polynomial(s * s, _LOG))
    return with_log_limits(x, select(x < 0, math.nan, n * _LN2_HIGH + (f + small_terms)))


def log1p(x: Value) -> Value:
    """`log(1 + x)`, within 2 ulp."""
    total = 1 + x
    return with_lost_part(x, total, log(total))


def _long_log(x: Value) -> Pair:
    """To about 64 bits, for a positive and finite `x`."""
    n, m = _split_any_exponent(x)
    one = jit.constant(x.type, 1)
    s = Pair.of(m - 1) / exact_sum(m, one)
    square = s * s
    two_thirds = Pair(one * (2 / 3), one * (2.0**-53 / 3))
    series = two_thirds + Pair.of(square.high * polynomial(square.high, _LOG[1:]))
    return Pair(n * _LN2_HIGH, n * _LN2_LOW) + Pair(s.high * 2, s.low * 2) + s * square * series


def power(x: Value, y: Value) -> Value:
    """C's `pow`, within 1 ulp: so exact wherever float64 holds the result."""
    x, y = jit.unify(x, y)
    product = _long_log(abs(x)) * Pair.of(limit(y, -(2.0**70), 2.0**70))
    is_ordinary = (abs(x) > 0) & (abs(x) < math.inf)
    exponent = select(is_ordinary, product.high, y * with_log_limits(abs(x), abs(x)))
    return with_power_limits(x, y, _scaled_exp(exponent, select(abs(exponent) < 800, product.low, 0)))


def asinh(x: Value) -> Value:
    """Within 2.5 ulp."""
    a = abs(x)
    return copy_sign(_log1p_or_of_twice(a + a * a / (1 + _sqrt(1 + a * a)), a), x)


def acosh(x: Value) -> Value:
    """Within 3 ulp."""
    excess = x - 1
    return select(x < 1, math.nan, _log1p_or_of_twice(excess + _sqrt(excess * (x + 1)), x))


def _log1p_or_of_twice(argument: Value, x: Value) -> Value:
    """`log(1 + argument)`, or where `x` is so large that the argument could overflow, `log(2 x)`."""
    logarithm = log1p(select(x > _HUGE, x - 1, argument))
    return select(x > _HUGE, logarithm + _LN2, logarithm)


def atanh(x: Value) -> Value:
    """Within 3 ulp."""
    a = abs(x)
    return copy_sign(log1p((a + a) / (1 - a)) * 0.5, x)


def _erfc(x: Value, square: Pair) -> Value:
    """For `x` from 0 to 28. Its square comes apart, because the result is far more sensitive to that."""
    return polynomial((x - 4) / (x + 4), _ERFC) / (1 + 2 * x) * _scaled_exp(-square.high, -square.low)


def erf(x: Value) -> Value:
    """Within 3 ulp, and never beyond 1."""
    a = jit.minimum(6, abs(x))
    return select(a < 0.75, x * polynomial(x * x, _ERF), copy_sign(1 - _erfc(a, exact_product(a, a)), x))


def normal_cdf(x: Value) -> Value:
    """`(1 + erf(x / sqrt(2))) / 2`, within 6 ulp: so without its cancellation in the lower tail."""
    a = jit.minimum(39, abs(x))
    tail = _erfc(a * math.sqrt(0.5), exact_product(a, a * 0.5)) * 0.5
    return select(x < 0, tail, 1 - tail)


def _angle(y: Value, x: Value) -> Value:
    """Of a point in the first quadrant. It is turned back by 0, 1 or 2 eighths of a turn, to near the x axis."""
    is_low, is_high = y <= x * (math.sqrt(2) - 1), y > x * (math.sqrt(2) + 1)
    t = select(is_low, y, select(is_high, -x, y - x)) / select(is_low, x, select(is_high, y, y + x))
    eighths = select(is_low, 0, select(is_high, 2, jit.constant(y.type, 1)))
    return eighths * (math.pi / 4) + (t + (t * (t * t) * polynomial(t * t, _ATAN) + eighths * (_PI_LOW / 4)))


def atan(x: Value) -> Value:
    """Within 2.5 ulp."""
    return copy_sign(_angle(abs(x), jit.constant(x.type, 1)), x)


def asin(x: Value) -> Value:
    """Within 4 ulp."""
    return copy_sign(_angle(abs(x), _sqrt((1 - x) * (1 + x))), x)


def acos(x: Value) -> Value:
    """Within 4 ulp."""
    return _angle(_sqrt(1 - x), _sqrt(1 + x)) * 2


def _turn_bits(start: Value) -> list[Value]:
    """Three words of `_TURNS_IN_A_RADIAN` from this bit on. Each lane has its own, so they are picked by halving."""
    numbers = [_TURNS_IN_A_RADIAN >> 64 * index & 2**64 - 1 for index in reversed(range(_TURN_WORDS))]
    words = [jit.constant(start.type, number) for number in numbers]
    for step in (16, 8, 4, 2, 1):
        skips = (start & 64 * step) != 0
        words = [select(skips, words[(index + step) % len(words)], words[index]) for index in range(step + 3)]
    bits = start & 63
    return [(words[index] << bits) | (words[index + 1] >> 1 >> 63 - bits) for index in range(3)]


def _high_product(a: Value, b: Value) -> Value:
    """The upper word of the product of two."""
    (a1, a0), (b1, b0) = ((word >> 32, word & 0xFFFFFFFF) for word in (a, b))
    middle = a1 * b0 + (a0 * b0 >> 32)
    return a1 * b1 + (middle >> 32) + ((middle & 0xFFFFFFFF) + a0 * b1 >> 32)


def _reduce_by_quarter_turns(x: Value) -> tuple[Value, Pair]:
    """`n` modulo 4 and `r`, where `x = n pi / 2 + r` is not negative and `|r| <= pi / 4`.

    The integer in `x` is multiplied by just those bits of 1 / 2 pi that make the first 128 of a fraction of a turn.
    """
    bits = x.view(U64)
    integer = (bits & 2**52 - 1) | 2**52
    first, second, third = _turn_bits((bits >> 52) - (_BIAS + 52 - 64))
    part = integer * second
    low = part + _high_product(integer, third)
    high = integer * first + _high_product(integer, second) + (low < part).to(U64)
    n = high + 2**61 >> 62
    rest = (high - (n << 62)).to(I64)
    upper, middle, lower = rest >> 20, ((rest & 2**20 - 1) << 22) | (low >> 42).to(I64), (low & 2**42 - 1).to(I64)
    turns = exact_sum(upper.to(F64) * 2.0**-44, middle.to(F64) * 2.0**-86) + Pair.of(lower.to(F64) * 2.0**-128)
    r = turns * Pair(jit.constant(x.type, 2 * math.pi), jit.constant(x.type, 2 * _PI_LOW))
    is_small = x < 0.75
    return select(is_small, 0, n), Pair(select(is_small, x, r.high + (x - x)), select(is_small, 0, r.low))


def _sine_and_cosine(x: Value) -> tuple[Value, Value]:
    n, angle = _reduce_by_quarter_turns(abs(x))
    r, low = angle.high, angle.low
    square = r * r
    sine = r + (r * square * polynomial(square, _SIN) + low * (1 - square * 0.5))
    start = exact_sum(jit.constant(x.type, 1), square * -0.5)
    cosine = start.high + (start.low + (square * square * polynomial(square, _COS) - r * low))
    is_odd = (n & 1) == 1
    sine, cosine = select(is_odd, cosine, sine), select(is_odd, sine, cosine)
    return _flipped(sine, (n >> 1) ^ (x.view(U64) >> 63)), _flipped(cosine, n + 1 >> 1)


def _flipped(x: Value, parity: Value) -> Value:
    return (x.view(U64) ^ (parity << 63)).view(F64)


def sin(x: Value) -> Value:
    """Within 1 ulp for every finite float64."""
    return _sine_and_cosine(x)[0]


def cos(x: Value) -> Value:
    """Within 1 ulp for every finite float64."""
    return _sine_and_cosine(x)[1]


def tan(x: Value) -> Value:
    """Within 3 ulp for every finite float64."""
    sine, cosine = _sine_and_cosine(x)
    return sine / cosine
