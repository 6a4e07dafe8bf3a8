"""A loaded model, with the interface of ONNX Runtime's `InferenceSession`."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from exact8.graph.model import Graph, ModelError, Port, quoted
from exact8.graph.ports import NodeArg as NodeArg
from exact8.graph.ports import described
from exact8.graph.running.engine import Engine, StepReport
from exact8.numerics import Array
from exact8.onnx.feeds import checked_feeds, feedable, listed
from exact8.onnx.options import (
    CPU_PROVIDER,
    Providers,
    RunOptions,
    SessionOptions,
    check_providers,
    copied_options,
    data_folder,
)
from exact8.onnx.reader import Model, ModelMetadata, read_model
from exact8.onnx.source import ModelLike, Source, open_source
from exact8.runtime import resolve_threads

MAX_OVERRIDE_ENGINES = 4
"""Each set of initializers that a caller overrides needs its own engine, with its own packed weights."""


class InferenceSession:
    """Runs an ONNX model or a frozen TensorFlow GraphDef, given as a path, bytes or an ONNX ModelProto.

    In a GraphDef, `inputs` names tensors to feed besides the placeholders, and `outputs` those to compute, by
    default the ones that no node reads.

    The thread count is `threads`, else `sess_options.intra_op_num_threads`, else `EXACT8_THREADS`, else the CPUs
    that this process may use. Many threads may call a session at once. Its pickle holds the whole model.

    With `memory_map`, the model's files are mapped rather than copied, which saves up to their size in memory. They
    must then not be written to while the session lives: the system ends a process whose mapped file has shrunk.
    """

    def __init__(
        self,
        path_or_bytes: ModelLike,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        *,
        threads: int | None = None,
        inputs: Iterable[str] | None = None,
        outputs: Iterable[str] | None = None,
        memory_map: bool = False,
    ) -> None:
        if not isinstance(memory_map, bool):
            raise TypeError(f"memory_map must be True or False, not {type(memory_map).__name__}")
        self._options = copied_options(sess_options)
        check_providers(providers, provider_options)
        self._threads = threads if threads is not None else self._options.intra_op_num_threads or None
        count = resolve_threads(self._threads)
        self._source = open_source(path_or_bytes, data_folder(self._options), memory_map=memory_map)
        self._ends = _names("inputs", inputs), _names("outputs", outputs)
        self._loaded = _LoadedModel(self._source, count, *self._ends)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_loaded"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The kernels, and the default thread count, are those of the machine that unpickles."""
        vars(self).update(state)
        self._loaded = _LoadedModel(self._source, resolve_threads(self._threads), *self._ends)

    def run(
        self, output_names: Iterable[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Array]:
        """The named outputs as new arrays, or all of them if none is named."""
        if run_options is not None and run_options.terminate:
            raise RuntimeError("the run was not started, because run_options.terminate is set")
        positions = self._loaded.output_positions(output_names)
        engine, feeds = self._loaded.prepare(input_feed)
        outputs = engine.run(feeds)
        return [outputs[position] for position in positions] if positions else outputs

    def explain(self, input_feed: Mapping[str, Any]) -> list[StepReport]:
        """Runs the model and reports each step: the nodes that it fused, its kernel, its kind and its time."""
        engine, feeds = self._loaded.prepare(input_feed)
        return engine.explain(feeds)

    def get_inputs(self) -> list[NodeArg]:
        return described(self._loaded.model.graph.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return described(self._loaded.model.graph.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Inputs that have a default. The first run that feeds a new set of them prepares the model again."""
        return described(self._loaded.model.overridable)

    def get_modelmeta(self) -> ModelMetadata:
        return copy.deepcopy(self._loaded.model.metadata)

    def get_session_options(self) -> SessionOptions:
        return copy.deepcopy(self._options)

    def get_providers(self) -> list[str]:
        return [CPU_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU_PROVIDER: {}}

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[Mapping[Any, Any]] | None = None
    ) -> None:
        """The model stays on the CPU, with a warning if another provider is asked for."""
        check_providers(providers, provider_options)


class _LoadedModel:
    """The part of a session that is rebuilt, not pickled."""

    def __init__(self, source: Source, threads: int, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self._is_graphdef = source.is_graphdef
        self.model = read_source(source, inputs, outputs)
        graph = self.model.graph
        self._ports = feedable([*graph.inputs, *self.model.overridable])
        self._positions = {port.name: position for position, port in enumerate(graph.outputs)}
        build = functools.partial(_engine, graph, self._ports, threads, source)
        try:
            self.engine = build(frozenset())
        except ModelError as error:
            raise ModelError(f"{source.label}: {error}") from error
        self._overriding_engine = functools.lru_cache(MAX_OVERRIDE_ENGINES)(build)

    def output_positions(self, names: Iterable[str] | None) -> list[int]:
        if names is None:
            return []
        if isinstance(names, str | Mapping):
            raise TypeError(f"output_names must be a list of names or None, not a {type(names).__name__}")
        names = list(map(self._port_name, names))
        if unknown := [name for name in names if name not in self._positions]:
            raise ModelError(f"unknown output {listed(unknown)}; the model's outputs are {listed(self._positions)}")
        return [self._positions[name] for name in names]

    def prepare(self, input_feed: Mapping[str, Any]) -> tuple[Engine, dict[str, Array]]:
        graph = self.model.graph
        if self._is_graphdef and isinstance(input_feed, Mapping):
            input_feed = self._by_port_name(input_feed)
        feeds = checked_feeds(input_feed, graph, self._ports)
        if len(feeds) == len(graph.inputs):
            return self.engine, feeds
        return self._overriding_engine(frozenset(name for name in feeds if name in graph.constants)), feeds

    def _port_name(self, name: str) -> str:
        """TensorFlow calls a node's first output both "name" and "name:0"."""
        return name.removesuffix(":0") if self._is_graphdef and isinstance(name, str) else name

    def _by_port_name(self, input_feed: Mapping[str, Any]) -> dict[str, Any]:
        feeds = {}
        for name, value in input_feed.items():
            if (port := self._port_name(name)) in feeds:
                raise ModelError(f"input {quoted(port)} is given twice")
            feeds[port] = value
        return feeds


def _names(argument: str, names: Iterable[str] | None) -> tuple[str, ...]:
    if names is None:
        return ()
    if isinstance(names, Iterable) and not isinstance(names, str):
        found = tuple(names)
        if all(isinstance(name, str) for name in found):
            return found
    raise TypeError(f"{argument} must be a list of names or None")


def read_source(source: Source, inputs: Sequence[str], outputs: Sequence[str]) -> Model:
    """With the reader for its format."""
    if not source.is_graphdef:
        model = read_model(source)
        if inputs or outputs:
            raise ModelError(f"{source.label}: inputs and outputs can be named only for a TensorFlow GraphDef")
        return model

    from exact8.tf.graphdef import read_graphdef  # An ONNX model need not wait for this.

    try:
        graph, overridable = read_graphdef(bytes(source.data), source.is_text_graphdef, inputs, outputs)
    except ModelError as error:
        raise ModelError(f"{source.label}: {error}") from None
    return Model(graph, overridable, ModelMetadata("tensorflow", "", "", "", "", 0, {}))


def _engine(
    graph: Graph, ports: Mapping[str, Port], threads: int, source: Source, overridden: frozenset[str]
) -> Engine:
    constants = {name: array for name, array in graph.constants.items() if name not in overridden}
    inputs = [port for name, port in ports.items() if name not in constants]
    return Engine(replace(graph, constants=constants, inputs=inputs), threads, source.release_pages)
