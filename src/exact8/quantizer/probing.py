"""Runs a graph for the values of its inner tensors."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from exact8.graph.model import Graph, Port
from exact8.graph.operators.observation import OBSERVE, observing
from exact8.numerics import Array

from .editing import Builder
from .loading import engine_for
from .noise import run_with_fixed_noise


class Probe:
    def __init__(self, graph: Graph, names: Collection[str], threads: int) -> None:
        at_top = _defined_in(graph)
        self._names, self._outer = list(names), [name for name in names if name in at_top]
        outputs = [Port(name, None, None) for name in self._outer]
        if inner := set(names) - at_top:  # Branches and loops run only for the sake of an output.
            graph, outputs = (
                _observed(graph, inner),
                outputs + [port for port in graph.outputs if port.name not in names],
            )
        self._engine = engine_for(replace(graph, outputs=outputs), threads)

    def __call__(self, feed: Mapping[str, Array]) -> dict[str, list[Array]]:
        """Each tensor has a value for each time that it was computed: none in a branch that was not taken."""
        with observing() as seen:
            results = run_with_fixed_noise(self._engine, feed)
        seen.update((name, [value]) for name, value in zip(self._outer, results, strict=False))
        return {name: seen[name] for name in self._names}


def _defined_in(graph: Graph) -> set[str]:
    return {port.name for port in graph.inputs} | {name for node in graph.nodes for name in node.outputs}


def _observed(graph: Graph, names: set[str]) -> Graph:
    """Readers take these tensors from an Observe node, which nothing would run otherwise."""
    builder = Builder(graph)

    def fill(graph: Graph) -> None:
        own = dict[str, str]()
        for node in graph.nodes:
            for name in node.inputs:
                if name in names and name not in own:
                    own[name] = builder.add(OBSERVE, name, name, label=name)
            builder.nodes.append(node.reading([own.get(name, name) for name in node.inputs]))

    return builder.rebuilt(fill)
