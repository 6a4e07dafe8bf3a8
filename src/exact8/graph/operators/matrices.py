"""Identity matrices and determinants."""

from __future__ import annotations

import math

import numpy as np

from exact8.numerics import Array
from exact8.plan.memory import check_size

from ..registry import operator
from ..same_bits import with_plain_nans
from ..tracing.tensor import BOOL, INT64, Tensor, apply
from .dtypes import dtype_of
from .indexing import counting


@operator("EyeLike")
def eye_like(like: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    if like.rank != 2:
        raise ValueError(f"its input has shape {like.shape}, and must be a matrix")
    is_one = apply("equal", counting(like.shape[1]) - counting(like.shape[0], 1), k, dtype=BOOL)
    return is_one.to(like.dtype if dtype is None else dtype_of(dtype))


@operator("Det", host=True)
def determinant(x: Array) -> Array:
    """Gaussian elimination with partial pivoting, in float64. LAPACK's order of operations depends on the CPU."""
    if x.dtype.kind != "f":
        raise TypeError(f"it is supported for floats, not for {x.dtype}")
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ValueError(f"its input has shape {x.shape}, and must hold square matrices")
    count, side = math.prod(x.shape[:-2]), x.shape[-1]
    check_size(INT64, (4, count, side * side + 1))
    rest, each = x.reshape(count, side, side).astype(np.float64), np.arange(count)
    # The product keeps its exponent apart, so that only the result can overflow.
    fraction, exponent = np.ones(count), np.zeros(count, np.int32)
    for _ in range(side if count else 0):
        chosen = np.abs(rest[:, :, 0]).argmax(1)
        row = rest[each, chosen]
        rest[each, chosen] = rest[:, 0].copy()
        pivot = row[:, 0]
        fraction, shift = np.frexp(fraction * np.where(chosen == 0, pivot, -pivot))
        exponent += np.where(np.isfinite(fraction), shift, 0)
        factors = rest[:, 1:, :1] / np.where(pivot == 0, 1, pivot)[:, None, None]
        rest = rest[:, 1:, 1:] - factors * row[:, None, 1:]
    return with_plain_nans((np.ldexp(fraction, exponent) + 0.0).astype(x.dtype).reshape(x.shape[:-2]))
