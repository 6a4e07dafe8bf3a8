"""Window functions and mel filters. They are constants, from arithmetic that is the same on every CPU."""

from __future__ import annotations

import decimal
import functools
from collections.abc import Sequence

import numpy as np

from exact8.numerics import Array, DType
from exact8.plan.memory import check_shape, check_size

from ..registry import Sizes, operator
from ..tracing.circle import cosine_and_sine
from ..tracing.tensor import INT64, Tensor
from .dtypes import dtype_of
from .shape import scalar
from .spectra import positive_integer

_MEL_BREAK_HERTZ = 700
_TEMPORARIES = 16
"""Arrays of 8-byte numbers, each as long as the result, that NumPy may hold at once."""


def _window(size: Sizes, coefficients: Sequence[float], periodic: int, output_datatype: int) -> Tensor:
    if size.dtype.kind not in "iuO":
        raise TypeError(f"size must be an integer, not {size.dtype}")
    length, dtype = scalar("size", size), dtype_of(output_datatype)
    check_shape((length,))
    return Tensor.table(dtype, (length,), functools.partial(_cosine_sum, coefficients, periodic, dtype), length)


def _cosine_sum(coefficients: Sequence[float], periodic: int, dtype: DType, length: int) -> Array:
    """A symmetric window of one element has no period. It is 1, as in NumPy and PyTorch."""
    check_size(INT64, (_TEMPORARIES, length))
    period, total = length if periodic else length - 1, np.zeros(length)
    if period < 1:
        return np.ones(length, dtype)
    for harmonic, coefficient in enumerate(coefficients):
        total += coefficient * cosine_and_sine(harmonic * np.arange(length), period)[0]
    return total.astype(dtype)


@operator("HannWindow")
def hann_window(size: Sizes, *, output_datatype: int = 1, periodic: int = 1) -> Tensor:
    return _window(size, (0.5, -0.5), periodic, output_datatype)


@operator("HammingWindow")
def hamming_window(
    size: Sizes, *, alpha: float = 0.54, beta: float = 0.46, output_datatype: int = 1, periodic: int = 1, opset: int
) -> Tensor:
    return _window(size, (alpha, -beta) if opset >= 29 else (25 / 46, -21 / 46), periodic, output_datatype)


@operator("BlackmanWindow")
def blackman_window(size: Sizes, *, output_datatype: int = 1, periodic: int = 1) -> Tensor:
    return _window(size, (0.42, -0.5, 0.08), periodic, output_datatype)


@operator("MelWeightMatrix")
def mel_weight_matrix(
    num_mel_bins: Array, dft_length: Array, sample_rate: Array, lower_edge_hertz: Array, upper_edge_hertz: Array, *,
    output_datatype: int = 1,
) -> Tensor:  # fmt: skip
    """The corners of each triangle are rounded down to whole bins."""
    filters, length = positive_integer("num_mel_bins", num_mel_bins), positive_integer("dft_length", dft_length)
    rate, bins = positive_integer("sample_rate", sample_rate), length // 2 + 1
    low, high = scalar("lower_edge_hertz", lower_edge_hertz), scalar("upper_edge_hertz", upper_edge_hertz)
    if not (0 <= low <= high and (high <= rate / 2 or (length + 1) * high < bins * rate)):
        raise ValueError(f"its edges are {low} and {high} Hz, and must rise from 0 to at most half of {rate} Hz")
    check_size(INT64, (_TEMPORARIES, bins, filters))
    corners = np.floor((length + 1) * _evenly_in_mels(low, high, filters + 2) / rate)
    left, peak, right, at = corners[:-2], corners[1:-1], corners[2:], np.arange(bins)[:, None]
    slopes = np.where(at < peak, (at - left) / np.maximum(peak - left, 1), (right - at) / np.maximum(right - peak, 1))
    return Tensor.constant(np.where(at == peak, 1, np.where(slopes > 0, slopes, 0)), dtype_of(output_datatype))


def _evenly_in_mels(low: float, high: float, count: int) -> Array:
    """Frequencies from `low` on, that stop one step short of `high`. `decimal` has powers that no CPU changes."""
    context = decimal.Context(prec=40, rounding=decimal.ROUND_HALF_EVEN, traps=[])
    whole = context.create_decimal_from_float((_MEL_BREAK_HERTZ + high) / (_MEL_BREAK_HERTZ + low))
    ratio = float(context.exp(context.divide(context.ln(whole), count)))
    growth = np.cumprod(np.concatenate([[1.0], np.full(count - 1, ratio)]))
    return np.asarray(low + (_MEL_BREAK_HERTZ + low) * (growth - 1))
