"""Holds a model's random numbers still, so that its versions differ only by their quantization."""

from __future__ import annotations

from collections.abc import Mapping

from exact8.graph.running.engine import Engine
from exact8.graph.seeds import rehearsal
from exact8.numerics import Array


def run_with_fixed_noise(engine: Engine, feed: Mapping[str, Array]) -> list[Array]:
    """Graphs that have the same random nodes in the same order get the same numbers."""
    with rehearsal():
        return engine.run(feed)
