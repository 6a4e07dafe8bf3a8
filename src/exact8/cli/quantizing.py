"""What `exact8 quantize` does with a file, a transformers folder or a language model."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple

from exact8.generation.folder import ModelFolder
from exact8.graph.model import quoted
from exact8.hub import model_path, names_a_folder
from exact8.quantizer.analysis import compare_models
from exact8.quantizer.analysis.findings import Comparison, LayerError
from exact8.quantizer.data import Samples
from exact8.quantizer.data.text import TEXT_SUFFIXES, read_texts
from exact8.quantizer.exclusions import Exclusions
from exact8.quantizer.finding import HAS_NO_WEIGHTS
from exact8.quantizer.folders import (
    checked_folder,
    default_samples,
    exported,
    is_language_model,
    quantize_export,
    quantize_language_model,
)
from exact8.quantizer.goals import Goal
from exact8.quantizer.pipeline import quantize_onnx
from exact8.quantizer.quantize import checked_file
from exact8.quantizer.ranges import Method
from exact8.quantizer.report import summary
from exact8.quantizer.result import QuantizationResult
from exact8.quantizer.settings import Settings
from exact8.quantizer.writing import data_path
from exact8.runtime import resolve_threads

from .destinations import PAGE_SUFFIXES, check_destination
from .options import DataOptions
from .output import print_fields, print_json
from .progress import shown_progress
from .report import print_remarks, print_report, samples_for, write_page

_ON_CALIBRATION = "These are the calibration samples: `exact8 compare` on others is the stricter test."
_WITHOUT_REPORT = "The result was not measured: give `exact8 compare` data, since generated inputs do not fit."
_ON_HELD_OUT = "The divergence and the agreement are for text of that kind which was not calibrated on."


@dataclass(frozen=True)
class Request:
    model: str
    output: Path
    calibration: list[str]
    limit: int
    data: DataOptions
    page: Path | None
    wants_report: bool
    as_json: bool


class _Outcome(NamedTuple):
    result: QuantizationResult
    notes: list[str]
    comparison: Comparison | None = None


def carry_out(
    request: Request, *, bits: int, method: Method, min_sqnr: float | None, exclude: Sequence[str], threads: int | None
) -> None:
    goal, read = Goal(min_sqnr, None, None), [request.data.tokenizer, *request.calibration]
    check_destination("--output", request.output, read)
    page = request.page
    if page and page.parent == request.output and names_a_folder(request.model) and not request.output.exists():
        page = request.output.with_name(page.name)  # Its own folder is still to be made.
    check_destination("--report", page, [request.output, *read], PAGE_SUFFIXES)
    with shown_progress() as progress:
        settings = Settings(bits, method, goal, Exclusions(exclude), resolve_threads(threads), progress)
        outcome = (_of_folder if names_a_folder(request.model) else _of_file)(request, settings)
    _show(request, outcome)
    if outcome.result.goal_met is False:
        written = quoted(str(outcome.result.path))
        raise ValueError(f"the goal of {min_sqnr:g} dB cannot be met; {written} was written without it")


def _of_file(request: Request, settings: Settings) -> _Outcome:
    settings.check_for_int8()
    source = model_path(request.model)
    check_destination("--output", request.output, [source])
    check_destination("--report", request.page, [source])
    quantize = functools.partial(quantize_onnx, source, checked_file(request.output), settings=settings)
    return _of_onnx(request, settings, source, request.model, quantize, _given_samples(request, source, request.model))


def _of_folder(request: Request, settings: Settings) -> _Outcome:
    source, folder = ModelFolder(request.model), checked_folder(request.output)
    if is_language_model(source):
        return _of_language_model(request, settings, source, folder)
    settings.check_for_int8()
    with exported(source, settings.progress) as export:
        samples = _given_samples(request, export.model, export.companions)
        if samples is None:
            samples = default_samples(export, request.data.preparation(export.companions))
            samples = samples and samples.at_most(request.limit)
        quantize = functools.partial(quantize_export, export, folder, settings=settings)
        result, notes, comparison = _of_onnx(request, settings, export.model, export.companions, quantize, samples)
    return _Outcome(result, notes, comparison and comparison.with_float_path(request.model))


def _of_language_model(request: Request, settings: Settings, source: ModelFolder, folder: Path) -> _Outcome:
    if request.page or request.data != DataOptions() or settings.method != "minmax":
        raise ValueError(
            f"--report, --method and the options that prepare samples do not apply to the language model {source.label}"
        )
    paths = list(map(Path, request.calibration))
    if others := [path for path in paths if path.suffix.lower() not in TEXT_SUFFIXES]:
        raise ValueError(f"a language model is calibrated on .txt files, and {quoted(str(others[0]))} is not one")
    texts = read_texts(paths) if paths else None
    result = quantize_language_model(source, folder, texts, settings, measure=request.wants_report)
    origin = "the given text" if paths else "text that the model wrote itself"
    return _Outcome(result, [f"It was calibrated on {origin}.", *[_ON_HELD_OUT] * request.wants_report])


def _given_samples(request: Request, model: Path, home: str | Path) -> Samples | None:
    """`home` has the model's tokenizer and configs beside it."""
    if not request.calibration:
        return None
    return samples_for(model, request.calibration, request.data.preparation(home), request.limit)


