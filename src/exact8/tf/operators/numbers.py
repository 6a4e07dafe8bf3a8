"""Arithmetic that folds when its operands are constants, with the same bits as when they are not."""

from __future__ import annotations

import numpy as np

from exact8.graph.tracing.tensor import BOOL, FLOAT32, INT32, Tensor, TensorOrValue, apply
from exact8.kernels.formula.terms import ROUNDER_BITS
from exact8.numerics import DType, limits


def less(a: TensorOrValue, b: TensorOrValue) -> Tensor:
    return apply("less", a, b, dtype=BOOL)


def at_most(a: TensorOrValue, b: TensorOrValue) -> Tensor:
    return apply("less_equal", a, b, dtype=BOOL)


def equal(a: TensorOrValue, b: TensorOrValue) -> Tensor:
    return apply("equal", a, b, dtype=BOOL)


def both(a: Tensor, b: Tensor) -> Tensor:
    return apply("logical_and", a, b)


def where(condition: Tensor, a: TensorOrValue, b: TensorOrValue) -> Tensor:
    """One of `a` and `b` is a tensor."""
    return apply("where", condition, a, b, mixed=True)


def absolute(x: Tensor) -> Tensor:
    return apply("absolute", x)


def larger(a: Tensor, b: TensorOrValue) -> Tensor:
    return where(less(a, b), b, a) if _are_known(a, b) else apply("at_least", a, b)


def smaller(a: Tensor, b: TensorOrValue) -> Tensor:
    return where(less(b, a), b, a) if _are_known(a, b) else apply("at_most", a, b)


def clamp(x: Tensor, low: TensorOrValue, high: TensorOrValue) -> Tensor:
    """NaN stays NaN."""
    return smaller(larger(x, low), high)


def away(x: Tensor) -> Tensor:
    """The nearest whole float, with ties away from zero."""
    almost_half = np.nextafter(x.dtype.type(0.5), x.dtype.type(0))
    magnitude = apply("floor", absolute(x) + almost_half)
    return where(less(x, 0), 0 - magnitude, magnitude)


def truncate(x: Tensor, dtype: DType) -> Tensor:
    """For floats that the integer type holds."""
    return x.to(dtype) if x.value is None else Tensor.constant(x.value.astype(dtype))


def saturate(whole: Tensor, dtype: DType) -> Tensor:
    """From whole float64."""
    return truncate(clamp(whole, *limits(dtype)), dtype)


def round_to_byte(x: Tensor, dtype: DType) -> Tensor:
    """From float32 to the nearest 8-bit code, with ties to even."""
    floor, offset = Tensor.constant(-256, FLOAT32), Tensor.constant(-ROUNDER_BITS, INT32)
    return apply("to_codes", x, floor, offset, dtype=dtype, mixed=True)


def is_zero(x: Tensor) -> bool:
    """Whether that is known while planning."""
    return x.value is not None and not x.value.any()


def once(x: Tensor) -> Tensor:
    """Computed in a step of its own, and not again in each formula that uses it."""
    x.settle()
    return x


def _are_known(*operands: TensorOrValue) -> bool:
    return all(x.value is not None for x in operands if isinstance(x, Tensor))
