"""The steps that turn a float ONNX model into an int8 one, in order."""

from __future__ import annotations

import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from exact8.frontend.source import ModelLike
from exact8.graph.model import Graph, ModelError, all_nodes
from exact8.graph.passes.halves import widen_halves
from exact8.graph.passes.simplification import without_dead_nodes

from .blame import Blame
from .calibration import Calibration
from .drift import input_drifts
from .editing import nested_graphs
from .equalising import equalise
from .finding import CONVOLUTIONS, NEEDS_DATA, find_layers
from .goals import Search
from .hazards import avoid_known_hazards, avoid_unmeasured
from .judging import before_decisions, with_earlier_layouts
from .layers import FloatLayer, Network
from .loading import engine_for, load
from .opsets import PER_CHANNEL_OPSET, with_one_opset
from .placement import too_coarse
from .ranges import Grid, Method
from .recording import Recording
from .result import LayerResult, QuantizationResult, tracked
from .rewriting import build
from .rounding import Rounded, round_layer, round_table, round_weights, typical_row_step, without_drift
from .settings import Settings
from .smoothing import smooth
from .trials import Trials
from .writing import write_model

_UNEVEN_RATIO = 16
_LEAST_WEIGHT_BYTES = 1 << 12
"""Under this, scales may outweigh the codes, and nobody minds."""


def quantize_onnx(
    source: ModelLike, path: Path, calibration: Iterable[Mapping[str, Any]] | None, settings: Settings
) -> QuantizationResult:
    if settings.goal.min_sqnr is not None and calibration is None:
        raise ValueError("a least SQNR needs calibration data to be measured on")
    model = load(source, path)
    fault = engine_for(model.graph, settings.threads).certain_fault  # No node is trusted before this.
    if fault and not model.overridable:
        raise fault
    graph = without_dead_nodes(widen_halves(model.graph))
    is_static = calibration is not None and any(node.op in CONVOLUTIONS for node in all_nodes(graph))
    graph = with_one_opset(graph, PER_CHANNEL_OPSET if is_static else 0)
    network = find_layers(graph, calibrated=calibration is not None, is_excluded=settings.exclusions)
    settings.exclusions.check_all_used()
    if not network.layers:
        reasons = "; ".join(dict.fromkeys(network.reasons.values())) or "it has no layer with weights"
        raise ModelError(f"no layer of the model can be quantized: {reasons}")
    avoid_known_hazards(network)

    with tempfile.TemporaryFile() as scratch, np.errstate(under="ignore"), threadpool_limits(settings.threads):
        samples = Recording(scratch, model.graph)
        if calibration is not None:
            samples.record(calibration, settings.progress)
        rounded, grids = _round(network, samples, settings)

        def graph_with(layers: Collection[FloatLayer]) -> Graph:
            return build(network, {layer: rounded[layer] for layer in layers}, grids)

        def trials_of(judged: list[str]) -> Trials:
            return Trials(graph_with, judged, samples, settings.threads, settings.progress)

        layers, score, outputs = list(rounded), None, [port.name for port in graph.outputs]
        kept: Collection[FloatLayer] = layers
        if layers and (len(samples) or settings.goal.is_set):
            checked, aimed_at = (
                with_earlier_layouts(network.graph, x) for x in (before_decisions(network) or outputs, outputs)
            )
            blame = Blame(trials := trials_of(checked), layers)
            kept = layers = blame.sound_layers()
            if settings.goal.is_set:
                kept, score = Search(settings.goal, trials if aimed_at == checked else trials_of(aimed_at)).run(layers)
            network.warnings += blame.complaints(kept)
    result, warnings = graph_with(kept), network.warnings
    if not kept:
        warnings.append("No layer is in int8: each has a reason to stay in float.")
    elif (waiting := list(network.reasons.values()).count(NEEDS_DATA)) > len(kept):
        warnings.append(f"Most layers are still in float: {waiting} convolutions need calibration data.")
    elif _weight_bytes(result) > _weight_bytes(model.graph):
        warnings.append("The result is larger than its source: weights that layers shared are stored for each.")
    write_model(result, path, model.metadata)
    described = tuple(_describe(graph, network, set(kept)))
    is_met, sqnr, drop = score or (None, None, None)
    return QuantizationResult(path, described, len(samples), is_met, sqnr, drop, warnings=tuple(warnings))


def _round(
    network: Network, samples: Recording, settings: Settings
) -> tuple[dict[FloatLayer, Rounded], dict[str, Grid]]:
    """Rescales the network's layers on the way."""
    moments, grids, steps, rounded = {}, {}, {}, {}
    if len(samples) and network.with_scheme("static", "per-row"):
        calibration = Calibration(network, samples, settings.threads, settings.progress)
        for layer in avoid_unmeasured(network, calibration):
            del calibration.rows[layer], calibration.moments[layer]
        grids = _choose_grids(network, calibration, settings.method)
        smooth(network, calibration.rows)
        steps = {layer: grids[layer.input].scale for layer in network.with_scheme("static")}
        for layer, reservoir in calibration.rows.items():
            steps[layer] = typical_row_step(reservoir.rows / layer.input_divisor - layer.input_shift, layer.is_skewed)
        moments = calibration.moments
    layers = network.with_scheme()
    for layer in tracked(layers, len(layers), "Rounding weights", settings.progress):
        if layer.scheme == "embedding":
            rounded[layer] = round_table(layer.weights)
        elif layer.scheme == "weights only":
            rounded[layer] = round_weights(layer.weights)
        else:
            rounded[layer] = round_layer(layer, moments.pop(layer, None), steps.get(layer))
    for layer, drift in input_drifts(network, grids, samples, settings.threads, settings.progress).items():
        rounded[layer] = without_drift(layer, rounded[layer], drift)
    return rounded, grids


def _choose_grids(network: Network, calibration: Calibration, method: Method) -> dict[str, Grid]:
    rescaled, scalings = equalise(network, calibration.activations)
    grids, uneven = calibration.grids(rescaled, method), set()
    for name, sizes in calibration.activations.items():
        peaks = sizes.peak / (rescaled[name].divisor if name in rescaled else 1)
        if peaks.any() and np.quantile(peaks[peaks > 0], 0.25) * _UNEVEN_RATIO < peaks.max():
            uneven.add(name)
    network.unrounded |= too_coarse(network, {name: grid.scale for name, grid in grids.items()}, uneven, scalings)
    return grids


def _weight_bytes(graph: Graph) -> int:
    return max(
        _LEAST_WEIGHT_BYTES, sum(value.nbytes for each in nested_graphs(graph) for value in each.constants.values())
    )


def _describe(source: Graph, network: Network, kept: Collection[FloatLayer]) -> Iterator[LayerResult]:
    """A node with several sets of weights counts as float if any of them is."""
    layers = {layer.name: layer for layer in sorted(network.layers.values(), key=lambda layer: layer not in kept)}
    for node in all_nodes(source):
        if node.name in network.reasons:
            yield LayerResult(node.name, node.op, "float", network.reasons[node.name])
        elif (layer := layers.get(node.name)) and layer in kept:
            yield LayerResult(node.name, node.op, layer.scheme)
        elif layer:
            yield LayerResult(node.name, node.op, "float", layer.reason or "the accuracy goal needs it in float")
