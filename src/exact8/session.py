"""A loaded model, with the interface of ONNX Runtime's `InferenceSession`."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from exact8.frontend.collection import collection_paused
from exact8.frontend.feeds import feedable
from exact8.frontend.loaded import LoadedModel
from exact8.frontend.options import (
    Providers,
    RunOptions,
    SessionOptions,
    check_providers,
    copied_options,
    data_folder,
    thread_count,
)
from exact8.frontend.parsed import ModelMetadata, ParsedModel
from exact8.frontend.source import ModelLike, Source, open_source
from exact8.graph.allocation import reports_failed_allocations
from exact8.graph.model import ModelError
from exact8.graph.ports import NodeArg, described
from exact8.graph.running.explain import StepReport
from exact8.numerics import Array
from exact8.onnx.reader import read_model
from exact8.pickling import State, Unversioned, opened, public, versioned
from exact8.runtime import resolve_threads
from exact8.shim.interface.dimensions import with_fixed_dimensions
from exact8.shim.interface.methods import OnnxRuntimeMethods
from exact8.shim.interface.values import checked_feed

_OWN_ATTRIBUTES = ("_options", "_threads", "_source", "_ends", "_loaded")


@public
class InferenceSession(OnnxRuntimeMethods):
    """Runs an ONNX model, a TFLite model or a frozen TensorFlow GraphDef, given as a path, bytes or an ONNX ModelProto.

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
        **kwargs: Any,
    ) -> None:
        if not isinstance(memory_map, bool):
            raise TypeError(f"memory_map must be True or False, not {type(memory_map).__name__}")
        self._options = copied_options(sess_options)
        check_providers(providers, provider_options)
        self._note_arguments(path_or_bytes, kwargs)
        self._threads = threads if threads is not None else thread_count(self._options)
        count = resolve_threads(self._threads)
        self._source = open_source(path_or_bytes, data_folder(self._options), memory_map=memory_map)
        self._ends = _names("inputs", inputs), _names("outputs", outputs)
        self._loaded = _load(self._source, self._ends, self._options, count)

    def __copy__(self) -> Self:
        """It shares the model's bytes, mapped or not."""
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        other._loaded = _load(self._source, self._ends, self._options, resolve_threads(self._threads))
        return other

    def __getstate__(self) -> State:
        (data, external), (inputs, outputs) = self._source.files(), self._ends
        return versioned({
            "label": self._source.label, "model": data, "external": external, "inputs": inputs, "outputs": outputs,
            "options": self._options, "threads": self._threads, "attributes": _added_attributes(vars(self)),
        })  # fmt: skip

    def __setstate__(self, state: State | Unversioned) -> None:
        """The kernels, and the default thread count, are those of the machine that unpickles."""
        version, saved = opened(state)
        saved = saved if version else _from_unversioned(saved)
        vars(self).update(saved["attributes"])
        self._options, self._threads = saved["options"], saved["threads"]
        self._source = Source.from_files(saved["label"], saved["model"], saved["external"])
        self._ends = saved["inputs"], saved["outputs"]
        self._loaded = _load(self._source, self._ends, self._options, resolve_threads(self._threads))

    def run(
        self, output_names: Iterable[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Array]:
        """The named outputs as new arrays, or all of them if none is named. Only what they need is computed."""
        return self._compute_outputs(output_names, input_feed, run_options)

    def _compute_outputs(
        self, output_names: Iterable[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None
    ) -> list[Array]:
        return self._loaded.run(output_names, input_feed, run_options)

    def explain(self, input_feed: Mapping[str, Any]) -> list[StepReport]:
        """Runs the model and reports each step: the nodes that it fused, its kernel, its kind and its time."""
        return self._loaded.explain(input_feed)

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


def _added_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """By a subclass or by the caller."""
    return {name: value for name, value in attributes.items() if name not in _OWN_ATTRIBUTES}


def _from_unversioned(old: dict[str, Any]) -> dict[str, Any]:
    source, (inputs, outputs) = vars(old["_source"]), old["_ends"]
    return {
        "label": source["label"], "model": source["data"], "external": source["_by_location"],
        "inputs": inputs, "outputs": outputs, "options": old["_options"], "threads": old["_threads"],
        "attributes": _added_attributes(old),
    }  # fmt: skip


@reports_failed_allocations
@collection_paused()
def _load(
    source: Source, ends: tuple[Sequence[str], Sequence[str]], options: SessionOptions, threads: int
) -> LoadedModel:
    model = read_source(source, *ends)
    port_name = _graphdef_port_name if source.is_graphdef else None
    try:
        model = with_fixed_dimensions(model, source, options)
        ports = feedable([*model.graph.inputs, *model.overridable])
        loaded = LoadedModel(
            model, ports, threads, port_name=port_name, convert=checked_feed, after_packing=source.release_pages
        )
        # A GraphDef may hold nodes that nobody asks for, and a feed may replace an initializer that does not fit.
        if loaded.engine.certain_fault and not (source.is_graphdef or model.overridable):
            raise loaded.engine.certain_fault
        return loaded
    except ModelError as error:
        raise ModelError(f"{source.label}: {error}") from error


def _graphdef_port_name(_argument: str, name: str) -> str:
    """TensorFlow calls a node's first output both "name" and "name:0"."""
    return name.removesuffix(":0") if isinstance(name, str) else name


def _names(argument: str, names: Iterable[str] | None) -> tuple[str, ...]:
    if names is None:
        return ()
    if isinstance(names, Iterable) and not isinstance(names, str):
        found = tuple(names)
        if all(isinstance(name, str) for name in found):
            return found
    raise TypeError(f"{argument} must be a list of names or None")


def read_source(source: Source, inputs: Sequence[str], outputs: Sequence[str]) -> ParsedModel:
    """With the reader for its format."""
    if not source.is_graphdef:
        model = _read_tflite(source) if source.is_tflite else read_model(source)
        if inputs or outputs:
            raise ModelError(f"{source.label}: inputs and outputs can be named only for a TensorFlow GraphDef")
        return model

    from exact8.tf.graphdef import read_graphdef  # An ONNX model need not wait for this.

    try:
        graph, overridable = read_graphdef(bytes(source.data), source.is_text_graphdef, inputs, outputs)
    except ModelError as error:
        raise ModelError(f"{source.label}: {error}") from None
    return ParsedModel(graph, overridable, ModelMetadata(producer_name="tensorflow"))


def _read_tflite(source: Source) -> ParsedModel:
    from exact8.tflite.reader import read_tflite  # An ONNX model need not wait for this.

    return read_tflite(source)
