"""Returns as few layers to float as an accuracy goal needs."""

from __future__ import annotations

import bisect
import functools
import math
import tempfile
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import NamedTuple, TypeAlias

from exact8.graph.seeds import rehearsal
from exact8.session import InferenceSession

from .layers import FloatLayer
from .result import tracked
from .trials import Trials
from .writing import write_model

Metric: TypeAlias = Callable[[InferenceSession], float]


class Score(NamedTuple):
    is_met: bool
    sqnr: float | None
    drop: float | None


@dataclass(frozen=True)
class Goal:
    min_sqnr: float | None
    metric: Metric | None
    max_drop: float | None

    @property
    def is_set(self) -> bool:
        return self.min_sqnr is not None or self.metric is not None

    def __post_init__(self) -> None:
        for name, value in (("min_sqnr", self.min_sqnr), ("max_drop", self.max_drop)):
            if value is not None and not (isinstance(value, Real) and math.isfinite(value)):
                raise ValueError(f"{name} must be a finite number, not {value!r}")
        if (self.metric is None) != (self.max_drop is None):
            raise ValueError("metric and max_drop must be given together")
        if self.metric is not None and not callable(self.metric):
            raise ValueError("metric must be a function that takes a session and returns a score")


class Search:
    def __init__(self, goal: Goal, trials: Trials) -> None:
        self._goal, self._trials, self._progress, self._count = goal, trials, trials.progress, 0
        self._baseline = self._measure(())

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
        self._progress("Meeting the goal", self._count, self._count)
        return kept or everything, score(kept or everything)

    def _noisiest_first(self, layers: Sequence[FloatLayer]) -> list[FloatLayer]:
        """By the effect on the outputs of quantizing a layer alone, or without data by the metric's."""
        cases, quality = self._trials.hardest_cases(layers), {}
        for layer in tracked(layers, len(layers), "Ranking layers", self._progress):
            quality[layer] = self._trials.sqnr([layer], cases) if cases else self._measure([layer])
        return sorted(layers, key=quality.__getitem__)

    def _score(self, layers: frozenset[FloatLayer]) -> Score:
        goal, is_met, sqnr, drop = self._goal, True, None, None
        if goal.min_sqnr is not None:
            sqnr = self._trials.quality(layers).sqnr
            is_met &= sqnr >= goal.min_sqnr
        if goal.max_drop is not None:
            drop = self._baseline - self._measure(layers)
            is_met &= drop <= goal.max_drop
        self._count += 1
        self._progress("Meeting the goal", self._count, None)
        return Score(bool(is_met), sqnr, drop)

    def _measure(self, layers: Collection[FloatLayer]) -> float:
        if self._goal.metric is None:
            return 0.0
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, rehearsal():
            write_model(self._trials.graph_with(layers), path := Path(folder, "trial.onnx"))  # It may pass 2 GiB.
            score = self._goal.metric(InferenceSession(path, threads=self._trials.threads))
        if not isinstance(score, Real) or not math.isfinite(score):
            raise ValueError(f"metric must return a finite number, not {score!r}")
        return float(score)
