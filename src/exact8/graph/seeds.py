"""Where the keys of random nodes come from. Given its key, such a node is a pure function."""

from __future__ import annotations

import hashlib
import itertools
import numbers
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from weakref import WeakKeyDictionary

import numpy as np

from exact8.numerics import Array
from exact8.pickling import public

KEY_DTYPE, KEY_SHAPE = np.dtype(np.uint64), (2,)


class _KeySequence:
    """It takes no lock, which a fork could inherit: to advance a count is atomic."""

    def __init__(self, seed: int | None) -> None:
        self.is_seeded = seed is not None
        self.seed = _entropy() if seed is None else seed
        self.all_runs = itertools.count()
        self.runs_of: WeakKeyDictionary[RandomKeys, Iterator[int]] = WeakKeyDictionary()


def _entropy() -> int:
    return int.from_bytes(os.urandom(16))


_shared = _KeySequence(None)
_rehearsed: ContextVar[_KeySequence | None] = ContextVar("rehearsed", default=None)


@public
def set_seed(seed: int | None) -> None:
    """Restarts the random operators of every session, made already or not, so that the same runs give the same bits.

    A node that has its own seed restarts from that. With None the others are unpredictable again, as at first.
    """
    global _shared
    if seed is not None and (isinstance(seed, bool) or not isinstance(seed, numbers.Integral)):
        raise TypeError(f"seed must be an integer or None, not {type(seed).__name__}")
    _shared = _KeySequence(None if seed is None else int(seed))


def _part_from_parent() -> None:
    if not _shared.is_seeded:
        _shared.seed = _entropy()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_part_from_parent)


@contextmanager
def rehearsal() -> Iterator[None]:
    """This thread's runs get the numbers that follow `set_seed(0)`, and other runs go on as if there were none."""
    token = _rehearsed.set(_KeySequence(0))
    try:
        yield
    finally:
        _rehearsed.reset(token)


class RandomKeys:
    """Those of one graph."""

    def __init__(self, seeds: Mapping[str, float | None]) -> None:
        """From the name of each key to its node's own seed."""
        self._seeds = seeds

    def draw(self) -> dict[str, Array]:
        """For one run. A graph without random nodes leaves the sequence alone."""
        if not self._seeds:
            return {}
        sequence = _rehearsed.get() or _shared
        run, own_run = next(sequence.all_runs), next(sequence.runs_of.setdefault(self, itertools.count()))
        return {
            name: _key(f"{sequence.seed:x} {run} {position}" if seed is None else f"{float(seed).hex()} {own_run}")
            for position, (name, seed) in enumerate(self._seeds.items())
        }


def _key(text: str) -> Array:
    return np.frombuffer(hashlib.sha256(text.encode()).digest(), "<u8", KEY_SHAPE[0]).astype(KEY_DTYPE)
