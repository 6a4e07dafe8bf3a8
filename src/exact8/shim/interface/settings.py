"""ONNX Runtime's functions for the whole process. exact8 has no log, telemetry or GPU libraries for them to act on."""

from __future__ import annotations

import operator

from exact8.frontend.options import CPU_PROVIDER
from exact8.pickling import public

_FATAL = 4
_OTHER_PROVIDERS = (
    "Tensorrt", "CUDA", "MIGraphX", "OpenVINO", "Dnnl", "VitisAI", "QNN", "Nnapi", "VSINPU", "Js", "CoreML", "Dml",
    "Rknpu", "WebNN", "WebGpu", "Xnnpack", "CANN", "Azure",
)  # fmt: skip


@public
def set_default_logger_severity(severity: int, /) -> None:
    """Accepted without effect, as exact8 writes no log."""
    if not 0 <= operator.index(severity) <= _FATAL:
        raise ValueError(f"severity must be from 0 (verbose) to {_FATAL} (fatal), not {severity}")


def get_all_providers() -> list[str]:
    """Those that ONNX Runtime knows of, available or not. Libraries check the names that users give against it."""
    return [f"{name}ExecutionProvider" for name in _OTHER_PROVIDERS] + [CPU_PROVIDER]


def without_effect(*_arguments: object, **_keywords: object) -> None:
    """Stands for a function that sets up a part of ONNX Runtime that exact8 does not have."""
