"""The convolutions. Images are NHWC and filters HWIO."""

from __future__ import annotations

from collections.abc import Sequence

from numpy.typing import ArrayLike, DTypeLike

from .direct import run
from .outputs import WindowOutputs


def QuantizedConv2D(
    input: ArrayLike, filter: ArrayLike, min_input: ArrayLike, max_input: ArrayLike, min_filter: ArrayLike,
    max_filter: ArrayLike, strides: Sequence[int], padding: str, out_type: DTypeLike | None = "qint32",
    dilations: Sequence[int] = (1, 1, 1, 1), name: str | None = None,
    *, Tinput: DTypeLike | None = None, Tfilter: DTypeLike | None = None,
) -> WindowOutputs:  # fmt: skip
    """Convolves quint8 `input` exactly, to qint32. Both ranges are scalars.

    With a quint8 filter, both operands have zero points. With a qint8 filter, neither has.
    """
    return run(QuantizedConv2D, locals())


def QuantizedConv2DPerChannel(
    input: ArrayLike, filter: ArrayLike, min_input: ArrayLike, max_input: ArrayLike, min_filter: ArrayLike,
    max_filter: ArrayLike, strides: Sequence[int], padding: str, out_type: DTypeLike | None = "qint32",
    dilations: Sequence[int] = (1, 1, 1, 1), name: str | None = None,
    *, Tinput: DTypeLike | None = None, Tfilter: DTypeLike | None = None,
) -> WindowOutputs:  # fmt: skip
    """Convolves quint8 `input` with a qint8 filter that has a range for each output channel, to qint32."""
    return run(QuantizedConv2DPerChannel, locals())


def QuantizedConv2DAndRelu(
    input: ArrayLike, filter: ArrayLike, min_input: ArrayLike, max_input: ArrayLike, min_filter: ArrayLike,
    max_filter: ArrayLike, strides: Sequence[int], padding: str, out_type: DTypeLike | None = "qint32",
    dilations: Sequence[int] = (1, 1, 1, 1), padding_list: Sequence[int] = (), name: str | None = None,
    *, Tinput: DTypeLike | None = None, Tfilter: DTypeLike | None = None,
) -> WindowOutputs:  # fmt: skip
    """`relu(conv(input, filter))` for quint8 `input` and a qint8 filter, in qint32."""
    return run(QuantizedConv2DAndRelu, locals())


def QuantizedConv2DAndRequantize(
    input: ArrayLike, filter: ArrayLike, min_input: ArrayLike, max_input: ArrayLike, min_filter: ArrayLike,
    max_filter: ArrayLike, min_freezed_output: ArrayLike, max_freezed_output: ArrayLike, strides: Sequence[int],
    padding: str, out_type: DTypeLike | None = "qint8", dilations: Sequence[int] = (1, 1, 1, 1),
    padding_list: Sequence[int] = (), name: str | None = None,
    *, Tinput: DTypeLike | None = None, Tfilter: DTypeLike | None = None,
) -> WindowOutputs:  # fmt: skip
    """`conv(input, filter)` for quint8 `input` and a qint8 filter, rounded to qint8 on the freezed range."""
    return run(QuantizedConv2DAndRequantize, locals())


def QuantizedConv2DAndReluAndRequantize(
    input: ArrayLike, filter: ArrayLike, min_input: ArrayLike, max_input: ArrayLike, min_filter: ArrayLike,
    max_filter: ArrayLike, min_freezed_output: ArrayLike, max_freezed_output: ArrayLike, strides: Sequence[int],
    padding: str, out_type: DTypeLike | None = "quint8", dilations: Sequence[int] = (1, 1, 1, 1),
    padding_list: Sequence[int] = (), name: str | None = None,
    *, Tinput: DTypeLike | None = None, Tfilter: DTypeLike | None = None,
) -> WindowOutputs:  # fmt: skip
    """`QuantizedConv2DAndRelu`, rounded to quint8 on the freezed range."""
    return run(QuantizedConv2DAndReluAndRequantize, locals())


def QuantizedConv2DWithBias(
    input: ArrayLike, filter: ArrayLike, bias: ArrayLike, min_input: ArrayLike, max_input: ArrayLike,
    min_filter: ArrayLike, max_filter: ArrayLike, strides: Sequence[int], padding: str,
    out_type: DTypeLike | None = "qint32", dilations: Sequence[int] = (1, 1, 1, 1), padding_list: Sequence[int] = (),
    name: str | None = None,
    *, Tinput: DTypeLike | None = None, Tfilter: DTypeLike | None = None,
) -> WindowOutputs:  # fmt: skip
    """`conv(input, filter) + bias` for 8-bit `input`, a qint8 filter and a float32 bias, in qint32.

    The filter's range may be per output channel. An input with a multiple of the filter's channels is convolved in
    groups. A `padding_list` that is not all zeros replaces `padding`.
    """
    return run(QuantizedConv2DWithBias, locals())


