"""Runs the graph that a `Scope` has built."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from exact8.frontend.feeds import checked_array
from exact8.frontend.loaded import LoadedModel
from exact8.frontend.parsed import ParsedModel
from exact8.graph.model import Graph, ModelError, Node, Port, quoted
from exact8.graph.ports import NodeArg, described
from exact8.graph.running.explain import StepReport
from exact8.layers import checks
from exact8.numerics import Array
from exact8.pickling import State, opened, public, versioned
from exact8.runtime import resolve_threads

from .arrays import tensor_array


class Session:
    """Made by `Scope.compile`, with constant weights packed once. Many threads may call it at once.

    A tensor is given by its name or by its `Output`. A pickle holds the graph, which is compiled again on loading.
    """

    def __init__(self, graph: Graph, shown: int, threads: int | None) -> None:
        """The pickles of release 0.1.0 call this, so its parameters must stay."""
        self._graph, self._shown, self._threads = graph, shown, threads
        ports = {port.name: port for port in graph.inputs}
        self._loaded = LoadedModel(
            ParsedModel(graph), ports, resolve_threads(threads), port_name=_name_of, convert=_fed, shown=shown
        )

    def __getstate__(self) -> State:
        graph = self._graph
        return versioned({
            "nodes": [(node.op, node.name, node.inputs, node.outputs, node.attributes) for node in graph.nodes],
            "constants": graph.constants,
            "inputs": [(port.name, port.dtype, port.shape) for port in graph.inputs],
            "outputs": [(port.name, port.dtype, port.shape) for port in graph.outputs],
            "shown": self._shown,
            "threads": self._threads,
        })  # fmt: skip

    def __setstate__(self, state: State) -> None:
        _, saved = opened(state)
        inputs, outputs = ([Port(*port) for port in saved[side]] for side in ("inputs", "outputs"))
        graph = Graph([Node(*node) for node in saved["nodes"]], saved["constants"], inputs, outputs)
        Session.__init__(self, graph, saved["shown"], saved["threads"])

    def run(self, output_names: Iterable[Any] | None, input_feed: Mapping[Any, Any]) -> list[Array]:
        """The named outputs as new arrays, or all of them if none is named. Control inputs run in any case."""
        return self._loaded.run(output_names, input_feed)

    def explain(self, input_feed: Mapping[Any, Any]) -> list[StepReport]:
        """Runs the graph and reports each step: the nodes that it fused, its kernel, its kind and its time."""
        return self._loaded.explain(input_feed)

    def get_inputs(self) -> list[NodeArg]:
        return described(self._graph.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return described(self._graph.outputs[: self._shown])


public(Session, "exact8.tf")


def _name_of(argument: str, tensor: object) -> str:
    name = getattr(tensor, "name", tensor)
    if not isinstance(name, str):
        raise TypeError(f"{argument} must give each tensor by its name or its Output, not {reprlib.repr(tensor)}")
    return name


def _fed(value: Any, port: Port) -> Array:
    """Takes numbers as the operators do, and like them raises a TypeError for the wrong dtype."""
    label = f"input {quoted(port.name)}"
    try:
        array = tensor_array(label, value)
    except ValueError as error:
        raise ModelError(str(error)) from None
    except TypeError:  # It lists every type that a tensor may have, where this input has one.
        array = checks.as_array(label, value)
    if array.dtype != port.dtype:
        raise TypeError(f"{label} must be {port.dtype}, not {array.dtype}")
    return checked_array(array, port)
