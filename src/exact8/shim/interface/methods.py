"""The members of ONNX Runtime's session that follow from the few that load, describe and run a model."""

from __future__ import annotations

import abc
import functools
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from exact8.frontend.feeds import listed
from exact8.frontend.options import CPU_PROVIDER, Providers, RunOptions, SessionOptions, check_providers
from exact8.frontend.parsed import ModelMetadata
from exact8.frontend.source import ModelLike, Source
from exact8.graph.model import ModelError
from exact8.graph.ports import NodeArg
from exact8.numerics import Array

from . import background
from .binding import IOBinding
from .values import OrtValue, array_of

_KEYWORDS = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}


class OnnxRuntimeMethods:
    """The base of `InferenceSession`. It has no metaclass, so that a caller's subclass may bring its own."""

    _source: Source
    _model_path: str | None = None
    _enable_fallback = True

    @abc.abstractmethod
    def _compute_outputs(
        self, output_names: Iterable[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None
    ) -> list[Array]:
        """What `run` does. A subclass may override that with one that calls the methods here."""

    @abc.abstractmethod
    def get_inputs(self) -> list[NodeArg]: ...

    @abc.abstractmethod
    def get_outputs(self) -> list[NodeArg]: ...

    @abc.abstractmethod
    def get_overridable_initializers(self) -> list[NodeArg]: ...

    @abc.abstractmethod
    def get_modelmeta(self) -> ModelMetadata: ...

    @abc.abstractmethod
    def get_session_options(self) -> SessionOptions: ...

    def _note_arguments(self, model: ModelLike, keywords: Mapping[str, Any]) -> None:
        """ONNX Runtime takes any keyword, so one that is misspelt can only be warned of."""
        if unknown := [name for name in keywords if name not in _KEYWORDS]:
            warnings.warn(f"exact8 ignores the unknown keyword {listed(unknown)}", stacklevel=3)
        if isinstance(model, str | os.PathLike):
            self._model_path = os.fsdecode(model)
        if not keywords.get("enable_fallback", True):
            self._enable_fallback = False

    def run_with_ort_values(
        self,
        output_names: Iterable[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        feed = {name: array_of(value, f"input {name!r}") for name, value in _snapshot(input_dict_ort_values).items()}
        return [OrtValue(array) for array in self._compute_outputs(output_names, feed, run_options)]

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if not isinstance(iobinding, IOBinding):
            raise TypeError(
                f"iobinding must come from this session's io_binding(), not be a {type(iobinding).__name__}"
            )
        iobinding._run(self, lambda names, feed: self._compute_outputs(names, feed, run_options))

    def run_async(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        callback: background.Callback,
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread runs the model and calls `callback(outputs, user_data, error)`, where `error` is "" or says
        why the run failed. A missing input is raised here instead. The arrays must not change until the callback."""
        if not callable(callback):
            raise TypeError(f"callback must be callable, not a {type(callback).__name__}")
        feed, names = _snapshot(input_feed), [*output_names] if isinstance(output_names, list) else output_names
        # TensorFlow calls a node's first output both "name" and "name:0".
        if missing := [each.name for each in self._inputs_meta if not {each.name, f"{each.name}:0"} & feed.keys()]:
            raise ModelError(f"input_feed lacks {listed(missing)}")
        background.start(lambda: self._compute_outputs(names, feed, run_options), callback, user_data)

    def get_providers(self) -> list[str]:
        return [CPU_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU_PROVIDER: {}}

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[Mapping[Any, Any]] | None = None
    ) -> None:
        """The model stays on the CPU, with a warning if another provider is asked for."""
        check_providers(providers, provider_options)

    def disable_fallback(self) -> None:
        """With one provider there is none to fall back on, either way."""
        self._enable_fallback = False

    def enable_fallback(self) -> None:
        self._enable_fallback = True

    def end_profiling(self) -> str:
        """The name of the profile's file, which is empty because none is written. `explain` times each step."""
        return ""

    def get_profiling_start_time_ns(self) -> int:
        return 0

    # ONNX Runtime's private attributes, which libraries read and their subclasses may set.

    @functools.cached_property
    def _model_bytes(self) -> bytes | None:
        return None if self._model_path else bytes(self._source.data)

    @functools.cached_property
    def _providers(self) -> list[str]:
        return [CPU_PROVIDER]

    @functools.cached_property
    def _fallback_providers(self) -> list[str]:
        return [CPU_PROVIDER]

    @functools.cached_property
    def _provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU_PROVIDER: {}}

    @functools.cached_property
    def _sess_options(self) -> SessionOptions:
        return self.get_session_options()

    @functools.cached_property
    def _inputs_meta(self) -> list[NodeArg]:
        return self.get_inputs()

    @functools.cached_property
    def _outputs_meta(self) -> list[NodeArg]:
        return self.get_outputs()

    @functools.cached_property
    def _overridable_initializers(self) -> list[NodeArg]:
        return self.get_overridable_initializers()

    @functools.cached_property
    def _model_meta(self) -> ModelMetadata:
        return self.get_modelmeta()


def _snapshot(feed: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(feed, Mapping):
        raise TypeError(f"the inputs must be a mapping from their names, not a {type(feed).__name__}")
    return dict(feed)
