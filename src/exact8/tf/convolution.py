"""The fused convolution."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from exact8.layers import checks
from exact8.layers.checks import FLOAT32, INT8, INT32, UINT8, TensorInfo
from exact8.layers.convolution import MAX_GEOMETRY, check_window
from exact8.layers.functions import conv2d
from exact8.layers.options import check_bias
from exact8.numerics import Array, Codes, Quantization

from .dtypes import check_type, tensor
from .ranges import Range

# In steps of the output. Up to the first, an int32 number of steps stays far below the second, which float32
# holds. So a bias can be cut there and still decide which way the result saturates.
_MAX_STEP, _SATURATING_BIAS = 2.0**90, 2.0**126


class ConvolutionOutputs(NamedTuple):
    output: Array
    min_output: Array
    max_output: Array


def QuantizedConv2DWithBiasSignedSumAndReluAndRequantize(
    input: ArrayLike, filter: ArrayLike, bias: ArrayLike,
    min_input: ArrayLike, max_input: ArrayLike, min_filter: ArrayLike, max_filter: ArrayLike,
    min_freezed_output: ArrayLike, max_freezed_output: ArrayLike,
    summand: ArrayLike, min_summand: ArrayLike, max_summand: ArrayLike,
    strides: Sequence[int], padding: str, out_type: DTypeLike | None = "quint8",
    dilations: Sequence[int] = (1, 1, 1, 1), padding_list: Sequence[int] = (), name: str | None = None,
    *, Tinput: DTypeLike | None = None, Tfilter: DTypeLike | None = None,
    Tbias: DTypeLike | None = None, Tsummand: DTypeLike | None = None,
) -> ConvolutionOutputs:  # fmt: skip
    """`relu(conv(input, filter) + bias + summand)`, rounded once to quint8 on the freezed range.

    `input` is quint8 NHWC, `filter` qint8 HWIO, `bias` float32 or qint32, and `summand` qint8 of the output's
    shape. The filter's range may be per output channel. An input with a multiple of the filter's channels
    is convolved in groups. A `padding_list` that is not all zeros replaces `padding`.
    """
    input, filter = (
        tensor("input", input, [UINT8], 4, Tinput=Tinput),
        tensor("filter", filter, [INT8], 4, Tfilter=Tfilter),
    )
    bias = tensor("bias", bias, [FLOAT32, INT32], 1, Tbias=Tbias)
    summand = tensor("summand", summand, [INT8], 4, Tsummand=Tsummand)
    check_type("out_type", out_type, UINT8)
    groups, channels = _count_groups(input, filter), filter.shape[3]
    check_bias(bias, channels)
    window, _ = check_window(
        ("input", "filter"), TensorInfo(input.shape, UINT8), TensorInfo(filter.shape, INT8),
        _spatial("strides", strides, 1, neutral=1), _spatial("dilations", dilations, 1, neutral=1),
        _padding(padding, padding_list),
    )  # fmt: skip

    input_range = Range.of("input", min_input, max_input)
    filter_range = Range.of("filter", min_filter, max_filter, channels)
    summand_range = Range.of("summand", min_summand, max_summand)
    output_range = Range.of("freezed_output", min_freezed_output, max_freezed_output)
    input_codes, filter_codes = (
        Codes(dtype, each.symmetric_scale(dtype), np.zeros((), np.int64))
        for dtype, each in ((UINT8, input_range), (INT8, filter_range))
    )
    summand_scale, unit = summand_range.symmetric_scale(INT8), output_range.symmetric_scale(UINT8)
    checks.sum_bound("input and filter", math.prod(filter.shape[:3]), input_codes, filter_codes)
    for sources, scale in (
        (f"{input_range} with {filter_range}", input_codes.scale * filter_codes.scale),
        (summand_range, summand_scale),
    ):
        if np.any(scale > _MAX_STEP * unit):
            raise ValueError(f"{sources} give a step over 2^90 times that of {output_range}")
    if bias.dtype.kind == "f":
        bias = np.clip(bias.astype(np.float64), -_SATURATING_BIAS * unit, _SATURATING_BIAS * unit)

    output = conv2d(
        input, filter, bias, summand,
        x_quant=Quantization(input_codes.scale), weight_quant=Quantization(filter_codes.scale),
        summand_quant=Quantization(summand_scale), out_quant=Quantization(unit), relu=True,
        strides=window.strides, dilations=window.dilations, padding=window.padding, groups=groups,
    )  # fmt: skip
    return ConvolutionOutputs(output, *output_range.as_outputs())


def _count_groups(input: Array, filter: Array) -> int:
    channels, (group_channels, out_channels) = input.shape[3], filter.shape[2:]
    groups = max(channels // max(group_channels, 1), 1)
    if channels != groups * group_channels:
        raise ValueError(f"input has {channels} channels, not a multiple of the {group_channels} that filter reads")
    if out_channels % groups:
        raise ValueError(f"filter has {out_channels} output channels, which the {groups} groups of input do not divide")
    return groups


def _padding(padding: str, padding_list: Sequence[int]) -> str | tuple[list[int], list[int]]:
    mode = checks.choice("padding", padding, ("VALID", "SAME"))
    if not _as_list("padding_list", padding_list):
        return mode
    sides = _spatial("padding_list", padding_list, 2, neutral=0)
    return (sides[:2], sides[2:]) if any(sides) else mode


def _spatial(name: str, value: Sequence[int], per_axis: int, *, neutral: int) -> list[int]:
    """The entries for height and width, from a list in NHWC order whose others must be `neutral`."""
    entries = _as_list(name, value)
    if len(entries) != 4 * per_axis:
        raise ValueError(f"{name} must have {4 * per_axis} entries, not {len(entries)}")
    entries = [checks.integer(f"each of {name}", entry, neutral, MAX_GEOMETRY) for entry in entries]
    if any(entry != neutral for entry in entries[:per_axis] + entries[-per_axis:]):
        raise ValueError(f"{name} must be {neutral} for the batch and the channels, but is {entries}")
    return entries[per_axis:-per_axis]


def _as_list(name: str, value: Sequence[int]) -> list[int]:
    entries = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(entries, list | tuple):
        raise TypeError(f"{name} must be a list of integers, not {reprlib.repr(value)}")
    return list(entries)