def QuantizedConv2DWithBiasAndRelu(
    input: ArrayLike, filter: ArrayLike, bias: ArrayLike, min_input: ArrayLike, max_input: ArrayLike,
    min_filter: ArrayLike, max_filter: ArrayLike, strides: Sequence[int], padding: str,
    out_type: DTypeLike | None = "qint32", dilations: Sequence[int] = (1, 1, 1, 1), padding_list: Sequence[int] = (),
    name: str | None = None,
    *, Tinput: DTypeLike | None = None, Tfilter: DTypeLike | None = None,
) -> WindowOutputs:  # fmt: skip
    """`QuantizedConv2DWithBias` and ReLU, in qint32."""
    return run(QuantizedConv2DWithBiasAndRelu, locals())


def QuantizedConv2DWithBiasAndRequantize(
    input: ArrayLike, filter: ArrayLike, bias: ArrayLike, min_input: ArrayLike, max_input: ArrayLike,
    min_filter: ArrayLike, max_filter: ArrayLike, min_freezed_output: ArrayLike, max_freezed_output: ArrayLike,
    strides: Sequence[int], padding: str, out_type: DTypeLike | None = "qint8",
    dilations: Sequence[int] = (1, 1, 1, 1), padding_list: Sequence[int] = (), name: str | None = None,
    *, Tinput: DTypeLike | None = None, Tfilter: DTypeLike | None = None, Tbias: DTypeLike | None = None,
) -> WindowOutputs:  # fmt: skip
    """`QuantizedConv2DWithBias`, rounded once to qint8 on the freezed range. The bias may be qint32."""
    return run(QuantizedConv2DWithBiasAndRequantize, locals())


def QuantizedConv2DWithBiasAndReluAndRequantize(
    input: ArrayLike, filter: ArrayLike, bias: ArrayLike, min_input: ArrayLike, max_input: ArrayLike,
    min_filter: ArrayLike, max_filter: ArrayLike, min_freezed_output: ArrayLike, max_freezed_output: ArrayLike,
    strides: Sequence[int], padding: str, out_type: DTypeLike | None = "quint8",
    dilations: Sequence[int] = (1, 1, 1, 1), padding_list: Sequence[int] = (), name: str | None = None,
    *, Tinput: DTypeLike | None = None, Tfilter: DTypeLike | None = None, Tbias: DTypeLike | None = None,
) -> WindowOutputs:  # fmt: skip
    """`QuantizedConv2DWithBiasAndRelu`, rounded once to quint8 on the freezed range. The bias may be qint32."""
    return run(QuantizedConv2DWithBiasAndReluAndRequantize, locals())


def QuantizedConv2DWithBiasSumAndRelu(
    input: ArrayLike, filter: ArrayLike, bias: ArrayLike, min_input: ArrayLike, max_input: ArrayLike,
    min_filter: ArrayLike, max_filter: ArrayLike, summand: ArrayLike, strides: Sequence[int], padding: str,
    out_type: DTypeLike | None = "qint32", dilations: Sequence[int] = (1, 1, 1, 1), padding_list: Sequence[int] = (),
    name: str | None = None,
    *, Tinput: DTypeLike | None = None, Tfilter: DTypeLike | None = None,
) -> WindowOutputs:  # fmt: skip
    """`relu(conv(input, filter) + bias + summand)` in qint32, for a float32 summand of the output's shape."""
    return run(QuantizedConv2DWithBiasSumAndRelu, locals())


def QuantizedConv2DWithBiasSumAndReluAndRequantize(
    input: ArrayLike, filter: ArrayLike, bias: ArrayLike, min_input: ArrayLike, max_input: ArrayLike,
    min_filter: ArrayLike, max_filter: ArrayLike, min_freezed_output: ArrayLike, max_freezed_output: ArrayLike,
    summand: ArrayLike, min_summand: ArrayLike, max_summand: ArrayLike, strides: Sequence[int], padding: str,
    out_type: DTypeLike | None = "quint8", dilations: Sequence[int] = (1, 1, 1, 1), padding_list: Sequence[int] = (),
    name: str | None = None,
    *, Tinput: DTypeLike | None = None, Tfilter: DTypeLike | None = None, Tbias: DTypeLike | None = None,
    Tsummand: DTypeLike | None = None,
) -> WindowOutputs:  # fmt: skip
    """`relu(conv(input, filter) + bias + summand)` with a quint8 summand, rounded once to quint8.

    `input` is quint8, `filter` qint8 and `bias` float32 or qint32. The summand has the output's shape.
    """
    return run(QuantizedConv2DWithBiasSumAndReluAndRequantize, locals())


