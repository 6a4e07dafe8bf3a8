"""Runs versions of the model, each with some layers in int8, against the float one."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import NamedTuple

from exact8.graph.model import Graph, ModelError, Port
from exact8.graph.running.engine import Engine
from exact8.numerics import Array, is_float
from exact8.progress import Progress

from .data.samples import Feed
from .fidelity import GroupedNoise
from .layers import FloatLayer
from .loading import engine_for
from .noise import run_with_fixed_noise
from .padding import without_padding
from .recording import Recording
from .result import tracked

_MOST_CASES, _MOST_CASE_BYTES = 8, 4 << 20


class Case(NamedTuple):
    feed: Feed
    expected: list[Array]


class Quality(NamedTuple):
    sqnr: float
    """Of the worst group of channels in any output. Only float outputs count, if there are any."""
    output: str
    largest_errors: list[float]
    """In that output, for each feed."""


class Trials:
    """`graph_with` makes the graph that has the given layers in int8. `judged` are the tensors to compare."""

    def __init__(
        self, graph_with: Callable[[Collection[FloatLayer]], Graph], judged: list[str], samples: Recording,
        threads: int, progress: Progress,
    ) -> None:  # fmt: skip
        self.graph_with, self.threads, self.progress, self._samples = graph_with, threads, progress, samples
        self._ports = [Port(name, None, None) for name in judged]
        self._reference = self._engine(())
        self._qualities: dict[frozenset[FloatLayer], Quality] = {}

    def _engine(self, layers: Collection[FloatLayer]) -> Engine:
        return engine_for(replace(self.graph_with(layers), outputs=self._ports), self.threads)

    def quality(self, layers: Collection[FloatLayer], stage: str | None = None) -> Quality:
        """On all samples."""
        if (key := frozenset(layers)) not in self._qualities:
            feeds = tracked(self._samples, len(self._samples), stage, self.progress) if stage else self._samples
            self._qualities[key] = self._measure(key, map(self._case, feeds))
        return self._qualities[key]

    def hardest_cases(self, layers: Collection[FloatLayer]) -> list[Case]:
        """A few samples on which these layers do most harm, for trials that must be quick."""
        if not len(self._samples):
            return []
        errors = self.quality(layers).largest_errors
        hardest = set(sorted(range(len(errors)), key=lambda index: -errors[index])[:_MOST_CASES])
        found = {index: feed for index, feed in enumerate(self._samples) if index in hardest}
        cases, size = list[Case](), 0
        for index in sorted(found, key=lambda index: -errors[index]):
            size += sum(array.nbytes for array in found[index].values())
            if not cases or size <= _MOST_CASE_BYTES:
                cases.append(self._case(found[index]))
        return cases

    def sqnr(self, layers: Collection[FloatLayer], cases: Iterable[Case]) -> float:
        return self._measure(layers, cases).sqnr

    def _case(self, feed: Feed) -> Case:
        return Case(feed, run_with_fixed_noise(self._reference, feed))

    def _measure(self, layers: Collection[FloatLayer], cases: Iterable[Case]) -> Quality:
        engine, noises = self._engine(layers), [GroupedNoise() for _ in self._ports]
        errors = [list[float]() for _ in self._ports]
        for feed, expected in cases:
            try:
                results = run_with_fixed_noise(engine, feed)
            except ModelError:  # An index or a size that it computes has gone wrong.
                return Quality(-math.inf, self._ports[0].name, [0.0] * len(errors[0]) + [math.inf])
            has_floats = any(is_float(each.dtype) for each in expected)
            for noise, largest, reference, result in zip(noises, errors, expected, results, strict=True):
                noise.largest = 0.0 if reference.shape == result.shape else math.inf
                if is_float(reference.dtype) or not has_floats:
                    noise.add(without_padding(reference, feed), without_padding(result, feed))
                largest.append(noise.largest)
        return min(
            Quality(noise.least_sqnr(), port.name, largest)
            for noise, port, largest in zip(noises, self._ports, errors, strict=True)
        )
