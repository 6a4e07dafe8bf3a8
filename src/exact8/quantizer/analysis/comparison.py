"""Runs a float model and a quantized one side by side, a feed at a time."""

from __future__ import annotations

import functools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol, TypeAlias

import numpy as np

from exact8.frontend.feeds import checked_feeds, feedable, listed
from exact8.frontend.parsed import ParsedModel
from exact8.frontend.source import open_source
from exact8.graph.model import Graph, quoted
from exact8.graph.passes.simplification import without_dead_nodes
from exact8.graph.running.engine import Engine
from exact8.isa import current_isa
from exact8.numerics import HALVES, Array, is_float
from exact8.onnx.reader import read_model
from exact8.progress import Progress, ignore_progress
from exact8.runtime import resolve_threads

from ..fidelity import POOR_SQNR, Noise, in_words
from ..noise import run_with_fixed_noise
from ..padding import without_padding
from .findings import FLOAT, UNMATCHED, WORST_LAYERS, Comparison, LayerError, ModelFacts, OutputError, TensorHistogram
from .gains import channel_gains
from .pairing import PairedLayer, Pairing, ports
from .saturation import saturating_weights
from .tallies import OutputTally, Spread, thinned

_TIMED_SECONDS, _LEAST_ROUNDS, _MOST_ROUNDS = 1.0, 3, 100
_LAYER_VALUES = 1 << 27
"""Layers are compared on as many feeds as give them this many values in all, and on one at least."""
_NAMED_LAYERS = 3
_REASONS = {
    FLOAT: "the file keeps its weights in float",
    UNMATCHED: "the int8 file has no tensor with the name of its output",
}

_Feed: TypeAlias = Mapping[str, Array]
_Pass: TypeAlias = Callable[[str], Iterable[_Feed]]
"""Goes through the checked feeds once, and reports its progress under the given name."""


class Feeds(Protocol):
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[_Feed]: ...


