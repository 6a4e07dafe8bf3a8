"""Conversions between floats and codes, and from one range to another."""

from __future__ import annotations

from numpy.typing import ArrayLike, DTypeLike

from exact8.numerics import Array

from .direct import run
from .outputs import CodeOutputs, RangeOutputs


def QuantizeV2(
    input: ArrayLike, min_range: ArrayLike, max_range: ArrayLike, T: DTypeLike, mode: str = "MIN_COMBINED",
    round_mode: str = "HALF_AWAY_FROM_ZERO", narrow_range: bool = False, axis: int = -1,
    ensure_minimum_range: float = 0.01, name: str | None = None,
) -> CodeOutputs:  # fmt: skip
    """float32 to codes of type `T`, with the range that was used: the given one, widened to hold 0.

    `mode` is MIN_COMBINED, MIN_FIRST or SCALED. An `axis` of -1 means one range for the whole tensor.
    """
    return run(QuantizeV2, locals())


def Dequantize(
    input: ArrayLike, min_range: ArrayLike, max_range: ArrayLike, mode: str = "MIN_COMBINED",
    narrow_range: bool = False, axis: int = -1, dtype: DTypeLike | None = "float32", name: str | None = None,
    *, T: DTypeLike | None = None,
) -> Array:  # fmt: skip
    """Codes to float32. `mode` and `axis` are as for `QuantizeV2`, and the range is used as given."""
    return run(Dequantize, locals())


def Requantize(
    input: ArrayLike, input_min: ArrayLike, input_max: ArrayLike, requested_output_min: ArrayLike,
    requested_output_max: ArrayLike, out_type: DTypeLike, name: str | None = None,
    *, Tinput: DTypeLike | None = None,
) -> CodeOutputs:  # fmt: skip
    """qint32 to 8 bits on the requested range, which must start at or below 0."""
    return run(Requantize, locals())


def RequantizationRange(
    input: ArrayLike, input_min: ArrayLike, input_max: ArrayLike, name: str | None = None,
    *, Tinput: DTypeLike | None = None,
) -> RangeOutputs:  # fmt: skip
    """The range of the values in a qint32 tensor, starting at or below 0."""
    return run(RequantizationRange, locals())


def QuantizeDownAndShrinkRange(
    input: ArrayLike, input_min: ArrayLike, input_max: ArrayLike, out_type: DTypeLike | None = "quint8",
    name: str | None = None,
    *, Tinput: DTypeLike | None = None,
) -> CodeOutputs:  # fmt: skip
    """`Requantize` to the range that `RequantizationRange` finds."""
    return run(QuantizeDownAndShrinkRange, locals())


def RequantizePerChannel(
    input: ArrayLike, input_min: ArrayLike, input_max: ArrayLike, requested_output_min: ArrayLike,
    requested_output_max: ArrayLike, out_type: DTypeLike | None = "quint8", name: str | None = None,
    *, T: DTypeLike | None = None,
) -> CodeOutputs:  # fmt: skip
    """qint32 NHWC with a range for each channel, to 8 bits with no zero point on the requested range."""
    return run(RequantizePerChannel, locals())


def RequantizationRangePerChannel(
    input: ArrayLike, input_min: ArrayLike, input_max: ArrayLike, clip_value_max: float, name: str | None = None,
    *, T: DTypeLike | None = None,
) -> RangeOutputs:  # fmt: skip
    """The largest magnitude `r` in qint32 NHWC, up to the clip: `(-r, r)`, or `(0, r)` if no code is negative."""
    return run(RequantizationRangePerChannel, locals())
