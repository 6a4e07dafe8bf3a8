"""Runs the float model on the samples, and keeps summaries of what its layers see."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from exact8.graph.model import ModelError, quoted
from exact8.graph.tracing.windows import slides_of
from exact8.numerics import Array, is_float
from exact8.progress import Progress

from .attention import attention_weights, row_importance
from .data.samples import Feed
from .editing import nested_graphs
from .layers import FloatLayer, Network
from .padding import is_real
from .placement import place, rectified_summands
from .probing import Probe
from .ranges import Grid, Method, choose_grid
from .recording import Recording
from .result import tracked
from .rewriting import build
from .statistics import ChannelSizes, Moments, NonzeroHistogram, Reservoir

_PATCHES_PER_IMAGE = 192


class Rescaled(NamedTuple):
    """A tensor that is a measured one with its channels divided."""

    source: str
    divisor: Array
    headroom: float = 1
    """How much to widen its extremes by. Once many channels reach them, new data passes them far more often."""


class Calibration:
    """Measures the network as it is when this is made, whatever is rescaled later.

    Rows and values that are not finite are left out: padding often makes them.
    """

    def __init__(self, network: Network, samples: Recording, threads: int, progress: Progress) -> None:
        self._samples, self._progress, self._random = samples, progress, np.random.default_rng(0)
        layers, self._placed = network.with_scheme("static", "per-row"), dict[str, str]()
        for graph in nested_graphs(network.graph):
            self._placed = place(graph, layers) | self._placed
        summands = rectified_summands(network.graph, self._placed)
        self._summands = {name: other for name, other in summands.items() if other in self._placed}
        in_float, (index, largest) = build(network), max(enumerate(samples), key=lambda item: _size(item[1]))
        with _naming_sample(index):
            self._attention = attention_weights(network, in_float, largest, threads)
        names = dict.fromkeys([*self._placed, *(layer.input for layer in layers), *self._attention.values()])
        self._probe = Probe(in_float, names, threads)

        self.inputs = {
            port.name: ChannelSizes() for port in network.graph.inputs if port.dtype and is_float(port.dtype)
        }
        """Of the model's, each as one channel."""
        self.activations = {name: ChannelSizes() for name in self._placed}
        """Of the tensors that may be stored as uint8."""
        keys = _family_keys([layer for layer in layers if not layer.is_transposed])
        examples = {key: layer for layer, key in keys.items()}
        moments = {key: Moments(*layer.weights.shape[:2]) for key, layer in examples.items()}
        rows = {key: Reservoir(layer.weights.shape[1]) for key, layer in examples.items() if not layer.taps}
        self.moments = {layer: moments[key] for layer, key in keys.items()}
        self.rows = {layer: rows[key] for layer, key in keys.items() if key in rows}
        """Of dense layers, without padding. Those that share an input or weights share these, and their moments."""
        self._observe(list({(key, layer.input): layer for layer, key in keys.items()}.values()))

    def _observe(self, layers: list[FloatLayer]) -> None:
        spoiled: dict[str, int] = {}
        for index, (feed, tensors) in enumerate(self._runs("Calibrating")):
            for name, sizes in self.inputs.items():
                sizes.add(feed[name].astype(np.float32).ravel())
            for name, sizes in self.activations.items():
                for values in self._effective(name, tensors):
                    sizes.add(values)
            for layer in layers:
                inputs, weights = tensors[layer.input], tensors.get(self._attention.get(layer.input, ""), [])
                for values, weighing in itertools.zip_longest(inputs, weights[: len(inputs)]):
                    if not self._add_rows(layer, values, weighing, feed):
                        spoiled.setdefault(layer.input, index)
        for layer in layers:
            if layer.input in spoiled and not self.moments[layer].count:
                raise ModelError(
                    f"calibration sample {spoiled[layer.input]}: every row of the tensor {quoted(layer.input)} holds"
                    " NaN or infinity, and no other sample has a finite one"
                )

    def _add_rows(self, layer: FloatLayer, values: Array, attention: Array | None, feed: Feed) -> bool:
        """Returns whether all were finite."""
        rows = _patches(layer, values, self._random) if layer.taps else values.reshape(1, -1, values.shape[-1])
        is_finite = np.asarray(np.isfinite(rows).all((0, 2)))
        is_kept = is_finite if layer.taps else is_finite & is_real(values, feed)
        rows = rows if is_kept.all() else rows[:, is_kept]
        self.moments[layer].add(rows)
        if layer in self.rows:
            self.rows[layer].add(rows[0], None if attention is None else row_importance(attention, values, is_kept))
        return bool(is_finite.all())

    def grids(self, rescaled: Mapping[str, Rescaled], method: Method) -> dict[str, Grid]:
        """For each tensor that may be stored as uint8."""
        owners = self._placed | {name: name for name in rescaled if name not in self._placed}
        origins = {name: rescaled.get(name, Rescaled(name, np.ones(1))) for name in owners.values()}
        histograms = {}
        for name, (source, divisor, headroom) in origins.items():
            sizes, divisor = self.activations[source], divisor / (headroom if method == "minmax" else 1)
            histograms[name] = NonzeroHistogram(float((sizes.low / divisor).min()), float((sizes.high / divisor).max()))
        for _, tensors in self._runs("Choosing ranges") if histograms and method != "minmax" else ():
            for name, (source, divisor, _) in origins.items():
                for values in self._effective(source, tensors):
                    histograms[name].add(
                        values / divisor.reshape(-1, *(1,) * (values.ndim - 2)) if name in rescaled else values
                    )
        grids = {name: choose_grid(histogram, method) for name, histogram in histograms.items()}
        return {name: grids[owner] for name, owner in owners.items()}

    def _effective(self, name: str, tensors: Mapping[str, list[Array]]) -> list[Array]:
        """A summand needs no codes below the point at which the ReLU after the sum gives zero anyway."""
        own, others = tensors[name], tensors.get(self._summands.get(name, ""), [])
        if [each.shape for each in own] != [each.shape for each in others]:
            return own
        return [np.maximum(values, np.minimum(-other, 0)) for values, other in zip(own, others, strict=True)]

    def _runs(self, stage: str) -> Iterator[tuple[Feed, dict[str, list[Array]]]]:
        for index, feed in enumerate(tracked(self._samples, len(self._samples), stage, self._progress)):
            with _naming_sample(index):
                tensors = self._probe(feed)
            yield feed, tensors


