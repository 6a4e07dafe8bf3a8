"""Prints the coefficients in `transcendental.py` and `float64.py` of `exact8/kernels/formula`. Needs mpmath."""

import math

import mpmath
import numpy as np
from numpy.polynomial.polynomial import polyval, polyvander


def nodes(low, high, count=2000):
    """Chebyshev's, which crowd towards the ends as the errors of a fit do."""
    return (low + high) / 2 + (high - low) / 2 * np.cos(np.pi * (np.arange(count) + 0.5) / count)


def fit(name, x, target, scale, degree, denominator_degree=0):
    """Minimise the largest `scale * (P(x) / Q(x) - target)`, with Q(0) = 1, by Lawson's reweighting."""
    columns = np.hstack([polyvander(x, degree), -target[:, None] * polyvander(x, denominator_degree)[:, 1:]])
    weights, denominator = np.ones_like(x), [1.0]
    for _ in range(300):
        rows = np.sqrt(weights) * scale / polyval(x, denominator)
        system = columns * rows[:, None]
        norms = np.linalg.norm(system, axis=0)
        solution = np.linalg.lstsq(system / norms, target * rows, rcond=None)[0] / norms
        numerator, denominator = solution[: degree + 1], [1.0, *solution[degree + 1 :]]
        errors = np.abs(scale * (polyval(x, numerator) / polyval(x, denominator) - target))
        weights *= errors / np.dot(weights, errors)
    print(f"# {name}: largest error {errors.max():.1e} before rounding")
    parts = {"_NUMERATOR": numerator, "_DENOMINATOR": denominator} if denominator_degree else {"": numerator}
    for suffix, coefficients in parts.items():
        print(f"{name}{suffix} = ({', '.join(str(np.float32(c)) for c in coefficients)})")


def scaled_erfc(t):
    """`(1 + 2 x) exp(x^2) erfc(x)`, where `t = (x - 4) / (x + 4)`. It stays between 1 and 1.3."""
    x = 4 * (1 + t) / (1 - t)
    return (1 + 2 * x) * mpmath.exp(x * x) * mpmath.erfc(x)


def print_float64():
    coefficients, error = mpmath.chebyfit(scaled_erfc, [-1, 0.75], 24, error=True)
    print(f"# _ERFC: largest error {float(error):.1e} before rounding")
    print(f"_ERFC = {tuple(map(float, reversed(coefficients)))}")
    print(f"_TURNS_IN_A_RADIAN = 0x{int(2**1216 / (2 * mpmath.pi)):X}")
    ln2_high = mpmath.floor(mpmath.ln2 * 2**40) / 2**40
    print(f"_LN2_HIGH, _LN2_LOW = {float(ln2_high)}, {float(mpmath.ln2 - ln2_high)}")
    print(f"_PI_LOW = {float(mpmath.pi - math.pi)}")


def main():
    r = nodes(-math.log(2) / 2, math.log(2) / 2)
    fit("_EXP", r, (np.expm1(r) - r) / r**2, r**2 / np.expm1(r), 4)
    f = nodes(math.sqrt(0.5) - 1, math.sqrt(2) - 1)
    fit("_LOG", f, (np.log1p(f) - f) / f**2, f**2 / np.log1p(f), 8)
    x = nodes(0, 4)
    erf = np.vectorize(math.erf)(x)
    fit("_ERF", x**2, erf / x, x / erf, 5, 5)
    t = nodes(0, 6.5)
    tail = np.vectorize(math.erfc)(t / math.sqrt(2))
    root = tail ** (-1 / 16)
    fit("_NORMAL_TAIL", t, (root - 1) / t, 8 * tail / root * t * np.maximum(t, 0.3), 7)
    with mpmath.workprec(300):
        print(f"_INVERSE_PI = 0x{int(2**196 / mpmath.pi):X}")
    with mpmath.workprec(1400):
        print_float64()


if __name__ == "__main__":
    main()
