"""`quantize_model`, for each kind of source."""

from __future__ import annotations

import logging
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from exact8 import hub
from exact8.generation.folder import ModelFolder
from exact8.graph.model import quoted
from exact8.onnx.reader import read_graph
from exact8.pickling import public
from exact8.progress import Progress, ignore_progress
from exact8.runtime import resolve_threads

from .exclusions import Exclusions
from .exporting import as_feeds, export_module, is_module
from .folders import (
    checked_folder,
    exported,
    feeds_for,
    is_language_model,
    quantize_export,
    quantize_language_model,
)
from .goals import Goal, Metric
from .pipeline import quantize_onnx
from .ranges import Method
from .result import QuantizationResult
from .settings import Settings


@public
def quantize_model(
    source: Any,
    destination: str | os.PathLike[str],
    calibration: Iterable[Any] | None = None,
    *,
    method: Method = "minmax",
    min_sqnr: float | None = None,
    metric: Metric | None = None,
    max_drop: float | None = None,
    progress: Progress | None = None,
    example_inputs: Any = None,
    bits: int = 8,
    exclude: str | Iterable[str] = (),
    threads: int | None = None,
) -> QuantizationResult:
    """Writes a quantized version of a float model. `source` is one of:

    - an ONNX model, as a path, an hf:// address, bytes or a ModelProto. `calibration` yields feed dicts;
    - a `torch.nn.Module`, with `example_inputs`. `calibration` yields batches, as a DataLoader does;
    - a transformers folder or hf://OWNER/REPO. `destination` is then a folder, and `calibration` may also yield texts.
      A language model may have 4 `bits`.

    `calibration` is read once. Without it convolutions stay in float. `method` chooses the ranges of their
    activations: "minmax", "mse" (least squared error) or "percentile". `exclude` has the names of layers that stay in
    float, or patterns such as "*classifier*".

    Layers go back to float until every output has `min_sqnr` decibels on the calibration data, and
    `metric(session)`, where higher is better, is at most `max_drop` below the float model's. If that would leave
    no layer in int8, the model is written as if there were no goal, and the result's `goal_met` is False.

    The result's `warnings` say if it is poor. They are logged too.
    """
    goal = Goal(min_sqnr, metric, max_drop)
    settings = Settings(bits, method, goal, Exclusions(exclude), resolve_threads(threads), progress or ignore_progress)
    if is_module(source) != (example_inputs is not None):
        raise ValueError("example_inputs are needed for a torch.nn.Module, and for no other source")
    if hub.names_a_folder(source):
        result = _quantize_folder(ModelFolder(source), checked_folder(destination), calibration, settings)
    else:
        settings.check_for_int8()
        result = _quantize_to_file(source, example_inputs, checked_file(destination), calibration, settings)
    for warning in result.warnings:
        logging.getLogger("exact8").warning(warning)
    return result


def checked_file(destination: str | os.PathLike[str]) -> Path:
    path = Path(destination)
    subject = f"destination {quoted(str(path))}"
    if path.exists() and not path.is_file():
        raise ValueError(f"{subject} is not a regular file")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"{subject} is not in a folder that exists and can be written to")
    return path


def _quantize_to_file(
    source: Any, example_inputs: Any, path: Path, calibration: Iterable[Any] | None, settings: Settings
) -> QuantizationResult:
    if not is_module(source):
        return quantize_onnx(hub.model_path(source) if isinstance(source, str) else source, path, calibration, settings)
    with tempfile.TemporaryDirectory(prefix="exact8-", ignore_cleanup_errors=True) as scratch:
        settings.progress("Exporting the model", 0, None)
        model = export_module(source, example_inputs, Path(scratch))
        names = [port.name for port in read_graph(model).inputs]
        return quantize_onnx(model, path, None if calibration is None else as_feeds(calibration, names), settings)


def _quantize_folder(
    source: ModelFolder, folder: Path, calibration: Iterable[Any] | None, settings: Settings
) -> QuantizationResult:
    if isinstance(calibration, str | bytes | os.PathLike | Mapping):
        raise TypeError("calibration must yield texts or batches: put a single one in a list")
    if is_language_model(source):
        return quantize_language_model(source, folder, None if calibration is None else list(calibration), settings)
    settings.check_for_int8()
    with exported(source, settings.progress) as export:
        return quantize_export(export, folder, feeds_for(export, calibration), settings)
