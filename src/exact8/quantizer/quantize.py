"""The quantizer's steps, in order."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

import numpy as np

from exact8.frontend.source import ModelLike
from exact8.graph.model import Graph, ModelError, quoted
from exact8.pickling import public
from exact8.progress import Progress, ignore_progress

from .balancing import equalise, smooth
from .calibration import Calibration
from .editing import nested_graphs
from .goals import Goal, Metric, Search
from .layers import FloatLayer, Network, find_layers
from .loading import engine_for, load, with_per_channel_opset
from .ranges import Grid, Method
from .recording import Recording
from .result import LayerResult, QuantizationResult, tracked
from .rewriting import build
from .rounding import Rounded, round_layer, round_table, typical_row_step
from .writing import write_model


@public
def quantize_model(
    source: ModelLike,
    destination: str | os.PathLike[str],
    calibration: Iterable[Mapping[str, Any]] | None = None,
    *,
    method: Method = "minmax",
    min_sqnr: float | None = None,
    metric: Metric | None = None,
    max_drop: float | None = None,
    progress: Progress | None = None,
) -> QuantizationResult:
    """Writes an int8 version of a float ONNX model, which is given as a path, bytes or a ModelProto.

    `calibration` yields feed dicts. It is read once, into a temporary file. Without it convolutions stay in float.
    `method` chooses the ranges of their activations: "minmax", "mse" (least squared error) or "percentile".

    Layers go back to float until every output has `min_sqnr` decibels on the calibration data, and
    `metric(session)`, where higher is better, is at most `max_drop` below the float model's. If that would leave
    no layer in int8, the model is written as if there were no goal, and the result's `goal_met` is False.
    """
    goal, path, report = (
        Goal(min_sqnr, metric, max_drop),
        _checked_destination(destination),
        progress or ignore_progress,
    )
    if method not in get_args(Method):
        raise ValueError(f"method must be one of {', '.join(get_args(Method))}, not {method!r}")
    if min_sqnr is not None and calibration is None:
        raise ValueError("min_sqnr needs calibration data to be measured on")
    model = load(source, path)
    graph = model.graph
    if calibration is not None and any(node.op == "Conv" for node in graph.nodes):
        graph = with_per_channel_opset(graph)
    engine_for(graph)  # Refuses damaged and unsupported models before their nodes are trusted.
    network = find_layers(graph, calibrated=calibration is not None)
    if not network.layers:
        reasons = "; ".join(dict.fromkeys(network.reasons.values())) or "it has no Conv, Gemm, MatMul or table"
        raise ModelError(f"no layer of the model can be quantized: {reasons}")

    with tempfile.TemporaryFile() as scratch, np.errstate(under="ignore"):
        samples = Recording(scratch, graph)
        if calibration is not None:
            samples.record(calibration, report)
        rounded, grids = _round(network, samples, method, report)

        def graph_with(layers: Collection[FloatLayer]) -> Graph:
            return build(network, {layer: rounded[layer] for layer in layers}, grids)

        kept, score = frozenset(rounded), None
        if min_sqnr is not None or metric is not None:
            kept, score = Search(goal, graph_with, samples, report).run(list(rounded))
    write_model(graph_with(kept), path, model.metadata)
    return QuantizationResult(path, tuple(_describe(graph, network, kept)), len(samples), *(score or ()))


def _checked_destination(destination: str | os.PathLike[str]) -> Path:
    path = Path(destination)
    subject = f"destination {quoted(str(path))}"
    if path.exists() and not path.is_file():
        raise ValueError(f"{subject} is not a regular file")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"{subject} is not in a folder that exists and can be written to")
    return path


def _round(
    network: Network, samples: Recording, method: Method, progress: Progress
) -> tuple[dict[FloatLayer, Rounded], dict[str, Grid]]:
    """Rescales the network's layers on the way."""
    moments, grids, steps, rounded = {}, {}, {}, {}
    if len(samples) and network.with_scheme("static", "per-row"):
        calibration = Calibration(network, samples, progress)
        grids = calibration.grids(equalise(network, calibration.activations), method)
        peaks = {layer: calibration.rows[layer.input].peak for layer in network.with_scheme("per-row")}
        smooth(network, calibration.rows)
        steps = {layer: grids[layer.input].scale for layer in network.with_scheme("static")}
        steps |= {layer: typical_row_step(peak / layer.input_divisor) for layer, peak in peaks.items()}
        moments = calibration.moments
    for layer in tracked(network.layers.values(), len(network.layers), "Rounding weights", progress):
        if layer.scheme == "embedding":
            rounded[layer] = round_table(layer.weights)
        else:
            rounded[layer] = round_layer(layer, moments.pop(layer, None), steps.get(layer))
    return rounded, grids


def _describe(source: Graph, network: Network, kept: Collection[FloatLayer]) -> Iterator[LayerResult]:
    layers = {layer.node.name: layer for layer in network.layers.values()}
    for node in (node for graph in nested_graphs(source) for node in graph.nodes):
        if node.name in network.reasons:
            yield LayerResult(node.name, node.op, "float", network.reasons[node.name])
        elif (layer := layers.get(node.name)) in kept and layer:
            yield LayerResult(node.name, node.op, layer.scheme)
        elif layer:
            yield LayerResult(node.name, node.op, "float", "the accuracy goal needs it in float")
