"""Inline SVG charts. Horizontal positions are percentages, so text keeps its size at any width."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

from ..analysis.findings import LayerError, TensorHistogram
from .markup import Markup, percent, tag
from .summary import decibels, span

_TOP, _BOTTOM, _HEIGHT = 14, 234, 262
_LOWEST_DECIBELS, _HIGHEST_DECIBELS = -20, 80
_BARS_HEIGHT = 72


def error_chart(layers: Sequence[LayerError], ranks: Mapping[str, int]) -> Markup:
    """Each layer's own and accumulated SQNR, in the model's order. `ranks` numbers the worst layers."""
    values = [value for layer in layers for value in (layer.own_sqnr, layer.accumulated_sqnr) if value is not None]
    shown = [max(value, _LOWEST_DECIBELS) for value in values if value < _HIGHEST_DECIBELS] or [_HIGHEST_DECIBELS - 1]
    low, high = math.floor(min(shown) / 10) * 10, math.floor(max(shown) / 10) * 10 + 10

    def x(index: int) -> str:
        return percent((index + 0.5) / len(layers))

    def y(sqnr: float) -> float:
        return _BOTTOM - (min(max(sqnr, low), high) - low) / (high - low) * (_BOTTOM - _TOP)

    parts = []
    for level in range(low, high + 1, 5 if high - low <= 20 else 10):
        parts.append(tag("line", x1=0, x2="100%", y1=y(level), y2=y(level), class_="grid"))
        parts.append(tag("text", f"{level} dB", x=-8, y=y(level) + 4, text_anchor="end"))
    path = [
        (x(i), y(each.accumulated_sqnr or 0.0))
        for i, each in enumerate(layers)
        if each.accumulated_sqnr not in (None, math.inf)
    ]
    parts += [tag("line", x1=a[0], y1=a[1], x2=b[0], y2=b[1], class_="total") for a, b in itertools.pairwise(path)]
    parts += [tag("circle", cx=left, cy=top, r=2, class_="total") for left, top in path]
    for index, layer in enumerate(layers):
        if layer.own_sqnr is not None:
            hint = tag("title", f"{layer.name}: {decibels(layer.own_sqnr)} own, {decibels(layer.accumulated_sqnr)}")
            look = "own beyond" if layer.own_sqnr > high else "own"
            parts.append(tag("circle", hint, cx=x(index), cy=y(layer.own_sqnr), r=3.5, class_=look))
            if layer.name in ranks:
                rank = str(ranks[layer.name])
                parts.append(tag("text", rank, x=x(index), y=y(layer.own_sqnr) - 8, class_="rank"))
    parts.append(tag("text", "first layer", x=0, y=_HEIGHT - 8))
    parts.append(tag("text", "last layer", x="100%", y=_HEIGHT - 8, text_anchor="end"))
    return tag("svg", *parts, height=_HEIGHT, class_="errors", role="img", aria_label="SQNR by layer")


def histogram_chart(histogram: TensorHistogram) -> Markup:
    """Counts are on a log scale, where outliers show. A band marks what the int8 codes cover."""
    edges = (histogram.low, histogram.high, *(histogram.int8_range or ()))
    low, high = min(edges), max(edges)
    whole, parts = high - low or 1.0, []
    if histogram.int8_range:
        start, end = ((edge - low) / whole for edge in histogram.int8_range)
        parts.append(
            tag("rect", x=percent(start), width=percent(max(end - start, 0)), height=_BARS_HEIGHT, class_="band")
        )
    tallest, left = math.log1p(max(histogram.counts)), (histogram.low - low) / whole
    width = (histogram.high - histogram.low) / whole / len(histogram.counts) or 0.01
    for index, count in enumerate(histogram.counts):
        if count:
            height = math.log1p(count) / tallest * (_BARS_HEIGHT - 4)
            place = {"x": percent(left + index * width), "y": _BARS_HEIGHT - height}
            parts.append(tag("rect", **place, width=percent(width), height=height, class_="bar"))
    parts.append(tag("line", x1=0, x2="100%", y1=_BARS_HEIGHT, y2=_BARS_HEIGHT, class_="grid"))
    parts.append(tag("text", f"{low:.3g}", x=0, y=_BARS_HEIGHT + 15))
    parts.append(tag("text", f"{high:.3g}", x="100%", y=_BARS_HEIGHT + 15, text_anchor="end"))
    return tag("svg", *parts, height=_BARS_HEIGHT + 20, role="img", aria_label=f"{histogram.role}, {span(histogram)}")
