"""Pooling, joining and reshaping."""

from __future__ import annotations

from collections.abc import Sequence

from numpy.typing import ArrayLike, DTypeLike

from .direct import run
from .outputs import CodeOutputs, WindowOutputs


def QuantizedMaxPool(
    input: ArrayLike, min_input: ArrayLike, max_input: ArrayLike, ksize: Sequence[int], strides: Sequence[int],
    padding: str, name: str | None = None,
    *, T: DTypeLike | None = None,
) -> WindowOutputs:  # fmt: skip
    """The largest 8-bit code in each window of NHWC images, or in each group of channels. The range stays."""
    return run(QuantizedMaxPool, locals())


def QuantizedAvgPool(
    input: ArrayLike, min_input: ArrayLike, max_input: ArrayLike, ksize: Sequence[int], strides: Sequence[int],
    padding: str, name: str | None = None,
    *, T: DTypeLike | None = None,
) -> WindowOutputs:  # fmt: skip
    """The mean of the 8-bit codes in each window, without its padding, truncated toward 0. The range stays."""
    return run(QuantizedAvgPool, locals())


def QuantizedConcat(
    concat_dim: ArrayLike, values: Sequence[ArrayLike], input_mins: Sequence[ArrayLike],
    input_maxes: Sequence[ArrayLike], name: str | None = None,
    *, T: DTypeLike | None = None, N: int | None = None,
) -> CodeOutputs:  # fmt: skip
    """Joins quint8 or qint32 tensors, on a range that covers all of theirs."""
    return run(QuantizedConcat, locals())


def QuantizedReshape(
    tensor: ArrayLike, shape: ArrayLike, input_min: ArrayLike, input_max: ArrayLike, name: str | None = None,
    *, T: DTypeLike | None = None, Tshape: DTypeLike | None = None,
) -> CodeOutputs:  # fmt: skip
    """Reshapes codes. One size may be -1. The range stays."""
    return run(QuantizedReshape, locals())