@contextmanager
def _naming_sample(index: int) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"calibration sample {index}: {error}") from None


def _size(feed: Feed) -> int:
    return sum(array.size for array in feed.values())


def _family_keys(layers: list[FloatLayer]) -> dict[FloatLayer, Hashable]:
    """Equal for layers that multiply the same rows, and for those that shared weights connect."""
    keys: dict[FloatLayer, Hashable] = {
        layer: (layer.input, layer.taps, layer.node.signature() if layer.taps else None) for layer in layers
    }
    for layer in layers:
        if len(joined := {keys[twin] for twin in layer.twins if twin in keys}) > 1:
            own = keys[layer]
            keys = {each: own if key in joined else key for each, key in keys.items()}
    return keys


def _patches(layer: FloatLayer, images: Array, random: np.random.Generator) -> Array:
    """A random choice of the rows that a convolution multiplies, as [groups, rows, K]."""
    strides, dilations, pads = [layer.node.attributes.get(name, ()) for name in ("strides", "dilations", "pads")]
    slides = slides_of(
        images.shape, layer.taps, strides, dilations, pads, layer.node.attributes.get("auto_pad", "NOTSET")
    )
    pads = [slide.padding for slide in slides]
    padded = np.pad(images, [(0, 0), (0, 0), *pads]) if np.any(pads) else images
    spans = [slide.span for slide in slides]
    steps = [slice(None, None, slide.stride) for slide in slides] + [
        slice(None, None, slide.dilation) for slide in slides
    ]
    windows = sliding_window_view(padded, spans, tuple(range(2, images.ndim)))
    windows = np.moveaxis(windows[(slice(None), slice(None), *steps)], 1, -1)
    places = windows.shape[: images.ndim - 1]
    total, (groups, depth, _) = math.prod(places), layer.weights.shape
    chosen = np.sort(random.choice(total, min(total, _PATCHES_PER_IMAGE * len(images)), replace=False))
    patches = windows[np.unravel_index(chosen, places)].reshape(
        len(chosen), math.prod(layer.taps), groups, depth // math.prod(layer.taps)
    )
    return np.asarray(patches.transpose(2, 0, 1, 3).reshape(groups, len(chosen), depth))
