"""The sentences and tables of a report, as plain text."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ..analysis.findings import Comparison, LayerError, TensorHistogram
from ..result import LayerResult

_KINDS = {"int8": "int8 kernels", "float": "float kernels", "integer": "other integer kernels", "numpy": "NumPy"}


@dataclass(frozen=True)
class Table:
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    numbers: Sequence[str]
    """The headings of the columns that hold numbers."""


def decibels(sqnr: float | None) -> str:
    return "-" if sqnr is None else "exact" if sqnr == math.inf else f"{sqnr:.1f} dB"


def size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def duration(seconds: float) -> str:
    return f"{seconds * 1e3:.{1 if seconds >= 0.01 else 3}f} ms"


def size_ratio(comparison: Comparison) -> str:
    return f"{comparison.int8_model.bytes / comparison.float_model.bytes:.2f}x"


def speed_ratio(comparison: Comparison) -> str:
    return f"{comparison.float_model.seconds / comparison.int8_model.seconds:.2f}x"


def models_table(comparison: Comparison) -> Table:
    models = {"float": comparison.float_model, "int8": comparison.int8_model}
    rows = [[name, model.path, size(model.bytes), duration(model.seconds)] for name, model in models.items()]
    rows.append(["", "", f"{size_ratio(comparison)} the size", f"{speed_ratio(comparison)} the speed"])
    return Table(["Model", "File", "Size", "Time"], rows, ["Size", "Time"])


def outputs_table(comparison: Comparison) -> Table:
    has_words = any(output.divergence is not None for output in comparison.outputs)
    headings = ["SQNR", "Worst group", "Largest error", "Mean cosine", "Same top-1", *["KL divergence"] * has_words]
    rows = [
        [
            output.name,
            decibels(output.sqnr),
            decibels(output.worst_group_sqnr),
            f"{output.max_error:.3g}",
            "-" if output.cosine is None else f"{output.cosine:.5f}",
            "-" if output.top1_agreement is None else f"{output.top1_agreement:.1%}",
            *["-" if output.divergence is None else f"{output.divergence:.4f}"] * has_words,
        ]
        for output in comparison.outputs
    ]
    return Table(["Output", *headings], rows, headings)


def layers_table(layers: Sequence[LayerError]) -> Table:
    rows = [[each.name, each.scheme, decibels(each.own_sqnr), decibels(each.accumulated_sqnr)] for each in layers]
    return Table(["Layer", "Scheme", "Own", "Accumulated"], rows, ["Own", "Accumulated"])


def saturation_table(comparison: Comparison) -> Table:
    rows = [[each.node, f"{each.pairs:,}", f"{each.pairs / each.total_pairs:.2%}"] for each in comparison.saturation]
    return Table(["Node", "Pairs", "Share"], rows, ["Pairs", "Share"])


def span(histogram: TensorHistogram) -> str:
    return f"{histogram.low:.3g} to {histogram.high:.3g}"


def schemes(layers: Sequence[LayerError | LayerResult]) -> str:
    counts = Counter(layer.scheme for layer in layers)
    return ", ".join(f"{count} {scheme}" for scheme, count in counts.most_common()) or "none with weights"


def time_shares(comparison: Comparison) -> str:
    shares = comparison.time_shares.items()
    return ", ".join(f"{share:.0%} in {_KINDS[kind]}" for kind, share in shares if round(share, 2)) or "no steps"


def setting(comparison: Comparison) -> str:
    shapes = ", ".join(f"{name} {shape}" for name, shape in comparison.shapes.items()) or "no inputs"
    return (
        f"Errors are over {comparison.feeds} feed(s). Times are for the first ({shapes}), in exact8 with"
        f" {comparison.isa} on {comparison.threads} thread(s)."
    )


def layers_by_reason(layers: Sequence[LayerError | LayerResult]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for layer in layers:
        if layer.reason:
            groups[layer.reason].append(layer.name)
    return groups


def saturation_warning(comparison: Comparison) -> str:
    pairs = sum(each.pairs for each in comparison.saturation)
    return (
        f"In {len(comparison.saturation)} layer(s), {pairs:,} pair(s) of weights can saturate the int16 sums that ONNX"
        " Runtime and other engines use on x86 without VNNI. There the results can be worse than these, with no error"
        " shown. exact8's sums are exact, and `exact8 quantize` writes no such pairs."
    )
