"""The names in each module of the stand-in for `onnxruntime`."""

from __future__ import annotations

import importlib
from typing import Any, TypeAlias

from exact8.frontend import options
from exact8.frontend.parsed import ModelMetadata
from exact8.graph.model import ModelError, quoted
from exact8.graph.operators.dtypes import DTYPES
from exact8.graph.ports import NodeArg, type_name
from exact8.graph.seeds import set_seed
from exact8.numerics import DType
from exact8.session import InferenceSession
from exact8.shim.interface import settings
from exact8.shim.interface.binding import IOBinding
from exact8.shim.interface.values import OrtValue

Contents: TypeAlias = dict[str, dict[str, Any]]
"""By module and name."""

PACKAGE = "onnxruntime"
CAPI = f"{PACKAGE}.capi"

_CLASSES = (InferenceSession, IOBinding, OrtValue)
_NATIVE_NAMES = (
    ModelMetadata,
    NodeArg,
    options.ExecutionMode,
    options.ExecutionOrder,
    options.GraphOptimizationLevel,
    options.RunOptions,
    options.SessionOptions,
    options.get_available_providers,
    set_seed,
    options.get_device,
    settings.get_all_providers,
    settings.set_default_logger_severity,
)
_WITHOUT_EFFECT = (
    "disable_telemetry_events", "enable_telemetry_events", "preload_dlls", "set_default_logger_verbosity",
)  # fmt: skip

_MODEL_ERRORS = ("Fail", "InvalidArgument", "InvalidGraph", "InvalidProtobuf", "NotImplemented", "RuntimeException")
_NEVER_RAISED = (
    "DeviceReset", "EPFail", "EngineError", "ModelLoadCanceled", "ModelLoaded", "ModelRequiresCompilation", "NoModel",
    "NotFound",
)  # fmt: skip


def engine(version: str) -> Contents:
    """The modules that hold ONNX Runtime's native code or wrap it. Their exceptions catch what exact8 raises."""
    classes = {each.__name__: each for each in _CLASSES}
    names: dict[str, Any] = {each.__name__: each for each in _NATIVE_NAMES}
    names |= classes | dict.fromkeys(_WITHOUT_EFFECT, settings.without_effect) | {"get_version_string": lambda: version}
    native = f"{CAPI}.onnxruntime_pybind11_state"
    errors: dict[str, Any] = {name: type(name, (Exception,), {"__module__": native}) for name in _NEVER_RAISED}
    errors |= dict.fromkeys(_MODEL_ERRORS, ModelError) | {"NoSuchFile": FileNotFoundError}
    return {
        PACKAGE: names | {"__version__": version, "__doc__": "exact8, standing in for ONNX Runtime."},
        CAPI: {},
        native: names | errors,
        f"{CAPI}._pybind_state": names | errors,
        f"{CAPI}.onnxruntime_inference_collection": classes | {"Session": InferenceSession},
    }


def tools() -> Contents:
    """What optimum's models import from the tools that come with ONNX Runtime, for when it is not installed."""
    return {f"{PACKAGE}.transformers": {}, f"{PACKAGE}.transformers.io_binding_helper": {"TypeHelper": TypeHelper}}


class TypeHelper:
    """Translates the type of a `NodeArg`, such as "tensor(float)"."""

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type:
        return _dtype_named(ort_type).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return getattr(importlib.import_module("torch"), _dtype_named(ort_type).name)


def _dtype_named(ort_type: str) -> DType:
    for dtype in DTYPES.values():
        if type_name(dtype) == ort_type:
            return dtype
    raise ValueError(f"the type {quoted(str(ort_type))} is not supported")