def _of_onnx(
    request: Request, settings: Settings, model: Path, home: str | Path,
    quantize: Callable[[Samples | None], QuantizationResult], samples: Samples | None,
) -> _Outcome:  # fmt: skip
    how = request.data.preparation(home)
    result, notes = quantize(samples), [] if samples is None else [*samples.notes]
    if result.goal_met is not None:
        notes.append(f"The goal of {settings.goal.min_sqnr:g} dB {'is met' if result.goal_met else 'cannot be met'}.")
    if not request.wants_report:
        return _Outcome(result, notes)
    reasons = {layer.name: layer.reason for layer in result.layers if layer.reason}
    try:
        feeds = samples_for(model, None, how, request.limit) if samples is None else samples
        notes += feeds.notes if samples is None else [_ON_CALIBRATION]
        comparison = compare_models(
            model,
            result.path,
            feeds,
            threads=settings.threads,
            reasons=reasons,
            notes=notes,
            progress=settings.progress,
        )
    except ValueError as error:
        if samples is None and not request.page:
            return _Outcome(result, [*notes, f"{_WITHOUT_REPORT} They gave this error: {error}"])
        advice = "; pass inputs to `exact8 compare`" if samples is None else ""
        raise ValueError(f"wrote {quoted(str(result.path))}, but cannot report on it: {error}{advice}") from None
    return _Outcome(result, notes, _with_what_quantizing_knows(comparison, result))


def _with_what_quantizing_knows(comparison: Comparison, result: QuantizationResult) -> Comparison:
    """A comparison finds no layers inside subgraphs and no recurrent ones, and can only guess which are to blame."""
    found = {layer.name for layer in comparison.layers}
    others = [
        LayerError(layer.name, layer.op, layer.scheme, layer.reason, None, None)
        for layer in result.layers
        if layer.name not in found and layer.reason != HAS_NO_WEIGHTS
    ]
    return replace(comparison, layers=comparison.layers + others, warnings=[*result.warnings] or comparison.warnings)


def _show(request: Request, outcome: _Outcome) -> None:
    (result, notes, comparison), page = outcome, request.page
    if page and comparison:
        write_page(page, comparison)
    layers = [layer for layer in result.layers if layer.reason != HAS_NO_WEIGHTS]
    size = sum(path.stat().st_size for path in (result.path, data_path(result.path)) if path.exists())
    if request.as_json:
        facts = {
            "int8_model": {"path": str(result.path), "bytes": size}, "feeds": result.feeds,
            "layers": list(map(asdict, layers)), "divergence": result.divergence,
            "top1_agreement": result.top1_agreement, "notes": notes, "warnings": result.warnings,
        }  # fmt: skip
        print_json(
            (asdict(comparison) if comparison else facts) | {"goal_met": result.goal_met, "report": page and str(page)}
        )
        return
    if comparison:
        print_report(comparison)
    else:
        fields = {"size": summary.size(size), "layers": summary.schemes(layers)}
        if result.divergence is not None:
            fields |= {"KL divergence": f"{result.divergence:.4f} nats", "same top-1": f"{result.top1_agreement:.1%}"}
        print_fields(fields)
        print_remarks(layers, notes, result.warnings)
    print_fields({"Wrote": f"{result.path} and {page}" if page else result.path})
