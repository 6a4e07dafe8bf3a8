"""Measures how far a result is from the float model's, one array at a time and in constant memory."""

from __future__ import annotations

import math

import numpy as np

from exact8.numerics import Array

POOR_SQNR = 20.0
"""Below this many decibels, errors are over a tenth of the values."""

_GROUP_DECIBELS, _SILENT_DECIBELS = 20, 120
_MOST_CHANNELS, _LEAST_VALUES = 4096, 8


class Noise:
    """Only where the float model's value is finite. Padding and masks give others."""

    def __init__(self) -> None:
        self._signal = self._noise = self.largest = 0.0
        self._is_comparable = True

    def add(self, expected: Array, actual: Array) -> None:
        if expected.shape != actual.shape:
            self._is_comparable = False
            return
        with np.errstate(all="ignore"):
            signal = expected.astype(np.float64)
            error = signal - actual
            if not np.isfinite(error).all():
                error = np.where(~np.isfinite(signal), 0, np.where(np.isfinite(error), error, np.inf))
                signal = np.where(np.isfinite(signal), signal, 0)
            self._add(np.asarray(signal), np.asarray(error))
        self.largest = max(self.largest, float(error.max(initial=0)), -float(error.min(initial=0)))

    def _add(self, signal: Array, error: Array) -> None:
        self._signal += float(np.einsum("i,i", signal.ravel(), signal.ravel()))
        self._noise += float(np.einsum("i,i", error.ravel(), error.ravel()))

    def sqnr(self) -> float | None:
        """None if the shapes differed."""
        return _decibels(self._signal, self._noise) if self._is_comparable else None


class GroupedNoise(Noise):
    """Also follows the channels along the second axis, the last, and the third of five: loud ones hide quiet ones."""

    def __init__(self) -> None:
        super().__init__()
        self._axes = {1: _Channels(), 2: _Channels(), -1: _Channels()}

    def _add(self, signal: Array, error: Array) -> None:
        super()._add(signal, error)
        for axis, channels in list(self._axes.items()) if signal.size else ():
            if signal.ndim < (5 if axis == 2 else 2) or not channels.add(signal, error, axis % signal.ndim):
                del self._axes[axis]

    def least_sqnr(self) -> float:
        """Of the whole or of any group of channels. Minus infinity if the shapes differed."""
        if (whole := self.sqnr()) is None:
            return -math.inf
        return min([whole, *(sqnr for channels in self._axes.values() for sqnr in channels.sqnr_by_group())])


class _Channels:
    def __init__(self) -> None:
        self._sums = np.zeros((4, 0))
        """Of the signal's squares, the error's, the zeros, and the values that are no probability."""
        self._count = 0

    def add(self, signal: Array, error: Array, axis: int) -> bool:
        """False if this axis does not hold channels."""
        size = signal.shape[axis]
        if not 1 < size <= _MOST_CHANNELS or (self._count and size != self._sums.shape[1]):
            return False
        others = tuple(other for other in range(signal.ndim) if other != axis)
        terms = np.square(signal), np.square(error), signal == 0, (signal < 0) | (signal > 1)
        self._sums = np.array([term.sum(others) for term in terms]) + (self._sums if self._count else 0)
        self._count += signal.size // size
        return True

    def sqnr_by_group(self) -> list[float]:
        """Probabilities are one group, since they share a scale. The other channels are grouped by their power."""
        signal, noise, zeros, others = self._sums
        if self._count < _LEAST_VALUES or not 0 < signal.max() < math.inf:
            return []
        with np.errstate(divide="ignore"):
            below = -10 * np.log10(signal / signal.max())
        groups = np.where(others == 0, -1, np.minimum(below, _SILENT_DECIBELS) // _GROUP_DECIBELS)
        # A channel that a ReLU mostly shuts has little power, though its scale is the others'.
        groups[(2 * zeros > self._count) | (below >= _SILENT_DECIBELS)] = groups[signal.argmax()]
        return [_decibels(signal[groups == each].sum(), noise[groups == each].sum()) for each in np.unique(groups)]


def _decibels(signal: float, noise: float) -> float:
    if not noise:
        return math.inf
    ratio = signal / noise
    return 10 * math.log10(ratio) if ratio > 0 else -math.inf


def in_words(sqnr: float) -> str:
    return f"an SQNR of {sqnr:.1f} dB" if sqnr > -math.inf else "other shapes, or values that are not finite"