def QuantizedConv2DWithBiasSignedSumAndReluAndRequantize(
    input: ArrayLike, filter: ArrayLike, bias: ArrayLike, min_input: ArrayLike, max_input: ArrayLike,
    min_filter: ArrayLike, max_filter: ArrayLike, min_freezed_output: ArrayLike, max_freezed_output: ArrayLike,
    summand: ArrayLike, min_summand: ArrayLike, max_summand: ArrayLike, strides: Sequence[int], padding: str,
    out_type: DTypeLike | None = "quint8", dilations: Sequence[int] = (1, 1, 1, 1), padding_list: Sequence[int] = (),
    name: str | None = None,
    *, Tinput: DTypeLike | None = None, Tfilter: DTypeLike | None = None, Tbias: DTypeLike | None = None,
    Tsummand: DTypeLike | None = None,
) -> WindowOutputs:  # fmt: skip
    """`QuantizedConv2DWithBiasSumAndReluAndRequantize` with a qint8 summand. The output reaches 255."""
    return run(QuantizedConv2DWithBiasSignedSumAndReluAndRequantize, locals())


def QuantizedDepthwiseConv2D(
    input: ArrayLike, filter: ArrayLike, min_input: ArrayLike, max_input: ArrayLike, min_filter: ArrayLike,
    max_filter: ArrayLike, strides: Sequence[int], padding: str, out_type: DTypeLike | None = "qint32",
    dilations: Sequence[int] = (1, 1, 1, 1), name: str | None = None,
    *, Tinput: DTypeLike | None = None, Tfilter: DTypeLike | None = None,
) -> WindowOutputs:  # fmt: skip
    """Convolves each channel of quint8 `input` with its own qint8 filters, to qint32.

    The filter is [height, width, channels, multiplier]. Its range may be per output channel.
    """
    return run(QuantizedDepthwiseConv2D, locals())


def QuantizedDepthwiseConv2DWithBias(
    input: ArrayLike, filter: ArrayLike, bias: ArrayLike, min_input: ArrayLike, max_input: ArrayLike,
    min_filter: ArrayLike, max_filter: ArrayLike, strides: Sequence[int], padding: str,
    out_type: DTypeLike | None = "qint32", dilations: Sequence[int] = (1, 1, 1, 1), name: str | None = None,
    *, Tinput: DTypeLike | None = None, Tfilter: DTypeLike | None = None,
) -> WindowOutputs:  # fmt: skip
    """`QuantizedDepthwiseConv2D` plus a float32 bias, in qint32."""
    return run(QuantizedDepthwiseConv2DWithBias, locals())


def QuantizedDepthwiseConv2DWithBiasAndRelu(
    input: ArrayLike, filter: ArrayLike, bias: ArrayLike, min_input: ArrayLike, max_input: ArrayLike,
    min_filter: ArrayLike, max_filter: ArrayLike, strides: Sequence[int], padding: str,
    out_type: DTypeLike | None = "qint32", dilations: Sequence[int] = (1, 1, 1, 1), padding_list: Sequence[int] = (),
    name: str | None = None,
    *, Tinput: DTypeLike | None = None, Tfilter: DTypeLike | None = None,
) -> WindowOutputs:  # fmt: skip
    """`QuantizedDepthwiseConv2DWithBias` and ReLU, in qint32."""
    return run(QuantizedDepthwiseConv2DWithBiasAndRelu, locals())


def QuantizedDepthwiseConv2DWithBiasAndReluAndRequantize(
    input: ArrayLike, filter: ArrayLike, bias: ArrayLike, min_input: ArrayLike, max_input: ArrayLike,
    min_filter: ArrayLike, max_filter: ArrayLike, min_freezed_output: ArrayLike, max_freezed_output: ArrayLike,
    strides: Sequence[int], padding: str, out_type: DTypeLike | None = "quint8",
    dilations: Sequence[int] = (1, 1, 1, 1), padding_list: Sequence[int] = (), name: str | None = None,
    *, Tinput: DTypeLike | None = None, Tfilter: DTypeLike | None = None, Tbias: DTypeLike | None = None,
) -> WindowOutputs:  # fmt: skip
    """`QuantizedDepthwiseConv2DWithBiasAndRelu`, rounded once to quint8. The bias may be qint32."""
    return run(QuantizedDepthwiseConv2DWithBiasAndReluAndRequantize, locals())
