"""Operators that combine the elements along some axes."""

from __future__ import annotations

import math

import numpy as np

from exact8.graph.registry import OPERATORS
from exact8.graph.tracing.reductions import reduce
from exact8.graph.tracing.tensor import BOOL, FLOAT32, INT32, UINT8, Tensor, normalize_axis
from exact8.kernels.rows.reduction import Reduction
from exact8.numerics import INT32_MAX, Array

from .. import integers
from ..integers import Multiplier
from ..model import CODES, Operation
from .moves import single
from .stages import narrowed, ratio_of, rescaled
from .table import FLOAT, INDICES, NUMBERS, REAL, builtin

_REDUCTIONS = {
    "SUM": Reduction.SUM, "MEAN": Reduction.SUM, "REDUCE_PROD": Reduction.PRODUCT, "REDUCE_MAX": Reduction.MAX,
    "REDUCE_MIN": Reduction.MIN, "REDUCE_ANY": Reduction.MAX, "REDUCE_ALL": Reduction.MIN,
}  # fmt: skip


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
