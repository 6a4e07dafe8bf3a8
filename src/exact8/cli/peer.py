"""ONNX Runtime and LiteRT, for the commands that compare. They are optional, and never compute exact8's results."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from exact8.frontend.options import CPU_PROVIDER
from exact8.generation.settings import Settings
from exact8.numerics import Array
from exact8.quantizer.data.samples import dtype_of
from exact8.session import InferenceSession

_ONLY_FATAL = 4


class PeerError(ValueError):
    """A peer is not installed, or cannot run the model."""


@dataclass(frozen=True)
class Difference:
    """Both figures are None if the shapes differ."""

    output: str
    max_abs: float | None
    relative: float | None
    """The norm of the difference over the norm of exact8's output."""


def onnxruntime_call(path: Path, feeds: Mapping[str, Array], threads: int, *, exact: bool) -> Callable[[], list[Array]]:
    """A call that has worked once. `exact` selects the mode that does not saturate on x86 without VNNI."""
    call = functools.partial(_session(path, threads, exact).run, None, feeds)
    with _as_peer_errors():
        call()
    return call


def litert_call(path: Path, feeds: Sequence[Array], threads: int, *, exact: bool) -> Callable[[], list[Array]]:
    """A call that has worked once, for feeds in the model's order. `exact` selects the reference kernels."""
    try:
        litert = importlib.import_module("ai_edge_litert.interpreter")
    except ImportError:
        raise PeerError("it is not installed") from None
    with _as_peer_errors(), warnings.catch_warnings(action="ignore"):
        kernels = litert.OpResolverType.BUILTIN_REF if exact else litert.OpResolverType.AUTO
        interpreter = litert.Interpreter(str(path), num_threads=threads, experimental_op_resolver_type=kernels)
        inputs, outputs = (
            list(dict.fromkeys(each["index"] for each in details))
            for details in (interpreter.get_input_details(), interpreter.get_output_details())
        )
        for index, feed in zip(inputs, feeds, strict=True):
            interpreter.resize_tensor_input(index, feed.shape)
        interpreter.allocate_tensors()

        def call() -> list[Array]:
            interpreter.reset_all_variables()  # As a session does.
            for index, feed in zip(inputs, feeds, strict=True):
                interpreter.set_tensor(index, feed)
            interpreter.invoke()
            return [interpreter.get_tensor(index) for index in outputs]

        call()
    return call


def onnxruntime_contexts(path: Path, settings: Settings, threads: int, *, exact: bool) -> Callable[[], PeerContext]:
    """Makes empty contexts, of which one has worked."""
    new_context = functools.partial(PeerContext, _session(path, threads, exact), settings)
    with _as_peer_errors():
        new_context().feed([0])
    return new_context


class PeerContext:
    """Hands each run's present keys and values to the next one, as its past."""

    def __init__(self, session: Any, settings: Settings) -> None:
        self._session, self._names, self._length = session, settings.names, 0
        self._types = {port.name: dtype_of(port) for port in session.get_inputs()}
        self._past = {}
        for port in session.get_inputs():
            if port.name.startswith(settings.names.pasts):
                heads, depth = settings.past_sizes(port.name, port.shape)
                self._past[port.name] = np.zeros((1, heads, 0, depth), self._types[port.name])
        presents = [port.name for port in session.get_outputs() if port.name != settings.names.logits]
        self._outputs = [settings.names.logits, *presents[: len(self._past)]]

    def feed(self, tokens: Sequence[int]) -> Array:
        last: Array = self.all_logits(tokens)[-1]
        return last

    def all_logits(self, tokens: Sequence[int]) -> Any:
        start, end, names = self._length, self._length + len(tokens), self._names
        rows = {names.tokens: tokens, names.mask: [1] * end, names.positions: range(start, end)}
        feeds = {name: np.array([row], self._types[name]) for name, row in rows.items() if name in self._types}
        logits, *presents = self._session.run(self._outputs, feeds | self._past)
        self._past, self._length = dict(zip(self._past, presents, strict=True)), end
        return logits[0]


@contextlib.contextmanager
def _as_peer_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Its errors have no common base.
        raise PeerError(" ".join(str(error).split())) from None


def _session(path: Path, threads: int, exact: bool) -> Any:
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
    with _as_peer_errors():
        return onnxruntime.InferenceSession(str(path), options, providers=[CPU_PROVIDER], enable_fallback=False)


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