def compare_models(
    float_path: Path,
    int8_path: Path,
    feeds: Feeds,
    *,
    threads: int | None = None,
    reasons: Mapping[str, str] | None = None,
    notes: Sequence[str] = (),
    progress: Progress = ignore_progress,
) -> Comparison:
    """`reasons` says, by the names of nodes, why they stayed in float. The feeds are read several times."""
    if not len(feeds):
        raise ValueError("there is no data to compare the models on")
    threads = resolve_threads(threads)
    progress("Loading both models", 0, 1)
    (float_model, float_bytes), (int8_model, int8_bytes) = _read(float_path), _read(int8_path)
    float_graph, int8_graph = without_dead_nodes(float_model.graph), without_dead_nodes(int8_model.graph)
    _check_ports(float_graph, int8_graph)
    int8_graph = replace(int8_graph, outputs=float_graph.outputs)
    pairing = Pairing(float_graph, int8_graph)

    def each_feed(stage: str, step: int = 1) -> Iterator[_Feed]:
        for index, feed in enumerate(feeds):
            progress(stage, index, len(feeds))
            if not index % step:
                yield _checked(feed, index, float_graph, int8_graph)

    first = _checked(next(iter(feeds)), 0, float_graph, int8_graph)
    engines = [Engine(graph, threads) for graph in (float_graph, int8_graph)]
    outputs = _output_errors(engines, [port.name for port in float_graph.outputs], each_feed)
    progress("Timing", 0, 1)
    float_seconds, int8_seconds = _median_seconds(engines, first)
    time_shares = _time_shares(engines[1], first)
    engines.clear()
    gains = channel_gains(pairing) if int8_model.metadata.producer_name == "exact8" else {}
    step = -(-len(feeds) // max(_LAYER_VALUES // max(_values_in_layers(pairing, first, threads), 1), 1))
    some_feeds = functools.partial(each_feed, step=step)
    if step > 1:
        notes = [*notes, f"The layers' figures are for {-(-len(feeds) // step)} of the feeds."]
    comparison = Comparison(
        ModelFacts(str(float_path), float_bytes, float_seconds),
        ModelFacts(str(int8_path), int8_bytes, int8_seconds),
        current_isa().name,
        threads,
        len(feeds),
        {name: list(array.shape) for name, array in first.items()},
        outputs,
        _layer_errors(pairing, gains, threads, some_feeds, reasons or {}),
        saturating_weights(pairing.int8),
        time_shares,
        list(notes),
    )
    worst = {layer.name for layer in comparison.worst_layers(WORST_LAYERS)}
    shown = [layer for layer in pairing.matched if layer.node.name in worst]
    histograms = _histograms(pairing, shown, gains, threads, some_feeds)
    layers = [replace(layer, histograms=histograms.get(layer.name, [])) for layer in comparison.layers]
    return replace(comparison, layers=layers, warnings=_complaints(comparison))


def _complaints(comparison: Comparison) -> list[str]:
    worst = min(comparison.outputs, key=lambda output: output.worst_group_sqnr)
    if worst.worst_group_sqnr >= POOR_SQNR:
        return []
    names = [layer.name for layer in comparison.worst_layers(_NAMED_LAYERS)]
    blamed = f" The layers with most error of their own are {listed(names)}." if names else ""
    return [f"The result is poor: output {quoted(worst.name)} has {in_words(worst.worst_group_sqnr)}.{blamed}"]


def _values_in_layers(pairing: Pairing, feed: _Feed, threads: int) -> int:
    ends = [layer.chain[-1] for layer in pairing.matched]
    return sum(values.size for values in _probe(pairing.float.graph, ends, threads)(feed).values()) if ends else 0


def _read(path: Path) -> tuple[ParsedModel, int]:
    source = open_source(path)
    return read_model(source), source.nbytes


def _check_ports(float_graph: Graph, int8_graph: Graph) -> None:
    for role in ("inputs", "outputs"):
        before, after = (sorted(port.name for port in getattr(graph, role)) for graph in (float_graph, int8_graph))
        if before != after:
            raise ValueError(f"the models have different {role}: {listed(before)} against {listed(after)}")


def _checked(feed: _Feed, index: int, *graphs: Graph) -> _Feed:
    for graph in graphs:
        feed = checked_feeds(feed, graph, feedable(graph.inputs))
    for name, array in feed.items():
        if is_float(array.dtype) and np.isnan(array).any():
            raise ValueError(f"input {quoted(name)} has NaN in feed {index + 1}")
    return feed


def _output_errors(engines: Sequence[Engine], names: Sequence[str], each_feed: _Pass) -> list[OutputError]:
    tallies = [OutputTally(name) for name in names]
    for feed in each_feed("Comparing outputs"):
        results = [run_with_fixed_noise(engine, feed) for engine in engines]
        for tally, expected, actual in zip(tallies, *results, strict=True):
            tally.add(without_padding(expected, feed), without_padding(actual, feed))
    return [tally.result() for tally in tallies]


def _median_seconds(engines: Sequence[Engine], feed: _Feed) -> list[float]:
    """In turns, so that a drift in the machine's speed falls on both."""
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + _TIMED_SECONDS
    while len(rounds) < _LEAST_ROUNDS or (len(rounds) < _MOST_ROUNDS and time.perf_counter() < deadline):
        rounds.append([])
        for engine in engines:
            run_with_fixed_noise(engine, feed)  # Wakes its threads and refills the caches.
            start = time.perf_counter()
            run_with_fixed_noise(engine, feed)
            rounds[-1].append(time.perf_counter() - start)
    return [statistics.median(seconds) for seconds in zip(*rounds, strict=True)]


def _time_shares(engine: Engine, feed: _Feed) -> dict[str, float]:
    seconds: dict[str, float] = defaultdict(float)
    for step in engine.explain(feed):
        seconds[step.kind] += step.seconds
    total = sum(seconds.values())
    return {kind: seconds[kind] / total for kind in sorted(seconds, key=lambda kind: -seconds[kind]) if total}


def _probe(graph: Graph, names: Iterable[str], threads: int) -> Callable[[_Feed], dict[str, Array]]:
    wanted = list(dict.fromkeys(names))
    engine = Engine(replace(graph, outputs=ports(wanted)), threads)
    return lambda feed: dict(zip(wanted, run_with_fixed_noise(engine, feed), strict=True))


def _layer_errors(
    pairing: Pairing, gains: Mapping[str, Array], threads: int, each_feed: _Pass, reasons: Mapping[str, str]
) -> list[LayerError]:
    tallies = {layer.node: (Noise(), Noise()) for layer in pairing.matched}
    if tallies:
        isolated = pairing.isolating_graph()
        ends = [layer.chain[-1] for layer in pairing.matched]
        reference = _probe(pairing.float.graph, ends + [port.name for port in isolated.inputs], threads)
        alone, together = Engine(isolated, threads), Engine(pairing.accumulating_graph(), threads)
        for feed in each_feed("Comparing layers"):
            values = {name: x.astype(np.float32) if x.dtype in HALVES else x for name, x in reference(feed).items()}
            scaled = {name: value * gains[name] if name in gains else value for name, value in values.items()}
            for side, (engine, inputs) in enumerate(((alone, scaled), (together, feed))):
                for pair, end, actual in zip(tallies.values(), ends, run_with_fixed_noise(engine, inputs), strict=True):
                    expected, actual = values[end], actual / gains[end] if end in gains else actual
                    pair[side].add(
                        *map(thinned, (expected, actual)) if expected.shape == actual.shape else (expected, actual)
                    )
    errors = []
    for layer in pairing.layers:
        own, accumulated = [noise.sqnr() for noise in tallies.get(layer.node, ())] or (None, None)
        reason = _REASONS.get(layer.scheme, "")
        reason = reasons.get(layer.node.name, reason) if layer.scheme == FLOAT else reason
        errors.append(LayerError(layer.node.name, layer.node.op, layer.scheme, reason, own, accumulated))
    return errors


def _histograms(
    pairing: Pairing, layers: Sequence[PairedLayer], gains: Mapping[str, Array], threads: int, each_feed: _Pass
) -> dict[str, list[TensorHistogram]]:
    if not layers:
        return {}
    tensors = {layer.node.name: _roles(pairing, layer) for layer in layers}
    spreads = {name: Spread() for roles in tensors.values() for name in roles.values()}
    reference = _probe(pairing.float.graph, spreads, threads)
    for index, feed in enumerate(each_feed("Measuring the worst layers")):
        for name, array in reference(feed).items():
            if not index or name in pairing.float.varying:
                spreads[name].add(array)
    ranges = {name: pairing.int8_range(name) for name in spreads if name not in gains}
    return {
        layer: [
            TensorHistogram(role, spreads[name].low, spreads[name].high, counts, ranges.get(name))
            for role, name in roles.items()
            if (counts := spreads[name].counts())
        ]
        for layer, roles in tensors.items()
    }


def _roles(pairing: Pairing, layer: PairedLayer) -> dict[str, str]:
    weights, data = sorted(layer.node.inputs[:2], key=lambda name: name in pairing.float.varying)
    return ({} if layer.is_table else {"input": data}) | {"weights": weights, "output": layer.chain[-1]}
