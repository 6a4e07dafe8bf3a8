"""Runs the graph that a `Scope` has built."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from exact8.graph.model import Graph, ModelError, Port, quoted
from exact8.graph.ports import NodeArg, described
from exact8.graph.running.engine import Engine, StepReport
from exact8.numerics import Array
from exact8.runtime import resolve_threads

from .arrays import tensor_array

_SHORT = reprlib.Repr()
_SHORT.maxlist, _SHORT.maxstring = 20, 120


class Session:
    """Made by `Scope.compile`, with constant weights packed once. Many threads may call it at once.

    A tensor is given by its name or by its `Output`. A pickle holds the graph, which is compiled again on loading.
    """

    def __init__(self, graph: Graph, shown: int, threads: int | None) -> None:
        self._graph, self._outputs, self._threads = graph, graph.outputs[:shown], threads
        self._inputs = {port.name: port for port in graph.inputs}
        self._positions = {port.name: position for position, port in enumerate(self._outputs)}
        self._engine = Engine(graph, resolve_threads(threads))

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, (self._graph, len(self._outputs), self._threads)

    def run(self, output_names: Iterable[Any] | None, input_feed: Mapping[Any, Any]) -> list[Array]:
        """The named outputs as new arrays, or all of them if none is named."""
        if isinstance(output_names, str | Mapping) or not isinstance(output_names, Iterable | None):
            raise TypeError(f"output_names must be a list or None, not a {type(output_names).__name__}")
        names = [] if output_names is None else [_name_of("output_names", each) for each in output_names]
        if unknown := [name for name in names if name not in self._positions]:
            raise ModelError(
                f"unknown output {_SHORT.repr(unknown)}; the outputs are {_SHORT.repr([*self._positions])}"
            )
        outputs = self._engine.run(self._feeds(input_feed))
        return [outputs[self._positions[name]] for name in names] or outputs[: len(self._outputs)]

    def explain(self, input_feed: Mapping[Any, Any]) -> list[StepReport]:
        """Runs the graph and reports each step: the nodes that it fused, its kernel, its kind and its time."""
        return self._engine.explain(self._feeds(input_feed))

    def get_inputs(self) -> list[NodeArg]:
        return described(self._graph.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return described(self._outputs)

    def _feeds(self, feed: Mapping[Any, Any]) -> dict[str, Array]:
        if not isinstance(feed, Mapping):
            raise TypeError(f"input_feed must map inputs to arrays, not be a {type(feed).__name__}")
        values = {}
        for key, value in feed.items():
            if (name := _name_of("input_feed", key)) in values:
                raise ModelError(f"input {quoted(name)} is given twice")
            values[name] = value
        if values.keys() != self._inputs.keys():
            raise ModelError(
                f"input_feed has {_SHORT.repr([*values])}, but the inputs are {_SHORT.repr([*self._inputs])}"
            )
        return {name: _fed(port, values[name]) for name, port in self._inputs.items()}


def _name_of(argument: str, tensor: object) -> str:
    name = getattr(tensor, "name", tensor)
    if not isinstance(name, str):
        raise TypeError(f"{argument} must give each tensor by its name or its Output, not {_SHORT.repr(tensor)}")
    return name


def _fed(port: Port, value: Any) -> Array:
    label, declared = f"input {quoted(port.name)}", port.shape or ()
    array = tensor_array(label, value)
    if array.dtype != port.dtype:
        raise TypeError(f"{label} must be {port.dtype}, not {array.dtype}")
    if array.ndim != len(declared) or any(n not in (None, size) for n, size in zip(declared, array.shape, strict=True)):
        raise ModelError(f"{label} must have shape {list(declared)}, not {list(array.shape)}")
    return array
