"""Returns as few layers to float as an accuracy goal needs."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple, TypeAlias

import numpy as np

from exact8.graph.model import Graph
from exact8.graph.seeds import rehearsal
from exact8.numerics import Array, is_float
from exact8.progress import Progress
from exact8.session import InferenceSession

from .data.samples import Feed
from .layers import FloatLayer
from .loading import engine_for
from .noise import run_with_fixed_noise
from .recording import Recording
from .result import tracked
from .writing import to_proto

Metric: TypeAlias = Callable[[InferenceSession], float]

_RANKING_SAMPLES = 8


class Score(NamedTuple):
    is_met: bool
    sqnr: float | None
    drop: float | None


@dataclass(frozen=True)
class Goal:
    min_sqnr: float | None
    metric: Metric | None
    max_drop: float | None

    def __post_init__(self) -> None:
        for name, value in (("min_sqnr", self.min_sqnr), ("max_drop", self.max_drop)):
            if value is not None and not (isinstance(value, Real) and math.isfinite(value)):
                raise ValueError(f"{name} must be a finite number, not {value!r}")
        if (self.metric is None) != (self.max_drop is None):
            raise ValueError("metric and max_drop must be given together")
        if self.metric is not None and not callable(self.metric):
            raise ValueError("metric must be a function that takes a session and returns a score")


class Search:
    """`graph_with` makes the graph that has the given layers in int8."""

    def __init__(
        self, goal: Goal, graph_with: Callable[[Collection[FloatLayer]], Graph], samples: Recording, progress: Progress
    ) -> None:
        self._goal, self._graph_with, self._samples, self._progress = goal, graph_with, samples, progress
        original = graph_with(())
        self._reference, self._baseline = engine_for(original), self._measure(original)
        self._trials = 0

    def run(self, layers: Sequence[FloatLayer]) -> tuple[frozenset[FloatLayer], Score]:
        """The layers to keep in int8: all of them, if the goal holds for none.

        The noisiest layers go to float until the goal is met, and then each comes back if it can.
        """
        score, everything = functools.cache(self._score), frozenset(layers)
        if score(everything).is_met:
            return everything, score(everything)
        ranked = self._noisiest_first(layers)
        count = bisect.bisect_left(range(len(ranked)), True, 1, key=lambda n: score(frozenset(ranked[n:])).is_met)
        kept = frozenset(ranked[count:])
        for layer in reversed(ranked[:count]):
            if score(kept | {layer}).is_met:
                kept |= {layer}
        self._progress("Meeting the goal", self._trials, self._trials)
        return kept or everything, score(kept or everything)

    def _noisiest_first(self, layers: Sequence[FloatLayer]) -> list[FloatLayer]:
        """By the effect on the outputs of quantizing a layer alone, or without data by the metric's."""
        feeds = self._samples.spread(_RANKING_SAMPLES)
        expected, quality = [run_with_fixed_noise(self._reference, feed) for feed in feeds], {}
        for layer in tracked(layers, len(layers), "Ranking layers", self._progress):
            graph = self._graph_with([layer])
            quality[layer] = _sqnr(graph, zip(feeds, expected, strict=True)) if feeds else self._measure(graph)
        return sorted(layers, key=quality.__getitem__)

    def _score(self, layers: frozenset[FloatLayer]) -> Score:
        goal, graph, is_met, sqnr, drop = self._goal, self._graph_with(layers), True, None, None
        if goal.min_sqnr is not None:
            sqnr = _sqnr(graph, ((feed, run_with_fixed_noise(self._reference, feed)) for feed in self._samples))
            is_met &= sqnr >= goal.min_sqnr
        if goal.max_drop is not None:
            drop = self._baseline - self._measure(graph)
            is_met &= drop <= goal.max_drop
        self._trials += 1
        self._progress("Meeting the goal", self._trials, None)
        return Score(bool(is_met), sqnr, drop)

    def _measure(self, graph: Graph) -> float:
        if self._goal.metric is None:
            return 0.0
        with rehearsal():
            score = self._goal.metric(InferenceSession(to_proto(graph)))
        if not isinstance(score, Real) or not math.isfinite(score):
            raise ValueError(f"metric must return a finite number, not {score!r}")
        return float(score)


def _sqnr(graph: Graph, cases: Iterable[tuple[Feed, list[Array]]]) -> float:
    """In decibels, of the worst output. Only float outputs count, if there are any."""
    engine, signal, noise = engine_for(graph), np.zeros(len(graph.outputs)), np.zeros(len(graph.outputs))
    for feed, references in cases:
        has_floats = any(is_float(reference.dtype) for reference in references)
        for index, (result, reference) in enumerate(zip(run_with_fixed_noise(engine, feed), references, strict=True)):
            if has_floats and not is_float(reference.dtype):
                continue
            if result.shape != reference.shape:
                return -math.inf
            finite = np.isfinite(reference)
            expected = reference[finite].astype(np.float64)
            signal[index] += np.square(expected).sum()
            noise[index] += np.square(result[finite] - expected).sum()
    ratio = min(
        (float(s / n) if np.isfinite(n) else 0 for s, n in zip(signal, noise, strict=True) if n), default=math.inf
    )
    return 10 * math.log10(ratio) if ratio else -math.inf
