"""What `exact8 quantize` and `exact8 compare` share: their data, and their report in the terminal and on a page."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from exact8.quantizer.analysis.findings import WORST_LAYERS, Comparison, LayerError, TensorHistogram
from exact8.quantizer.data import Preparation, Samples, open_samples
from exact8.quantizer.files import replacing
from exact8.quantizer.report import summary
from exact8.quantizer.report.page import html_page
from exact8.quantizer.result import LayerResult
from exact8.session import InferenceSession

from .output import console, print_fields, print_table, printable
from .samples import given_or_generated

_GENERATED = "No data was given, so the errors are for one generated input, and say little about real ones."
_BLOCKS = " ▁▂▃▄▅▆▇█"
_BINS_IN_A_BLOCK = 2
_SHOWN_NAMES = 3


def samples_for(model: Path, arguments: Sequence[str] | None, how: Preparation, limit: int) -> Samples:
    session = InferenceSession(model, threads=1)
    if arguments:
        return open_samples(arguments, session.get_inputs(), how).at_most(limit)
    feed = given_or_generated(session, None, None, 0, how)
    return Samples(lambda batches: iter([feed]), range(1), notes=[_GENERATED])


def write_page(page: Path, comparison: Comparison) -> None:
    with replacing(page) as file:
        file.write(html_page(comparison).encode())


def print_report(comparison: Comparison) -> None:
    worst = comparison.worst_layers(WORST_LAYERS)
    for table in (summary.models_table(comparison), summary.outputs_table(comparison)):
        print_table(table.headings, table.rows, numbers=table.numbers)
    if worst:
        table = summary.layers_table(worst)
        print_table(["Worst layers", *table.headings[1:]], table.rows, numbers=table.numbers)
        rows = [[each.role, summary.span(each), _sparkline(each)] for each in worst[0].histograms]
        print_table(["The worst one's", "Range", "Counts, on a log scale"], rows)
    print_fields({"layers": summary.schemes(comparison.layers), "time": summary.time_shares(comparison)})
    print_remarks(comparison.layers, [summary.setting(comparison), *comparison.notes], comparison.warnings)
    if comparison.saturation:
        console().print(f"Warning: {summary.saturation_warning(comparison)}", style="yellow")


def print_remarks(layers: Sequence[LayerError | LayerResult], notes: Sequence[str], warnings: Sequence[str]) -> None:
    for reason, names in summary.layers_by_reason(layers).items():
        shown = ", ".join(names[:_SHOWN_NAMES] + ["..."] * (len(names) > _SHOWN_NAMES))
        console().print(printable(f"{len(names)} layer(s), {shown}: {reason}."))
    for note in notes:
        console().print(printable(note))
    for warning in warnings:
        console().print(printable(f"Warning: {warning}"), style="yellow")


def _sparkline(histogram: TensorHistogram) -> str:
    counts = histogram.counts
    merged = [sum(counts[start : start + _BINS_IN_A_BLOCK]) for start in range(0, len(counts), _BINS_IN_A_BLOCK)]
    blocks = _BLOCKS if console().encoding.startswith("utf") else " .:-=+*#@"
    return "".join(blocks[-(-count.bit_length() * (len(blocks) - 1) // max(merged).bit_length())] for count in merged)
