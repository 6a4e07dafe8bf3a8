"""Operators that combine the elements along some axes."""

from __future__ import annotations

import math

import numpy as np

from exact8.graph.registry import OPERATORS
from exact8.graph.tracing import reductions
from exact8.graph.tracing.reductions import reduce
from exact8.graph.tracing.tensor import BOOL, FLOAT32, INT32, UINT8, Tensor, apply, normalize_axis
from exact8.kernels.rows.reduction import Reduction
from exact8.numerics import INT32_MAX, Array

from .. import integers
from ..integers import Multiplier
from ..model import CODES, Operation
from .moves import single
from .stages import halved, narrowed, ratio_of, rescaled, where_less
from .table import FLOAT, INDICES, NUMBERS, REAL, builtin

_REDUCTIONS = {
    "SUM": Reduction.SUM, "MEAN": Reduction.SUM, "REDUCE_PROD": Reduction.PRODUCT, "REDUCE_MAX": Reduction.MAX,
    "REDUCE_MIN": Reduction.MIN, "REDUCE_ANY": Reduction.MAX, "REDUCE_ALL": Reduction.MIN,
}  # fmt: skip
_DIFFERENCE_BITS, _SUM_BITS = 5, 12
"""Before the point, in a softmax."""


@builtin("SUM", "MEAN", "REDUCE_MAX", "REDUCE_MIN", types=NUMBERS)
@builtin("REDUCE_PROD", types=(*FLOAT, *INDICES))
@builtin("REDUCE_ANY", "REDUCE_ALL", types=["bool"])
def reduced(x: Tensor, axes: Array, *, operation: Operation) -> Tensor:
    along = {normalize_axis(axis, x.rank) for axis in axes.ravel().tolist()} if x.rank else set()
    kind, count = _REDUCTIONS[operation.code], math.prod(x.shape[axis] for axis in along)
    y = reduce(x.to(UINT8), along, kind).to(BOOL) if x.dtype == BOOL else reduce(x, along, kind)
    if x.dtype in CODES and kind is Reduction.SUM:
        y = _sums_as_codes(y, int(count), operation)
    elif operation.code == "MEAN":
        y = y / Tensor.constant(count, np.int64).to(y.dtype)
    return (
        y
        if operation.option("keep_dims")
        else y.reshape(tuple(n for axis, n in enumerate(y.shape) if axis not in along))
    )


def _sums_as_codes(sums: Tensor, count: int, operation: Operation) -> Tensor:
    source, output = operation.input(), operation.output
    if 255 * count > INT32_MAX:
        raise ValueError(f"a sum of {count} codes could overflow int32")
    ratio = ratio_of(operation, source.scale)
    if operation.code == "MEAN" and count:
        places = min(count.bit_length() - 1, 31 + int(ratio.exponent))
        ratio = Multiplier((ratio.fraction << places) // count, ratio.exponent - places)
    return narrowed(rescaled(sums - source.zero_point * count, ratio, output.zero_point, bound=255 * count), output)


@builtin("ARG_MAX", "ARG_MIN", types=NUMBERS)
def find_extreme(x: Tensor, axis: Array, *, operation: Operation) -> Tensor:
    find = OPERATORS["ArgMax" if operation.code == "ARG_MAX" else "ArgMin"][0].function
    found: Tensor = find(x, axis=single("axis", axis), keepdims=0)
    return found.to(INT32 if operation.output.dtype == INT32 else np.int64)


@builtin("CUMSUM", types=(*FLOAT, *INDICES))
def running_sum(x: Tensor, axis: Array, *, operation: Operation) -> Tensor:
    options = {name: int(operation.option(name)) for name in ("exclusive", "reverse")}
    sums: Tensor = OPERATORS["CumSum"][0].function(x, axis, **options)
    return sums


@builtin("SOFTMAX", types=REAL)
def softmax(x: Tensor, *, operation: Operation) -> Tensor:
    beta, axis, output = operation.option("beta"), normalize_axis(-1, x.rank), operation.output
    if x.dtype == FLOAT32:
        return reductions.softmax(x if beta == 1 else x * beta, axis)
    if output.dtype not in CODES:
        raise TypeError(f"it is not supported for a result of {output.type_name}")
    x.settle()
    powers = (reduce(x, [axis], Reduction.MAX) - x).looked_up(_powers(beta * float(operation.input().scale)))
    powers.settle()
    sums = reduce(halved(powers, _SUM_BITS), [axis], Reduction.SUM)
    headroom = apply("leading_zeros", sums)
    reciprocals = _over_one_plus(apply("shift_left", sums, headroom) + np.iinfo(INT32).min)
    shares = halved(apply("high_product", powers, reciprocals), (_SUM_BITS + 31 - 8) - headroom)
    return narrowed(shares + output.limits[0], output)


def _powers(step: float) -> Array:
    """For each distance under a row's largest code."""
    point = 31 - _DIFFERENCE_BITS
    if not step * 2**point > 1:
        raise ValueError("its beta times its input's scale must be over 2^-26")
    by, distances = Multiplier.of(min(step * 2**point, INT32_MAX)), np.arange(256)
    radius = (((1 << _DIFFERENCE_BITS) - 1) << point) >> int(by.exponent)
    powers = integers.exp_of_negative(by.times(-np.minimum(distances, radius)), _DIFFERENCE_BITS)
    return np.where(distances <= radius, powers, 0).astype(INT32)


def _over_one_plus(x: Tensor) -> Tensor:
    """With no whole bits, by the steps of `integers.logistic`."""
    half = apply("shift_right", x, 1) + (1 << 30)
    guess = apply("high_product", half, round(-32 / 17 * 2**29)) + round(48 / 17 * 2**29)
    for _ in range(3):
        guess = guess + apply("high_product", guess, (1 << 29) - apply("high_product", half, guess)) * 4
    return where_less(guess, 1 << 30, guess * 2, Tensor.constant(INT32_MAX, INT32))


@builtin("LOG_SOFTMAX", types=FLOAT)
def log_softmax(x: Tensor, *, operation: Operation) -> Tensor:
    return reductions.softmax(x, normalize_axis(-1, x.rank), log=True)


@builtin("L2_NORMALIZATION", types=REAL, host=True)
def l2_normalization(x: Array, *, operation: Operation) -> Array:
    """Its codes are 1/128 apart, whatever the file says."""
    normalize_axis(-1, x.ndim)
    if x.dtype == FLOAT32:
        lengths = np.sqrt(np.square(x, dtype=np.float64).cumsum(-1)[..., -1:])
        return np.asarray(x / np.maximum(lengths, 1e-6)).astype(FLOAT32)
    steps = x.astype(np.int64) - operation.input().zero_point
    by = integers.inverse_root(np.square(steps).sum(-1, keepdims=True))
    codes = by.times(steps << 7) + 128 if x.dtype == UINT8 else by.shifted(7).times(steps)
    return np.asarray(np.clip(codes, *operation.input().limits)).astype(x.dtype)
