"""Runs the float model on the samples, and keeps summaries of what its layers see."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from exact8.graph.model import ModelError, Port, quoted
from exact8.graph.tracing.windows import slides_of
from exact8.numerics import Array
from exact8.progress import Progress

from .data.samples import Feed
from .layers import FloatLayer, Network
from .loading import engine_for
from .noise import run_with_fixed_noise
from .placement import place, rectified_summands
from .ranges import Grid, Method, choose_grid
from .recording import Recording
from .result import tracked
from .rewriting import build
from .statistics import Extremes, Moments, NonzeroHistogram

_PATCHES_PER_IMAGE = 192


class Calibration:
    """Measures the network as it is when this is made, whatever is rescaled later."""

    def __init__(self, network: Network, samples: Recording, progress: Progress) -> None:
        self._samples, self._progress = samples, progress
        self._placed = place(network.graph, network.with_scheme("static"))
        self._summands = {
            name: other
            for name, other in rectified_summands(network.graph, self._placed).items()
            if other in self._placed
        }
        layers = network.with_scheme("static", "per-row")
        self._names = list(dict.fromkeys([*self._placed, *(layer.input for layer in layers)]))
        outputs = [Port(name, None, None) for name in self._names]
        self._engine = engine_for(build(replace(network, graph=replace(network.graph, outputs=outputs))))

        self.activations = {name: Extremes() for name in self._placed}
        """Of the tensors that are stored as uint8."""
        self.rows = {layer.input: Extremes() for layer in network.with_scheme("per-row")}
        """Of the inputs of dense layers, without padding."""
        observers = {_input_key(layer): layer for layer in layers}
        moments = {key: Moments(*layer.weights.shape[:2]) for key, layer in observers.items()}
        self.moments = {layer: moments[_input_key(layer)] for layer in layers}
        self._observe(list(observers.values()))

    def _observe(self, layers: list[FloatLayer]) -> None:
        random, channels = np.random.default_rng(0), dict[str, set[tuple[int, ...]]]()
        for feed, tensors in self._runs("Calibrating"):
            for name, extremes in self.activations.items():
                channels.setdefault(name, set()).add(tensors[name].shape[1:2])
                if len(channels[name]) > 1 and extremes.low.size > 1:
                    extremes.merge_channels()
                extremes.add(self._effective(name, tensors), 1 if len(channels[name]) == 1 else None)
            for layer in layers:
                if layer.scheme == "static":
                    self.moments[layer].add(_patches(layer, tensors[layer.input], random))
                else:
                    rows = _real_rows(tensors[layer.input], feed)
                    self.rows[layer.input].add(rows, 1)
                    self.moments[layer].add(rows[None])

    def grids(self, divisors: Mapping[str, Array], method: Method) -> dict[str, Grid]:
        """For each uint8 tensor, once its channels are divided by `divisors`."""
        histograms = {}
        for name in dict.fromkeys(self._placed.values()):
            extremes, divisor = self.activations[name], divisors.get(name, 1)
            histograms[name] = NonzeroHistogram(
                float((extremes.low / divisor).min()), float((extremes.high / divisor).max())
            )
        for _, tensors in self._runs("Choosing ranges") if histograms and method != "minmax" else ():
            for name, histogram in histograms.items():
                values = self._effective(name, tensors)
                histogram.add(
                    values / divisors[name].reshape(-1, *(1,) * (values.ndim - 2)) if name in divisors else values
                )
        grids = {name: choose_grid(histogram, method) for name, histogram in histograms.items()}
        return {name: grids[owner] for name, owner in self._placed.items()}

    def _effective(self, name: str, tensors: Mapping[str, Array]) -> Array:
        """A summand needs no codes below the point at which the ReLU after the sum gives zero anyway."""
        values, other = tensors[name], tensors.get(self._summands.get(name, ""))
        if other is None or other.shape != values.shape:
            return values
        return np.asarray(np.maximum(values, np.minimum(-other, 0)))

    def _runs(self, stage: str) -> Iterator[tuple[Feed, dict[str, Array]]]:
        for index, feed in enumerate(tracked(self._samples, len(self._samples), stage, self._progress)):
            try:
                tensors = dict(zip(self._names, run_with_fixed_noise(self._engine, feed), strict=True))
                for name, values in tensors.items():
                    if not np.isfinite(values).all():
                        raise ModelError(f"the tensor {quoted(name)} holds NaN or infinity")
            except ModelError as error:
                raise ModelError(f"calibration sample {index}: {error}") from None
            yield feed, tensors


def _input_key(layer: FloatLayer) -> Hashable:
    """Equal for layers that multiply the same rows."""
    return layer.input, layer.taps, layer.node.signature() if layer.taps else None


def _real_rows(values: Array, feed: Feed) -> Array:
    """Without the positions that an attention mask marks as padding."""
    rows = values.reshape(-1, values.shape[-1])
    for name, mask in feed.items():
        is_mask = "mask" in name.lower() and "padding" not in name.lower() and np.isin(mask, (0, 1)).all()
        if is_mask and mask.ndim == 2 and mask.any():
            if values.shape[:-1] in (mask.shape, (mask.size,)):
                return np.asarray(rows[mask.ravel() != 0])
            if values.shape[:-1] == mask.T.shape:
                return np.asarray(rows[mask.T.ravel() != 0])
    return rows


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
