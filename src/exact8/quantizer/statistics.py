"""Summaries of activations whose size does not depend on how much data they have seen."""

from __future__ import annotations

import numpy as np

from exact8.numerics import Array

_BUFFERED_ROWS = 512
_KEPT_ROWS, _KEPT_SAMPLES = 1024, 64
_MAX_CORRELATED_DEPTH = 5120
"""The products of all pairs take 100 MB at this depth. Past it, only each element's own square is kept."""
_BINS = 2048


class ChannelSizes:
    """The least and the greatest value of each channel, zero included, and its mean square, where finite."""

    def __init__(self) -> None:
        self._least, self._greatest = np.full(1, np.inf, np.float32), np.full(1, -np.inf, np.float32)
        self._squares, self._count = np.zeros(1), 0
        self._channels: set[tuple[int, ...]] = set()
        self._nonzeros, self._samples = np.zeros(1), 0
        self._peaks: Reservoir | None = None
        self._energies: set[bytes] = set()
        self.is_finite = True

    def add(self, values: Array) -> None:
        """The channels are along axis 1. If their number changes, the whole tensor counts as one."""
        if not values.size:
            return
        self._channels.add(values.shape[1:2])
        if len(self._channels) > 1:
            self._least, self._greatest = self._least.min(keepdims=True), self._greatest.max(keepdims=True)
            self._squares = self._squares.mean(keepdims=True)
            self._nonzeros, self._peaks = self._nonzeros.mean(keepdims=True), None
        is_split = len(self._channels) == 1 and values.ndim > 1
        lines = values.reshape(*(values.shape[:2] if is_split else (1, 1)), -1)
        least, greatest = lines.min(2), lines.max(2)
        if not (np.isfinite(least).all() and np.isfinite(greatest).all()):
            self.is_finite, finite = False, np.isfinite(lines)
            least, greatest = np.where(finite, lines, np.inf).min(2), np.where(finite, lines, -np.inf).max(2)
            lines = np.where(finite, lines, 0)
        self._least, self._greatest = np.minimum(self._least, least.min(0)), np.maximum(self._greatest, greatest.max(0))
        squares = np.einsum("bcp,bcp->bc", lines, lines)
        self._squares = self._squares + squares.sum(0)
        self._energies.update(each.tobytes() for each in squares[:_KEPT_SAMPLES] if len(self._energies) < 2)
        self._nonzeros = self._nonzeros + np.count_nonzero(lines, (0, 2))
        self._count, self._samples = self._count + lines.shape[0] * lines.shape[2], self._samples + len(lines)
        self._peaks = self._peaks or Reservoir(lines.shape[1], _KEPT_SAMPLES)
        self._peaks.add(np.maximum(np.maximum(-least, greatest), 0))

    @property
    def is_seen(self) -> bool:
        return bool((self._least <= self._greatest).any())

    @property
    def varies(self) -> bool:
        return bool((self._least < self._greatest).any())

    @property
    def differs_between_samples(self) -> bool:
        return len(self._energies) > 1

    @property
    def low(self) -> Array:
        return np.asarray(np.minimum(self._least, 0))

    @property
    def high(self) -> Array:
        return np.asarray(np.maximum(self._greatest, 0))

    @property
    def peak(self) -> Array:
        return np.asarray(np.maximum(-self.low, self.high))

    @property
    def power(self) -> Array:
        return np.asarray(self._squares / max(self._count, 1))

    @property
    def sample_peaks(self) -> Array:
        """[samples, channels], for some of the samples."""
        return self._peaks.rows if self._peaks else np.zeros((0, 1), np.float32)

    @property
    def activity(self) -> Array:
        """The share of a channel's values that are not zero."""
        return np.asarray(self._nonzeros / max(self._count, 1))

    @property
    def nonzeros(self) -> Array:
        """How many of a channel's values are not zero, in a mean sample."""
        return np.asarray(self._nonzeros / max(self._samples, 1))


class Reservoir:
    """A seeded, uniform choice of the rows that it is given, each with its importance."""

    def __init__(self, depth: int, capacity: int = _KEPT_ROWS) -> None:
        self._rows, self._importance = np.full((capacity, depth), 0, np.float32), np.zeros(capacity)
        self._count, self._random = 0, np.random.default_rng(0)

    def add(self, rows: Array, importance: Array | None = None) -> None:
        numbers, capacity = np.arange(self._count, self._count + len(rows)), len(self._rows)
        slots = np.where(numbers < capacity, numbers, self._random.integers(numbers + 1))
        is_kept = slots < capacity
        self._rows[slots[is_kept]] = rows[is_kept]
        self._importance[slots[is_kept]] = 1 if importance is None else importance[is_kept]
        self._count += len(rows)

    @property
    def rows(self) -> Array:
        return self._rows[: self._count]

    @property
    def importance(self) -> Array:
        return self._importance[: self._count]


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
        values = values[np.isfinite(values)]
        places = np.clip((values - np.float32(self.low)) / np.float32(self._width), 0, _BINS - 1)
        self.counts += np.bincount(places.astype(np.intp), minlength=_BINS)
        zero_place = min(int(-np.float32(self.low) / np.float32(self._width)), _BINS - 1)
        self.counts[zero_place] -= np.count_nonzero(values == 0)

    @property
    def centres(self) -> Array:
        return self.low + (np.arange(_BINS) + 0.5) * self._width
