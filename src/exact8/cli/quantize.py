"""`exact8 quantize`."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from exact8.graph.model import quoted
from exact8.hub import model_path
from exact8.quantizer.analysis import compare_models
from exact8.runtime import resolve_threads

from .destinations import PAGE_SUFFIXES, check_destination
from .options import FLOAT_MODEL_HELP, DataOptions, Json, Page, SampleLimit
from .output import print_fields, print_json
from .progress import shown_progress
from .report import print_report, samples_for, write_page

_ON_CALIBRATION = "These are the calibration samples: `exact8 compare` on others is the stricter test."


def quantize(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=FLOAT_MODEL_HELP, show_default=False)],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .onnx file to write.", show_default=False)],
    calibration: Annotated[
        list[str] | None,
        typer.Option("--calibration", metavar="DATA", help="Typical inputs: a folder of images, .txt, .npy or .npz."),
    ] = None,
    min_sqnr: Annotated[
        float | None,
        typer.Option("--min-sqnr", metavar="DB", help="Keep layers in float until the outputs reach this."),
    ] = None,
    page: Page = None,
    limit: SampleLimit = 64,
    *,
    data: DataOptions,
    as_json: Json = False,
) -> None:
    """Turn a float model into an int8 one, and report its size, speed and accuracy."""
    from exact8.quantizer.quantize import quantize_model  # It imports onnx, which would slow every command's start.

    resolve_threads(None)  # A bad setting is reported before any work.
    if min_sqnr is not None and not calibration:
        raise ValueError("--min-sqnr needs --calibration to measure on")
    source = model_path(model)
    read = [source, data.tokenizer, *(calibration or ())]
    check_destination("--output", output, read)
    check_destination("--report", page, [output, *read], PAGE_SUFFIXES)
    samples = samples_for(source, calibration, data.preparation(source), limit)
    with shown_progress() as progress:
        result = quantize_model(source, output, samples if calibration else None, min_sqnr=min_sqnr, progress=progress)
        notes = [*samples.notes, _ON_CALIBRATION] if calibration else [*samples.notes]
        if result.goal_met is not None:
            notes.append(f"The goal of {min_sqnr:g} dB {'is met' if result.goal_met else 'cannot be met'}.")
        reasons = {layer.name: layer.reason for layer in result.layers if layer.reason}
        try:
            comparison = compare_models(source, output, samples, reasons=reasons, notes=notes, progress=progress)
        except ValueError as error:
            advice = "" if calibration else "; pass inputs to `exact8 compare`"
            raise ValueError(f"wrote {quoted(str(output))}, but cannot report on it: {error}{advice}") from None
    if page:
        write_page(page, comparison)
    if as_json:
        print_json(asdict(comparison) | {"goal_met": result.goal_met, "report": page and str(page)})
    else:
        print_report(comparison)
        print_fields({"Wrote": f"{output} and {page}" if page else output})
    if result.goal_met is False:
        raise ValueError(f"the goal of {min_sqnr:g} dB cannot be met; {quoted(str(output))} was written without it")
