"""The steps that TFLite's operators share, as formulas: rescaling, rounding to codes, and fused activations."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from exact8.graph.tracing import quantized
from exact8.graph.tracing.tensor import BOOL, FLOAT32, INT32, UINT8, Tensor, apply
from exact8.numerics import INT32_MAX, Array, DType

from ..integers import Multiplier, half_away
from ..model import CODES, Declaration, Operation
from .lifting import LIFT, Lifted, is_worth_lifting

_BOUNDS = {0: (-math.inf, math.inf), 1: (0, math.inf), 2: (-1, 1), 3: (0, 6)}
TANH = 4


def fused_bounds(operation: Operation) -> tuple[float, float]:
    if (number := operation.option("fused_activation_function")) not in _BOUNDS:
        raise ValueError(f"the fused activation number {number} is not supported")
    return _BOUNDS[number]


def code_bounds(output: Declaration, low: float, high: float) -> tuple[int, int]:
    """The codes of these reals, or the type's limits."""
    codes = np.clip(half_away(np.array([low, high], np.float32) / output.scale) + output.zero_point, *output.limits)
    return int(codes[0]), int(codes[1])


def activated(x: Tensor, operation: Operation) -> Tensor:
    """For floats, and for integers that are no codes."""
    low, high = fused_bounds(operation)
    if x.dtype == FLOAT32:
        return quantized.clamp(x, low, high)
    x = x if low == -math.inf else apply("at_least", x, int(low))
    return x if high == math.inf else apply("at_most", x, int(high))


def centred(x: Tensor, declared: Declaration) -> Tensor:
    codes, zero_point = as_stored(x, declared)
    return codes.to(INT32) - zero_point if zero_point else codes.to(INT32)


def as_stored(x: Tensor, declared: Declaration) -> tuple[Tensor, int]:
    """Codes and their zero point."""
    return (x.unsigned, declared.zero_point + LIFT) if isinstance(x, Lifted) else (x, declared.zero_point)


def real_ratio(operation: Operation, scale: np.float32, factor: ArrayLike = 1) -> Array:
    """To its output's scale from the product of these two, in float64."""
    return np.asarray(float(scale) * np.squeeze(factor).astype(np.float64) / float(operation.output.scale))


def ratio_of(operation: Operation, scale: np.float32, factor: ArrayLike = 1) -> Multiplier:
    return Multiplier.of(real_ratio(operation, scale, factor))


def rescaled(
    x: Tensor, by: Multiplier, zero_point: int = 0, *, may_lose_negatives: bool = False, bound: int = 1 << 30
) -> Tensor:
    """As `by.times(x) + zero_point`, for int32 of at most `bound`.

    If results under the zero point will be clamped to it, they may be one too high.
    """
    right = np.maximum(-by.exponent, 0)
    if (by.exponent > 0).any():
        x = x * (1 << np.maximum(by.exponent, 0)).astype(np.int32)
    # A multiplier of zero gives zero at any shift.
    if (
        ((right > 0) | (by.fraction == 0)).all()
        and (bound <= 1 << 30 or (right != 1).all())
        and (by.exponent <= 0).all()
    ):
        shift = np.where(by.fraction == 0, 1, right - 1)
        if may_lose_negatives and (shift > 0).all():
            folded = zero_point if abs(2 * zero_point + 1) << int(shift.max()) - 1 < 1 << 30 else 0
            result = apply("rescale_half_up", x, by.fraction, shift, 2 * folded + 1 << shift - 1)
            return result if folded == zero_point else result + zero_point
        return apply("rescale_half_away", x, by.fraction, shift, 2 * zero_point + 1)
    result = apply("high_product", x, by.fraction)
    if right.any():
        result = apply("where", Tensor.constant(right > 0), halved(result, np.maximum(right, 1)), result, mixed=True)
    return result + zero_point if zero_point else result


def halved(x: Tensor, times: Tensor | Array | int) -> Tensor:
    """At least once, and rounded half away from zero."""
    return apply("shift_right", apply("shift_right", x + apply("shift_right", x, 31), times - 1) + 1, 1)


def narrowed(x: Tensor, output: Declaration, bounds: tuple[int, int] | None = None) -> Tensor:
    """From int32 to codes."""
    low, high = bounds or output.limits
    if output.dtype not in CODES:
        return apply("clamp", x, low, high).to(output.dtype)
    return _saturated(x, output.dtype, low, high)


def _saturated(x: Tensor, dtype: DType, low: int, high: int) -> Tensor:
    x = apply("at_least", x, low) if low > np.iinfo(dtype).min else x
    return apply("saturate", apply("at_most", x, high) if high < np.iinfo(dtype).max else x, dtype=dtype)


def requantized(x: Tensor, by: Multiplier, operation: Operation, bound: int = INT32_MAX) -> Tensor:
    """To the codes of its output, with its fused activation."""
    zero_point = operation.output.zero_point
    is_floored = code_bounds(operation.output, *fused_bounds(operation))[0] >= zero_point
    return to_output(
        lambda lift: rescaled(x, by, zero_point + lift, may_lose_negatives=is_floored, bound=bound), operation
    )


def to_output(codes: Callable[[int], Tensor], operation: Operation) -> Tensor:
    """With its fused activation. The function gives the codes in int32, plus its argument."""
    output = operation.output
    low, high = code_bounds(output, *fused_bounds(operation))
    if is_worth_lifting(output.dtype):
        return Lifted(_saturated(codes(LIFT), UINT8, low + LIFT, high + LIFT))
    return narrowed(codes(0), output, (low, high))


def rounded(reals: Tensor, output: Declaration) -> Tensor:
    """From floats in units of the output's scale to its codes, with halves away from zero."""
    low, high = (bound - output.zero_point for bound in output.limits)
    return narrowed(apply("nearest_away", apply("clamp", reals, low, high), dtype=INT32) + output.zero_point, output)


def dequantized(x: Tensor, declared: Declaration) -> Tensor:
    scales, zero_points = declared.along(declared.axis if 0 <= declared.axis < x.rank else 0)
    shape = (-1, *(1,) * (x.rank - 1 - declared.axis)) if scales.size > 1 else ()
    return (x.to(INT32) - zero_points.reshape(shape)).to(FLOAT32) * scales.reshape(shape)


def by_table(x: Tensor, operation: Operation, function: Callable[[Array], Array]) -> Tensor:
    """For 8-bit codes. The function gives the output's codes, before they are clamped, for all the input's steps."""
    source, output = operation.input(), operation.output
    return mapped(x, np.clip(function(every_code(source) - source.zero_point), *output.limits).astype(output.dtype))


def every_code(declared: Declaration) -> Array:
    """As int64, in the order of a table."""
    return np.arange(1 << 8 * declared.dtype.itemsize).astype(declared.dtype).astype(np.int64)


def mapped(x: Tensor, table: Array) -> Tensor:
    """A table that only adds a number, as from uint8 to int8, needs no look-up."""
    if x.dtype in CODES and table.dtype in CODES and (np.diff(table.view(np.uint8)) == 1).all():
        return x.to(table.dtype) + table[0] if table[0] else x.to(table.dtype)
    return x.looked_up(table)


def where_less(a: Tensor, b: Tensor | int, then: Tensor | int, otherwise: Tensor) -> Tensor:
    return apply("where", apply("less", a, b, dtype=BOOL), then, otherwise, mixed=True)
