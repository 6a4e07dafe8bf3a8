"""ONNX Runtime, for the commands that compare with it. It is optional, and never computes exact8's results."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from exact8.frontend.options import CPU_PROVIDER
from exact8.numerics import Array
from exact8.session import InferenceSession

_ONLY_FATAL = 4


class PeerError(ValueError):
    """ONNX Runtime is not installed, or cannot run the model."""


@dataclass(frozen=True)
class Difference:
    """Both figures are None if the shapes differ."""

    output: str
    max_abs: float | None
    relative: float | None
    """The norm of the difference over the norm of exact8's output."""


def onnxruntime_call(path: Path, feeds: Mapping[str, Array], threads: int, *, exact: bool) -> Callable[[], list[Array]]:
    """A call that has worked once. `exact` selects the mode that does not saturate on x86 without VNNI."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read on import.
    try:
        onnxruntime = importlib.import_module("onnxruntime")
    except ImportError:
        raise PeerError("it is not installed") from None
    if onnxruntime.InferenceSession is InferenceSession:
        raise PeerError("exact8.patch_onnxruntime() has replaced it in this process")
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, _ONLY_FATAL
    options.add_session_config_entry("session.x64quantprecision", str(int(exact)))
    try:
        session = onnxruntime.InferenceSession(str(path), options, providers=[CPU_PROVIDER], enable_fallback=False)
        call = functools.partial(session.run, None, feeds)
        call()
    except Exception as error:  # Its errors have no common base.
        raise PeerError(" ".join(str(error).split())) from None
    return call


def differences(names: Sequence[str], ours: Sequence[Array], theirs: Sequence[Array]) -> list[Difference]:
    return [_difference(*each) for each in zip(names, ours, theirs, strict=True)]


def _difference(name: str, ours: Array, theirs: Array) -> Difference:
    if ours.shape != theirs.shape:
        return Difference(name, None, None)
    with np.errstate(all="ignore"):
        a, b = ours.astype(np.float64).ravel(), theirs.astype(np.float64).ravel()
        gaps = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.abs(a - b))
        relative = np.sqrt(np.square(gaps).sum() / np.square(a[np.isfinite(a)]).sum()) if gaps.any() else 0
    return Difference(name, float(gaps.max(initial=0)), float(relative))
