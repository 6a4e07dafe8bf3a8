"""DFT and STFT. The length of a transform is pinned, and every other size stays open."""

from __future__ import annotations

import math

import numpy as np

from exact8.kernels.view import View
from exact8.kernels.view import inverse as inverse_order
from exact8.numerics import Array
from exact8.plan.memory import check_size

from ..registry import operator
from ..tracing import fourier
from ..tracing.tensor import INT64, Tensor, apply, normalize_axis, require_floats
from .padding import surrounded
from .shape import scalar

_LONGEST_FRAME_PRODUCT = 512
"""Frames are many and have one length, so a larger matrix pays."""
_LONGEST_STEP = 1 << 48
"""No signal is longer, and a stride of this many elements does not overflow."""


def positive_integer(name: str, value: Array) -> int:
    number = scalar(name, value)
    if value.dtype.kind not in "iu" or number < 1:
        raise ValueError(f"{name} is {number}, and must be a positive integer")
    return int(number)


def _check_signal(x: Tensor) -> None:
    require_floats(x)
    if x.rank < 2 or x.shape[-1] not in (1, 2):
        raise ValueError(f"its signal has shape {x.shape}, and must end in an axis of 1 if real or of 2 if complex")


def _with_length(rows: Tensor, length: int) -> Tensor:
    """Cut, or padded with zeros, along the second axis."""
    if rows.shape[1] >= length:
        return rows.along(1, slice(length))
    return surrounded(rows, (rows.shape[0], length, rows.shape[2]), (0, 0, 0))


@operator("DFT")
def dft(
    x: Tensor, dft_length: Array | None = None, axis: Array | None = None, *, inverse: int = 0, onesided: int = 0,
    opset: int,
) -> Tensor:  # fmt: skip
    _check_signal(x)
    along = normalize_axis((-2 if opset >= 20 else 1) if axis is None else scalar("axis", axis), x.rank)
    if along == x.rank - 1:
        raise ValueError("its axis is the last, which holds the real and imaginary parts")
    given, width = int(x.shape[along]), int(x.shape[-1])
    if onesided and width != (2 if inverse else 1):
        raise ValueError("a one-sided transform takes a real signal, and its inverse a complex spectrum")
    default = 2 * (given - 1) if onesided and inverse else given
    length = positive_integer("its length", np.asarray(default) if dft_length is None else dft_length)
    check_size(INT64, (length,))

    others = [at for at in range(x.rank - 1) if at != along]
    order, outer = [*others, along, x.rank - 1], [x.shape[at] for at in others]
    rows = x.plain().transpose(order).reshape((math.prod(outer), given, width))
    if onesided and inverse:
        result = _real_inverse(rows, length)
    elif inverse:
        result = fourier.transform(_with_length(rows, length), fourier.INVERSE, length) / length
    else:
        result = fourier.transform(_with_length(rows, length), fourier.FORWARD, length // 2 + 1 if onesided else length)
    return result.reshape((*outer, *result.shape[1:])).transpose(inverse_order(order))


def _real_inverse(rows: Tensor, length: int) -> Tensor:
    """A bin and its missing conjugate together give twice the real part of one."""
    bins = np.arange(min(int(rows.shape[1]), length // 2 + 1))
    weights = np.where(2 * bins[:, None] % length == 0, (1, 0), (2, 2))
    spectrum = _with_length(rows.along(1, slice(bins.size)) * weights, length)
    return fourier.transform(spectrum, fourier.INVERSE, length).along(2, slice(1)) / length


@operator("STFT")
def stft(
    signal: Tensor, frame_step: Array, window: Tensor | None = None, frame_length: Array | None = None, *,
    onesided: int = 1,
) -> Tensor:  # fmt: skip
    """As in ONNX Runtime, a real signal may lack its last axis."""
    signal = signal.reshape((*signal.shape, 1)) if signal.rank == 2 else signal
    _check_signal(signal)
    if signal.rank != 3 or (window and window.rank != 1):
        raise ValueError(
            f"it needs a batch of signals and one window, not {signal.shape} and {window and window.shape}"
        )
    batch, samples, width = *signal.shape[:2], int(signal.shape[2])
    step = min(positive_integer("frame_step", frame_step), _LONGEST_STEP)
    if frame_length is None:
        frame_length = np.asarray(int(window.size if window else samples))
    length = positive_integer("frame_length", frame_length)
    if window and window.size != length:
        raise ValueError(f"frame_length is {length}, and its window has {window.size} elements")
    if samples < length:
        raise ValueError(f"its signal of {samples} samples is shorter than a frame of {length}")

    count, bins, source = (
        (samples - length) // step + 1,
        length // 2 + 1 if onesided else length,
        signal.plain().dense(),
    )
    pitch = width * signal.dtype.itemsize
    strides = (source.strides[0], step * pitch, pitch, signal.dtype.itemsize)
    frames = Tensor.of(View(source.ref, signal.dtype, (batch, count, length, width), strides))
    frames = frames * window.reshape((length, 1)) if window else frames
    rows = Tensor.of(frames.dense()).reshape((batch * count, length, width))
    spectra = fourier.transform(rows, fourier.FORWARD, bins, longest_product=_LONGEST_FRAME_PRODUCT)
    return (spectra if width == 2 else _off_the_branch_cut(spectra)).reshape((batch, count, bins, 2))


def _off_the_branch_cut(spectra: Tensor) -> Tensor:
    """Gives bin 0 an imaginary part far below its rounding error, which is positive if the real part is negative.

    PyTorch exports `atan2` in a form that gives -pi for a negative real number, where PyTorch itself gives pi.
    Vocoders such as Kokoro sound right only because ONNX Runtime's rounding errors fall on that side.
    """
    is_zero = np.outer(np.arange(spectra.shape[1]) == 0, (False, True))
    return apply("where", Tensor.constant(is_zero), spectra.along(2, slice(1)) * -(2.0**-64), spectra, mixed=True)
