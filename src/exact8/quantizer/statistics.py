"""Summaries of activations whose size does not depend on how much data they have seen."""

from __future__ import annotations

import numpy as np

from exact8.numerics import Array

_BUFFERED_ROWS = 512
_MAX_CORRELATED_DEPTH = 5120
"""The products of all pairs take 100 MB at this depth. Past it, only each element's own square is kept."""
_BINS = 2048


class Extremes:
    """The least and the greatest value of each channel, zero included."""

    def __init__(self) -> None:
        self.low: Array = np.zeros(1, np.float32)
        self.high: Array = np.zeros(1, np.float32)

    def add(self, values: Array, axis: int | None) -> None:
        """With no axis, the whole tensor is one channel."""
        others = tuple(other for other in range(values.ndim) if other != axis)
        self.low = np.minimum(self.low, values.min(others, initial=0))
        self.high = np.maximum(self.high, values.max(others, initial=0))

    def merge_channels(self) -> None:
        self.low, self.high = self.low.min(keepdims=True), self.high.max(keepdims=True)

    @property
    def peak(self) -> Array:
        return np.asarray(np.maximum(-self.low, self.high))


class Moments:
    """The mean and covariance of the rows that a layer multiplies, for each of its groups."""

    def __init__(self, groups: int, depth: int) -> None:
        self._count = self._waiting = 0
        self._rows = np.full((groups, _BUFFERED_ROWS, depth), 0, np.float32)
        self._sum = np.zeros((groups, depth))
        self._products = np.full((groups, depth, depth if depth <= _MAX_CORRELATED_DEPTH else 1), 0, np.float32)

    def add(self, rows: Array) -> None:
        """For [groups, rows, K]. Rows wait in a buffer, since a few at a time are slow to multiply."""
        while rows.shape[1]:
            taken = min(rows.shape[1], _BUFFERED_ROWS - self._waiting)
            self._rows[:, self._waiting : self._waiting + taken] = rows[:, :taken]
            self._waiting, rows = self._waiting + taken, rows[:, taken:]
            if self._waiting == _BUFFERED_ROWS:
                self._flush()

    def _flush(self) -> None:
        if not self._waiting:
            return
        rows = self._rows[:, : self._waiting]
        self._sum += rows.sum(1, np.float64)
        with np.errstate(over="ignore", invalid="ignore"):
            if self._products.shape[2] == 1:
                self._products += np.square(rows).sum(1)[:, :, None]
            else:
                self._products += rows.transpose(0, 2, 1) @ rows
        self._count, self._waiting = self._count + self._waiting, 0

    @property
    def count(self) -> int:
        return self._count + self._waiting

    def mean(self) -> Array:
        self._flush()
        return np.asarray(self._sum / max(self._count, 1))

    def second(self) -> Array:
        """The mean products [groups, K, K], or the mean squares [groups, K, 1] of very long rows."""
        self._flush()
        return np.asarray(self._products / np.float32(max(self._count, 1)))


class NonzeroHistogram:
    """Of the values that are not zero, since zero always has an exact code."""

    def __init__(self, low: float, high: float) -> None:
        self.low, self.high, self.counts = low, high, np.zeros(_BINS, np.int64)
        self._width = (high - low) / _BINS

    def add(self, values: Array) -> None:
        if self._width < np.finfo(np.float32).tiny:
            return
        places = np.clip((values.ravel() - np.float32(self.low)) / np.float32(self._width), 0, _BINS - 1)
        self.counts += np.bincount(places.astype(np.intp), minlength=_BINS)
        zero_place = min(int(-np.float32(self.low) / np.float32(self._width)), _BINS - 1)
        self.counts[zero_place] -= np.count_nonzero(values == 0)

    @property
    def centres(self) -> Array:
        return self.low + (np.arange(_BINS) + 0.5) * self._width
