"""The part of every session that is rebuilt, not pickled: it takes names and feeds, and runs an engine."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from exact8.graph.allocation import reports_failed_allocations
from exact8.graph.model import Graph, ModelError, ModelStoppedError, ModelTypeError, Port, quoted
from exact8.graph.running.engine import Engine
from exact8.graph.running.explain import StepReport
from exact8.numerics import Array
from exact8.runtime import RunStoppedError, StopFlag, stoppable

from .feeds import Conversion, checked_array, checked_feeds, listed
from .parsed import ParsedModel

MAX_OVERRIDE_ENGINES = 4
"""Each set of initializers that a caller overrides needs its own engine, with its own packed weights."""


class LoadedModel:
    @reports_failed_allocations
    def __init__(
        self,
        model: ParsedModel,
        ports: Mapping[str, Port],
        threads: int,
        *,
        port_name: Callable[[str, Any], str] | None = None,
        convert: Conversion = checked_array,
        shown: int | None = None,
        after_packing: Callable[[], None] | None = None,
    ) -> None:
        """`ports` has what may be fed: the graph's inputs, and any constants that a caller may override.

        `port_name(argument, key)` is for a format in which callers can name a tensor in several ways.
        Outputs past the first `shown` are hidden: each run computes them, for their checks, and none returns them.
        """
        self.model, graph = model, model.graph
        self._ports, self._port_name, self._convert = ports, port_name, convert
        self._shown = len(graph.outputs) if shown is None else shown
        self._positions = {port.name: position for position, port in enumerate(graph.outputs[:shown])}
        self._hidden = tuple(range(self._shown, len(graph.outputs)))
        build = functools.partial(_engine, graph, ports, threads, after_packing)
        self.engine = build(frozenset())
        self._overriding_engine = functools.lru_cache(MAX_OVERRIDE_ENGINES)(build)

    @reports_failed_allocations
    def run(
        self, output_names: Iterable[Any] | None, input_feed: Mapping[Any, Any], stop: StopFlag | None = None
    ) -> list[Array]:
        if stop is not None:
            if not hasattr(stop, "terminate"):
                raise TypeError(f"run_options must be a RunOptions or None, not {type(stop).__name__}")
            try:
                return stoppable(stop, functools.partial(self.run, output_names, input_feed))
            except RunStoppedError as error:
                raise ModelStoppedError(str(error)) from None
        positions = () if output_names is None else self._output_positions(output_names)
        engine, feeds = self._prepare(input_feed)
        outputs = engine.run(feeds, positions + self._hidden if positions else None)
        return outputs[: len(positions) or self._shown] if self._hidden else outputs

    @reports_failed_allocations
    def explain(self, input_feed: Mapping[Any, Any]) -> list[StepReport]:
        engine, feeds = self._prepare(input_feed)
        return engine.explain(feeds)

    def _output_positions(self, keys: Iterable[Any]) -> tuple[int, ...]:
        if not isinstance(keys, list) and (isinstance(keys, str | Mapping) or not isinstance(keys, Iterable)):
            raise TypeError(f"output_names must be a list of names or None, not a {type(keys).__name__}")
        names = [self._port_name("output_names", key) for key in keys] if self._port_name else [*keys]
        if unknown := [name for name in names if name not in self._positions]:
            raise ModelError(f"unknown output {listed(unknown)}; the model's outputs are {listed(self._positions)}")
        return tuple([self._positions[name] for name in names])

    def _prepare(self, input_feed: Mapping[Any, Any]) -> tuple[Engine, dict[str, Array]]:
        graph = self.model.graph
        try:
            if self._port_name and isinstance(input_feed, Mapping):
                input_feed = _by_port_name(input_feed, self._port_name)
            feeds = checked_feeds(input_feed, graph, self._ports, self._convert)
        except TypeError as error:
            raise ModelTypeError(str(error)) from None
        if len(feeds) == len(graph.inputs):
            return self.engine, feeds
        return self._overriding_engine(frozenset(name for name in feeds if name in graph.constants)), feeds


def _by_port_name(input_feed: Mapping[Any, Any], port_name: Callable[[str, Any], str]) -> dict[str, Any]:
    feeds = {}
    for key, value in input_feed.items():
        if (name := port_name("input_feed", key)) in feeds:
            raise ModelError(f"input {quoted(name)} is given twice")
        feeds[name] = value
    return feeds


def _engine(
    graph: Graph, ports: Mapping[str, Port], threads: int, after_packing: Callable[[], None] | None,
    overridden: frozenset[str],
) -> Engine:  # fmt: skip
    constants = {name: array for name, array in graph.constants.items() if name not in overridden}
    inputs = [port for name, port in ports.items() if name not in constants]
    return Engine(replace(graph, constants=constants, inputs=inputs), threads, after_packing)
