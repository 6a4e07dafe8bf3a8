"""Softmax and its logarithm. On codes they are in fixed point, with every rounding of the reference kernels."""

from __future__ import annotations

import math

import numpy as np

from exact8.graph.tracing import reductions
from exact8.graph.tracing.tensor import FLOAT32, INT32, Tensor, apply, normalize_axis
from exact8.kernels.rows.reduction import Reduction
from exact8.numerics import INT32_MAX, Array

from .. import integers
from ..integers import Multiplier
from ..model import Operation
from .stages import halved, narrowed, where_less
from .table import REAL, builtin

_EXPONENT_BITS, _SUM_BITS, _LOGARITHM_BITS = 5, 12, 4
"""Before the point."""
_NEGLIGIBLE = -(1 << 31)
"""In place of an exponent that is too low to count."""


@builtin("SOFTMAX", types=REAL)
def softmax(x: Tensor, *, operation: Operation) -> Tensor:
    beta, axis, output = operation.option("beta"), normalize_axis(-1, x.rank), operation.output
    if x.dtype == FLOAT32:
        return reductions.softmax(x if beta == 1 else x * beta, axis)
    if output.dtype.itemsize > 2:
        raise TypeError(f"it cannot give {output.type_name}")
    powers = _distances(x).looked_up(_powers(_exponents(beta * float(operation.input().scale))))
    powers.settle()
    sums = _sums(powers)
    headroom = apply("leading_zeros", sums)
    reciprocals = _over_one_plus(apply("shift_left", sums, headroom) + np.iinfo(INT32).min)
    shares = halved(_product(powers, reciprocals), (_SUM_BITS + 31 - 8 * output.dtype.itemsize) - headroom)
    return narrowed(shares + output.limits[0], output)


@builtin("LOG_SOFTMAX", types=REAL)
def log_softmax(x: Tensor, *, operation: Operation) -> Tensor:
    """Its codes are 1/16 apart and end at zero, whatever the file says."""
    axis, output = normalize_axis(-1, x.rank), operation.output
    if x.dtype == FLOAT32:
        return reductions.softmax(x, axis, log=True)
    distances, exponents = _distances(x), _exponents(float(operation.input().scale))
    distances.settle()
    logarithms = _logarithm(_sums(distances.looked_up(_powers(exponents))))
    logarithms.settle()
    # From -16 down all give the lowest code, and the difference must not wrap.
    floored = np.maximum(exponents, -16 << 31 - _EXPONENT_BITS).astype(INT32)
    steps = halved(distances.looked_up(floored) - logarithms, 31 - _EXPONENT_BITS - _LOGARITHM_BITS)
    return narrowed(steps + output.limits[1], output)


def _distances(x: Tensor) -> Tensor:
    """Under each row's largest code."""
    x.settle()
    return reductions.reduce(x, [x.rank - 1], Reduction.MAX) - x


def _sums(powers: Tensor) -> Tensor:
    return reductions.reduce(halved(powers, _SUM_BITS), [powers.rank - 1], Reduction.SUM)


def _exponents(step: float) -> Array:
    """For each distance."""
    point = 31 - _EXPONENT_BITS
    if not step * 2**point > 1:
        raise ValueError("its beta times its input's scale must be over 2^-26")
    by, distances = Multiplier.of(min(step * 2**point, INT32_MAX)), np.arange(256)
    radius = (((1 << _EXPONENT_BITS) - 1) << point) >> int(by.exponent)
    return np.where(distances <= radius, by.times(-np.minimum(distances, radius)), _NEGLIGIBLE)


def _powers(exponents: Array) -> Array:
    return np.where(exponents == _NEGLIGIBLE, 0, integers.exp_of_negative(exponents, _EXPONENT_BITS)).astype(INT32)


def _product(a: Tensor, b: Tensor | int) -> Tensor:
    return apply("high_product", a, b)


def _fraction(real: float) -> int:
    return round(real * 2**31)


def _doubled(x: Tensor) -> Tensor:
    """It saturates, and `x` is not negative."""
    return where_less(x, 1 << 30, x * 2, Tensor.constant(INT32_MAX, INT32))


def _over_one_plus(x: Tensor) -> Tensor:
    """With no whole bits, by the steps of `integers.reciprocal`."""
    half = apply("shift_right", x, 1) + (1 << 30)
    guess = _product(half, _fraction(-8 / 17)) + _fraction(12 / 17)
    for _ in range(3):
        guess = guess + _product(guess, (1 << 29) - _product(half, guess)) * 4
    return _doubled(guess)


def _logarithm(sums: Tensor) -> Tensor:
    """Of at least 1. A power of the root of 2 takes each to near 2^-1/4, about which a rational function serves."""
    root, root_of_half, point = 2**0.25, _fraction(math.sqrt(0.5)), 31 - (_EXPONENT_BITS + 1)
    headroom = apply("leading_zeros", sums) - 1
    other_headroom = apply("leading_zeros", _product(sums, root_of_half)) - 1
    normal = apply("shift_left", sums, headroom)
    near = _doubled(_product(normal, root_of_half))
    near = where_less(headroom, other_headroom, near, apply("minimum", near, normal))
    quarters = apply("maximum", (_SUM_BITS - headroom) * 4 - 3, (_SUM_BITS - other_headroom) * 4 - 1)
    near.settle()
    centre = _fraction(1 / root)
    mean, offset = apply("shift_right", near - centre + 1, 1) + centre, (near - centre) * 2
    square = _product(offset, offset)
    numerator = _product(offset, near) + _product(_product(offset, square), _fraction(11 / 240 * root))
    series = offset + _product(square, _fraction(root / 20)) + _fraction(2 / root - root)
    denominator = _product(mean, series) + _product(offset, _fraction(root / 4))
    rest = _product(halved(numerator, 31 - point), _over_one_plus(denominator))
    return (_product(quarters * (1 << point - 2), _fraction(math.log(2))) + rest) * 2
