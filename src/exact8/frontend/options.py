"""ONNX Runtime's options and providers, so that code written for it runs unchanged."""

from __future__ import annotations

import contextlib
import enum
import operator
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypeAlias

from exact8.pickling import public

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[Any, Any]]]

CPU_PROVIDER = "CPUExecutionProvider"
DATA_FOLDER_KEY = "session.model_external_initializers_file_folder_path"


@public
class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


@public
class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@public
class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@public
@dataclass(slots=True, kw_only=True)
class SessionOptions:
    """`intra_op_num_threads` is honoured (0 or less is the default count), and so are free-dimension overrides and
    the entry for the folder of external data. The rest tune ONNX Runtime, and are accepted without effect."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _sizes_by_name: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _sizes_by_denotation: dict[str, int] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        _add_entry(self, key, value)

    def get_session_config_entry(self, key: str) -> str:
        return _get_entry(self, key)

    def add_free_dimension_override_by_name(self, name: str, size: int, /) -> None:
        """Fixes the inputs' axes of that name. As in ONNX Runtime, the first size given for a name holds."""
        size = _checked_override(name, size)
        self._sizes_by_name.setdefault(name, size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int, /) -> None:
        """Fixes the inputs' axes that the file marks with a denotation such as "DATA_BATCH", in any case."""
        size = _checked_override(denotation, size)
        self._sizes_by_denotation.setdefault(denotation.lower(), size)


@public
@dataclass(slots=True, kw_only=True)
class RunOptions:
    """`terminate`, set from any thread, stops the runs that have these options. The rest have no effect."""

    terminate: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        _add_entry(self, key, value)

    def get_run_config_entry(self, key: str) -> str:
        return _get_entry(self, key)


def _add_entry(options: SessionOptions | RunOptions, key: str, value: str) -> None:
    if not isinstance(key, str) or not isinstance(value, str):
        raise TypeError("the key and value of a configuration entry must be strings")
    options._entries[key] = value


def _get_entry(options: SessionOptions | RunOptions, key: str) -> str:
    if key not in options._entries:
        raise RuntimeError(f"{type(options).__name__} has no configuration entry {key!r}")
    return options._entries[key]


def _checked_override(label: str, size: int) -> int:
    if not isinstance(label, str) or not hasattr(size, "__index__"):
        raise TypeError("a free-dimension override takes a string and an integer")
    if not label or size < 0:
        raise ValueError(f"a free-dimension override needs a name and a size of 0 or more, not {label!r} and {size}")
    return operator.index(size)


@public
def get_available_providers() -> list[str]:
    return [CPU_PROVIDER]


@public
def get_device() -> str:
    return "CPU"


def copied_options(given: Any) -> SessionOptions:
    """From ours or ONNX Runtime's, which cannot be pickled."""
    options = SessionOptions()
    if given is None:
        return options
    if not hasattr(given, "intra_op_num_threads"):
        raise TypeError(f"sess_options must be a SessionOptions, not {type(given).__name__}")
    for each in fields(options):
        if each.init and hasattr(given, each.name):
            value = getattr(given, each.name)
            setattr(
                options, each.name, type(each.default)(int(value)) if isinstance(each.default, enum.Enum) else value
            )
    if isinstance(given, SessionOptions):
        options._entries.update(given._entries)
        options._sizes_by_name.update(given._sizes_by_name)
        options._sizes_by_denotation.update(given._sizes_by_denotation)
    elif folder := data_folder(given):
        options.add_session_config_entry(DATA_FOLDER_KEY, folder)
    if options.enable_profiling:
        warnings.warn("exact8 ignores enable_profiling: call session.explain(input_feed)", stacklevel=3)
    if options.optimized_model_filepath:
        warnings.warn("exact8 ignores optimized_model_filepath and writes no file", stacklevel=3)
    return options


def thread_count(options: SessionOptions) -> int | None:
    """None for the default."""
    count = options.intra_op_num_threads
    return None if not count or (hasattr(count, "__index__") and count < 0) else count


def data_folder(options: SessionOptions) -> str | None:
    with contextlib.suppress(RuntimeError, AttributeError):
        return options.get_session_config_entry(DATA_FOLDER_KEY)
    return None


def check_providers(providers: Providers | None, provider_options: Sequence[Mapping[Any, Any]] | None) -> None:
    """Warns of each one but the CPU's, on which the model runs whatever was asked for."""
    entries = [providers] if isinstance(providers, str) else list(providers or ())
    if entries and provider_options and len(provider_options) != len(entries):
        raise ValueError("providers and provider_options must have the same length")
    for entry in entries:
        name = entry[0] if isinstance(entry, tuple) and len(entry) == 2 else entry
        if not isinstance(name, str):
            raise ValueError("each of providers must be a name, or a tuple of a name and its options")
        if name != CPU_PROVIDER:
            message = f"Specified provider {name!r} is not in available provider names. Using {CPU_PROVIDER!r}."
            warnings.warn(message, stacklevel=3)
