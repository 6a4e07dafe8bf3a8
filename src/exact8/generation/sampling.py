"""Chooses a token from logits. Each operation rounds as IEEE 754 says or runs in a kernel, so all CPUs agree."""

from __future__ import annotations

import functools
import hashlib
import math
import numbers
import secrets
from dataclasses import dataclass

import numpy as np

from exact8.graph.model import Graph, ModelError, Node, Port
from exact8.graph.running.engine import Engine
from exact8.graph.tracing.tensor import FLOAT32
from exact8.isa import Isa, current_isa
from exact8.numerics import Array
from exact8.runtime import default_floats

from .context import whole_number

_SEEDS = 1 << 64


@dataclass(frozen=True)
class Sampler:
    temperature: float
    top_k: int | None
    top_p: float
    seed: int

    @staticmethod
    def of(temperature: float | None, top_k: int | None, top_p: float | None, seed: int | None) -> Sampler:
        """With no temperature it is 0, unless another argument asks for sampling."""
        if temperature is None:
            temperature = float((top_k, top_p, seed) != (None, None, None))
        if not 0 <= _real("temperature", temperature) < math.inf:
            raise ValueError(f"temperature must be finite and not negative, not {temperature}")
        if top_k is not None and whole_number("top_k", top_k) < 1:
            raise ValueError(f"top_k must be at least 1, not {top_k}")
        if top_p is not None and not 0 < _real("top_p", top_p) <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {top_p}")
        if seed is not None and not 0 <= whole_number("seed", seed) < _SEEDS:
            raise ValueError(f"seed must be from 0 to 2**64 - 1, not {seed}")
        seed = secrets.randbelow(_SEEDS) if seed is None else int(seed)
        return Sampler(float(temperature), None if top_k is None else int(top_k), float(top_p or 1), seed)

    def choose(self, logits: Array, position: int) -> int:
        """The token at this position of a text. Among equal logits, lower tokens rank first."""
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise ModelError(f"the model's logits are {logits[best]}")
        if not self.temperature:
            return best
        with default_floats(), np.errstate(all="ignore"):
            others = len(logits) - min(self.top_k or len(logits), len(logits))
            ranked = np.sort(np.partition(logits, others)[others:] if others else logits)[::-1]
            exponents = ((ranked.astype(np.float64) - float(ranked[0])) / self.temperature).astype(FLOAT32)
            totals = np.cumsum(_exponential(current_isa()).run({"x": exponents})[0], dtype=np.float64)
            last = int(np.searchsorted(totals, self.top_p * totals[-1]))
            rank = min(int(np.searchsorted(totals, self._uniform(position) * totals[last], side="right")), last)
            return int(np.flatnonzero(logits == ranked[rank])[rank - np.count_nonzero(ranked > ranked[rank])])

    def _uniform(self, position: int) -> float:
        """It has no state, so a step that Ctrl-C stopped can be taken again."""
        digest = hashlib.blake2b(self.seed.to_bytes(8, "little") + position.to_bytes(8, "little"), digest_size=8)
        return (int.from_bytes(digest.digest(), "little") >> 11) / 2**53


def _real(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    return float(value)


@functools.cache
def _exponential(_back_end: Isa) -> Engine:
    """NumPy's own differs from CPU to CPU."""
    ports = [[Port(name, FLOAT32, ("count",))] for name in "xy"]
    return Engine(Graph([Node("Exp", "exp", ["x"], ["y"])], {}, *ports), 1)
