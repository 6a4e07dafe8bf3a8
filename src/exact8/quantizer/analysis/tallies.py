"""Statistics that take one array at a time, in constant memory."""

from __future__ import annotations

import math

import numpy as np

from exact8.numerics import Array

from .findings import OutputError


class Noise:
    """Values that are equal count as no error even if they are not finite, as masks often are."""

    def __init__(self) -> None:
        self._signal = self._noise = self.largest = 0.0
        self._is_comparable = True

    def add(self, expected: Array, actual: Array) -> None:
        if expected.shape != actual.shape:
            self._is_comparable = False
            return
        with np.errstate(all="ignore"):
            signal = expected.astype(np.float64).ravel()
            error = signal - actual.ravel()
            if not np.isfinite(error).all():
                is_same = (signal == actual.ravel()) | (np.isnan(signal) & np.isnan(actual.ravel()))
                error = np.where(is_same, 0, np.where(np.isfinite(error), error, np.inf))
                signal = signal[np.isfinite(signal)]
            self._signal += float(np.einsum("i,i", signal, signal))
            self._noise += float(np.einsum("i,i", error, error))
        self.largest = max(self.largest, float(error.max(initial=0)), -float(error.min(initial=0)))

    def sqnr(self) -> float | None:
        """None if the shapes differed."""
        if not self._is_comparable:
            return None
        if not self._noise:
            return math.inf
        ratio = self._signal / self._noise
        return 10 * math.log10(ratio) if ratio > 0 else -math.inf


class OutputTally:
    def __init__(self, name: str) -> None:
        self._name, self._noise = name, Noise()
        self._cosines, self._vectors, self._agreed, self._answers = 0.0, 0, 0, 0

    def add(self, expected: Array, actual: Array) -> None:
        self._noise.add(expected, actual)
        if expected.shape != actual.shape or expected.ndim not in (2, 3) or expected.shape[-1] < 2:
            return
        with np.errstate(all="ignore"):
            a, b = expected.astype(np.float64), actual.astype(np.float64)
            cosines = (a * b).sum(-1) / (np.linalg.norm(a, axis=-1) * np.linalg.norm(b, axis=-1))
        self._cosines += float(np.where(np.isfinite(cosines), cosines, (a == b).all(-1)).sum())
        self._vectors += cosines.size
        if expected.ndim == 2:
            self._agreed += int(np.count_nonzero(a.argmax(-1) == b.argmax(-1)))
            self._answers += len(a)

    def result(self) -> OutputError:
        sqnr = self._noise.sqnr()
        return OutputError(
            self._name,
            -math.inf if sqnr is None else sqnr,
            math.inf if sqnr is None else self._noise.largest,
            self._cosines / self._vectors if self._vectors else None,
            self._agreed / self._answers if self._answers else None,
        )


class Spread:
    """A histogram whose range is not known beforehand: its bins merge in pairs whenever a value falls outside."""

    _BINS, _SHOWN_BINS = 2048, 64

    def __init__(self) -> None:
        self.low, self.high, self._reach = math.inf, -math.inf, 0.0
        self._counts = np.zeros(self._BINS, np.int64)

    def add(self, array: Array) -> None:
        values = array[np.isfinite(array)].astype(np.float64)
        if not values.size:
            return
        self.low, self.high = min(self.low, float(values.min())), max(self.high, float(values.max()))
        largest = max(-self.low, self.high)
        self._reach = self._reach or largest
        while self._reach < largest:
            self._counts = np.pad(self._counts.reshape(-1, 2).sum(1), self._BINS // 4)
            self._reach *= 2
        self._counts += np.histogram(values, self._BINS, (-self._reach, self._reach))[0]

    def counts(self) -> list[int]:
        """In equal bins from `low` to `high`. Empty if there were no finite values."""
        if self.low >= self.high:
            return [int(self._counts.sum())] if self._counts.any() else []
        edges = np.clip(np.linspace(-self._reach, self._reach, self._BINS + 1), self.low, self.high)
        below = np.interp(np.linspace(self.low, self.high, self._SHOWN_BINS + 1), edges, [0, *self._counts.cumsum()])
        below[0], below[-1] = 0, self._counts.sum()
        return [int(count) for count in np.diff(np.rint(below))]
