"""`exact8 compare`."""

from __future__ import annotations

from dataclasses import asdict
from typing import Annotated

import typer

from exact8.hub import model_path
from exact8.quantizer.analysis import compare_models

from .destinations import PAGE_SUFFIXES, check_destination
from .options import FLOAT_MODEL_HELP, DataOptions, Inputs, Json, Page, SampleLimit, Threads
from .output import print_fields, print_json
from .progress import shown_progress
from .report import print_report, samples_for, write_page


def compare(
    float_model: Annotated[str, typer.Argument(metavar="FLOAT", help=FLOAT_MODEL_HELP, show_default=False)],
    int8_model: Annotated[str, typer.Argument(metavar="INT8", help="The same model, from any quantizer.")],
    inputs: Inputs = None,
    page: Page = None,
    limit: SampleLimit = 64,
    *,
    data: DataOptions,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Show what quantization did to a model's size, speed and accuracy, layer by layer."""
    before, after = model_path(float_model), model_path(int8_model)
    check_destination("--report", page, [before, after, data.tokenizer, *(inputs or ())], PAGE_SUFFIXES)
    samples = samples_for(before, inputs, data.preparation(float_model), limit)
    with shown_progress() as progress:
        comparison = compare_models(before, after, samples, threads=threads, notes=samples.notes, progress=progress)
    if page:
        write_page(page, comparison)
    if as_json:
        print_json(asdict(comparison) | {"report": page and str(page)})
        return
    print_report(comparison)
    if page:
        print_fields({"Wrote": page})
