"""Statistics that take one array at a time, in constant memory."""

from __future__ import annotations

import math

import numpy as np

from exact8.numerics import Array

from ..fidelity import GroupedNoise
from .findings import OutputError

_LEAST_VOCABULARY = 256
_ENOUGH_VALUES, _PRIMES = 1 << 15, (17, 67, 257, 1031)


class OutputTally:
    def __init__(self, name: str) -> None:
        self._name, self._noise = name, GroupedNoise()
        self._cosines, self._vectors, self._agreed, self._answers = 0.0, 0, 0, 0
        self._divergence: float | None = None

    def add(self, expected: Array, actual: Array) -> None:
        self._noise.add(expected, actual)
        if expected.shape != actual.shape or expected.ndim not in (2, 3) or expected.shape[-1] < 2:
            return
        with np.errstate(all="ignore"):
            a, b = expected.astype(np.float64), actual.astype(np.float64)
            cosines = (a * b).sum(-1) / (np.linalg.norm(a, axis=-1) * np.linalg.norm(b, axis=-1))
        self._cosines += float(np.where(np.isfinite(cosines), cosines, (a == b).all(-1)).sum())
        self._vectors += cosines.size
        is_over_words = self._name == "logits" and expected.ndim == 3 and expected.shape[-1] >= _LEAST_VOCABULARY
        if expected.ndim == 2 or is_over_words:
            self._agreed += int(np.count_nonzero(a.argmax(-1) == b.argmax(-1)))
            self._answers += cosines.size
        if is_over_words:
            with np.errstate(all="ignore"):
                a, b = _log_probabilities(a), _log_probabilities(b)
                self._divergence = (self._divergence or 0.0) + float(np.nansum(np.exp(a) * (a - b)))

    def result(self) -> OutputError:
        sqnr = self._noise.sqnr()
        return OutputError(
            self._name,
            -math.inf if sqnr is None else sqnr,
            math.inf if sqnr is None else self._noise.largest,
            self._cosines / self._vectors if self._vectors else None,
            self._agreed / self._answers if self._answers else None,
            self._noise.least_sqnr(),
            self._divergence and self._divergence / self._answers,
        )


def _log_probabilities(logits: Array) -> Array:
    shifted = logits - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def thinned(values: Array) -> Array:
    """Enough of a large tensor to judge it by. The step is a prime, so that it favours no row, column or channel."""
    step = next((prime for prime in _PRIMES if values.size <= prime * _ENOUGH_VALUES), _PRIMES[-1])
    return values if values.size <= _PRIMES[0] * _ENOUGH_VALUES // 4 else values.reshape(-1)[::step]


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
