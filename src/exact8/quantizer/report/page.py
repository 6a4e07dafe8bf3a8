"""A comparison as one HTML page, which has no scripts and loads nothing."""

from __future__ import annotations

from collections.abc import Iterator
from importlib import resources
from pathlib import PurePath

from ..analysis.findings import WORST_LAYERS, Comparison, LayerError
from . import summary
from .charts import error_chart, histogram_chart
from .markup import Markup, tag

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)


def html_page(comparison: Comparison) -> str:
    title = PurePath(comparison.int8_model.path).name
    style = Markup(resources.files(__package__).joinpath("style.css").read_text(encoding="utf-8"))
    head = tag("head", _HEAD, tag("title", f"{title}: quantization report"), tag("style", style))
    body = tag("body", tag("h1", title), *_overview(comparison), *_layers(comparison), *_float_work(comparison))
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def _overview(comparison: Comparison) -> Iterator[Markup]:
    before, after = comparison.float_model, comparison.int8_model
    worst = min(comparison.outputs, key=lambda output: output.sqnr)
    cards = [
        ("Size", summary.size_ratio(comparison), f"{summary.size(before.bytes)} → {summary.size(after.bytes)}"),
        ("Speed", summary.speed_ratio(comparison), " → ".join(summary.duration(m.seconds) for m in (before, after))),
        ("Output SQNR", summary.decibels(worst.sqnr), worst.name),
    ]
    if worst.top1_agreement is not None:
        cards.append(("Same top-1", f"{worst.top1_agreement:.1%}", worst.name))
    elif worst.cosine is not None:
        cards.append(("Mean cosine", f"{worst.cosine:.4f}", worst.name))
    yield _faint(f"Compared with {PurePath(before.path).name}")
    tiles = [tag("div", name, tag("b", value), _faint(detail), class_="card") for name, value, detail in cards]
    yield tag("div", *tiles, class_="row")
    yield from (tag("div", warning, class_="warning") for warning in comparison.warnings)
    if comparison.saturation:
        nodes = tag("details", tag("summary", "The layers"), _table(summary.saturation_table(comparison)))
        warning = summary.saturation_warning(comparison).replace("`", "")
        yield tag(
            "div", tag("h3", "This file can give wrong results in other engines"), warning, nodes, class_="warning"
        )
    yield tag("h2", "Outputs")
    yield _table(summary.outputs_table(comparison))
    yield _faint("SQNR is the float signal's power over the error's. Higher is better: 6 dB more is half the error.")
    yield _faint(" ".join([summary.setting(comparison), *comparison.notes]).replace("`", ""))


def _layers(comparison: Comparison) -> Iterator[Markup]:
    yield tag("h2", "Where the error comes from")
    yield tag("p", f"Layers: {summary.schemes(comparison.layers)}.")
    worst = comparison.worst_layers(WORST_LAYERS)
    if worst:
        yield tag("p", tag("b", "● Own", class_="own"), ": the layer alone, given the float model's inputs to it.")
        yield tag("p", tag("b", "━ Accumulated", class_="total"), ": its output in the whole int8 model.")
        yield error_chart(comparison.layers, {layer.name: rank for rank, layer in enumerate(worst, 1)})
    if comparison.layers:
        yield tag("details", tag("summary", "Every layer"), _table(summary.layers_table(comparison.layers)))
    if worst:
        yield tag("h2", "The worst layers")
        yield _faint(
            "The float model's values, with counts on a log scale. A long thin tail spends most codes on a few"
            " outliers. Where the file fixes a tensor's range, a band shows it, and values outside are clipped."
        )
        yield from (_layer_card(rank, layer) for rank, layer in enumerate(worst, 1))


def _layer_card(rank: int, layer: LayerError) -> Markup:
    own, accumulated = summary.decibels(layer.own_sqnr), summary.decibels(layer.accumulated_sqnr)
    figures = []
    for histogram in layer.histograms:
        caption = f"{histogram.role.title()}: {summary.span(histogram)}"
        figures.append(tag("figure", histogram_chart(histogram), tag("figcaption", caption)))
    facts = _faint(f"{layer.op}, {layer.scheme}. Own {own}, accumulated {accumulated}.")
    return tag("section", tag("h3", f"{rank}. {layer.name}"), facts, tag("div", *figures, class_="row"), class_="card")


def _float_work(comparison: Comparison) -> Iterator[Markup]:
    yield tag("h2", "What stayed in float")
    groups = summary.layers_by_reason(comparison.layers)
    if comparison.layers and not groups:
        yield tag("p", "Every layer with weights has them in int8.")
    for reason, names in groups.items():
        listing = tag("ul", *(tag("li", name) for name in names))
        yield tag("details", tag("summary", f"{len(names)} layer(s): {reason}"), listing)
    yield tag("p", f"The int8 model's time: {summary.time_shares(comparison)}.")


def _faint(text: str) -> Markup:
    return tag("p", text, class_="faint")


def _table(table: summary.Table) -> Markup:
    looks = [{"class": "number"} if heading in table.numbers else {} for heading in table.headings]
    rows = [
        tag("tr", *(tag("td" if index else "th", cell, **look) for cell, look in zip(row, looks, strict=True)))
        for index, row in enumerate([table.headings, *table.rows])
    ]
    return tag("div", tag("table", *rows), class_="scroll")
